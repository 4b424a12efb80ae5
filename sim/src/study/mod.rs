//! All around a replay: reading a grid's file and its traces, and turning schedules into figures and charts.

pub(crate) mod chart;
mod csv;
mod figures;
mod generate;
mod grid_file;
pub mod limits;
mod queue_figures;
mod resolve;
mod swf;
mod timeline;
mod values;

use std::io;
use std::path::PathBuf;

pub use chart::draw;
pub use csv::write_schedule;
pub use figures::{Figures, SiteFigures, Waits};
pub use queue_figures::QueueFigures;
pub use swf::Gaps;

use crate::replay::{Grid, Policy, Run, Schedule, TraceJob};

/// From the least sharing to the most.
pub const POLICIES: [Policy; 3] = [Policy::Isolated, Policy::Published, Policy::Default];

/// A grid that is fit to replay, and what was learned in reading it.
#[derive(Debug)]
pub struct Study {
    pub grid: Grid,
    /// For each site.
    pub gaps: Vec<Gaps>,
    /// Every file that was read.
    pub files: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadStudy {
    #[error("cannot read {0}: {1}: give a grid's TOML file, in UTF-8")]
    Unreadable(PathBuf, io::Error),
    #[error("{0}: {1}")]
    File(PathBuf, String),
    #[error("{path}, line {line}: {problem}")]
    Line { path: PathBuf, line: u64, problem: String },
}

pub fn policy_name(policy: Policy) -> &'static str {
    match policy {
        Policy::Isolated => "isolated",
        Policy::Published => "published",
        Policy::Default => "default",
    }
}

/// Each job that ran, with the site where it was submitted.
fn finished<'a>(
    grid: &'a Grid,
    schedule: &'a Schedule,
) -> impl Iterator<Item = (usize, &'a TraceJob, &'a Run)> {
    grid.sites.iter().zip(&schedule.runs).enumerate().flat_map(|(home, (site, runs))| {
        site.jobs.iter().zip(runs).filter_map(move |(job, run)| Some((home, job, run.as_ref()?)))
    })
}
