//! What runs next, and where. No I/O.

mod backfill;
mod batching;
mod forecast;
pub mod planner;
mod queue;

pub use backfill::{Plan, Running, fill, plan};
pub use batching::{Typical, look_ahead};
pub use forecast::{Forecast, forecast};
pub use queue::{Class, Queue, Reach, Waiting};
