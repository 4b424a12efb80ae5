//! Replays traces through the daemon's scheduler, with its reports, requests and handoffs.

mod model;

pub use model::{Failure, Grid, Link, Policy, Run, Schedule, SiteModel, TraceJob};
