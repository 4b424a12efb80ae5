//! Turns the schedules of a replay into statistics, a chart and a CSV file.

pub(crate) mod chart;
mod csv;
mod policy_stats;
mod queue_stats;
mod timeline;

pub use chart::draw;
pub use csv::write_schedule;
pub use policy_stats::{PolicyStats, SiteStats, WaitStats};
pub use queue_stats::QueueStats;

use crate::replay::{FinishedRun, GridModel, ReplayPolicy, ReplaySchedule, TraceJob};

/// Every policy, from the one that shares least to the one that shares most.
pub const POLICIES: [ReplayPolicy; 3] =
    [ReplayPolicy::Isolated, ReplayPolicy::Published, ReplayPolicy::Default];

pub fn policy_name(policy: ReplayPolicy) -> &'static str {
    match policy {
        ReplayPolicy::Isolated => "isolated",
        ReplayPolicy::Published => "published",
        ReplayPolicy::Default => "default",
    }
}

/// Lists each job that ran, with the site where it was submitted and its run.
fn finished<'a>(
    grid: &'a GridModel,
    schedule: &'a ReplaySchedule,
) -> impl Iterator<Item = (usize, &'a TraceJob, &'a FinishedRun)> {
    grid.sites.iter().zip(&schedule.runs).enumerate().flat_map(|(home, (site, runs))| {
        site.jobs.iter().zip(runs).filter_map(move |(job, run)| Some((home, job, run.as_ref()?)))
    })
}
