//! Replays traces through the daemon's scheduler, with its reports, requests and handoffs.
//!
//! Heartbeats run while the grid forms and around each failure, and are skipped in between. Writes
//! take no time, and transfers do not slow each other.

mod engine;
mod keeper;
mod model;
mod node;
mod outages;
mod process;

pub use engine::replay;
pub use model::{
    FinishedRun, GridModel, LinkModel, ReplayPolicy, ReplaySchedule, SiteModel, SiteOutage, TraceJob,
};
