//! What runs next, and where. No I/O.

mod backfill;
mod background;
mod batching;
pub mod bidding;
mod forecast;
mod history;
mod moving;
mod order;
pub mod planner;
mod queue;
pub mod reserving;
pub mod sharing;
mod start_queue;

pub use backfill::{BackfillPlan, DEPTH, RunningTask, fill, plan};
pub use background::BackgroundForecaster;
pub use batching::{TypicalRunTime, look_ahead};
pub use forecast::{BusyTask, QueueProjection, StartForecast};
pub use history::{LearnedRunTime, RunTimeHistory, SimilarityKey, SimilarityKeys};
pub use moving::MoveEstimate;
pub use order::QueueOrder;
pub use queue::{AllowedSites, PlacementClass, Queue, QueueEntry, QueueIter, QueueVersions};
pub use start_queue::{QueuedStart, StartQueue};
