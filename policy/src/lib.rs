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

pub use backfill::{DEPTH, Plan, Running, fill, plan};
pub use background::Forecaster;
pub use batching::{Typical, look_ahead};
pub use forecast::{Busy, Forecast, Timeline};
pub use history::{Habit, Habits, History, Lesson};
pub use moving::Figures;
pub use order::Order;
pub use queue::{Class, Queue, Reach, Versions, Waiting, Walk};
