//! The scheduling policies, which decide what runs next and where. This crate does no I/O.

mod backfill;
mod background_load;
mod batching;
pub mod bidding;
mod move_estimate;
pub mod planner;
mod queue;
mod queue_order;
pub mod reservation_placement;
mod run_time_history;
pub mod sharing;
mod start_forecast;
mod start_queue;

pub use backfill::{BackfillPlan, DEPTH, RunningTask, fill, plan};
pub use background_load::BackgroundForecaster;
pub use batching::{TypicalRunTime, look_ahead};
pub use move_estimate::MoveEstimate;
pub use queue::{AllowedSites, JobQueue, PlacementClass, QueueEntry, QueueIter, QueueVersions};
pub use queue_order::QueueOrder;
pub use run_time_history::{LearnedRunTime, RunTimeHistory, SimilarityKey, SimilarityKeys};
pub use start_forecast::{BusyTask, QueueProjection, StartForecast};
pub use start_queue::{QueuedStart, StartQueue};
