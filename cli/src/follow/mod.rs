//! The commands that stay with a job: `run`, `wait` and `logs`.

mod link;
mod logs;
mod run;
mod stream;
mod wait;

pub use link::Link;
pub use logs::{LogsArgs, logs};
pub use run::run;
pub use wait::{WaitArgs, wait};

use std::path::PathBuf;

use api::{Job, JobSummary, Task};

use crate::output::{self, describe_counts, describe_end};

/// `dir` is where one of its tasks' files are.
fn point_to_files(job: &Job, dir: PathBuf) {
    let whole = job.summary.array.is_some() && job.summary.counts.total() > 1;
    let dir = job.results.clone().filter(|_| whole).unwrap_or(dir);
    output::notice(format!("the files that {} created are in {}", job.summary.id, dir.display()));
}

/// What went wrong with a job that did not succeed, and how to look. `task` is its only one, if so.
pub fn failure(job: &JobSummary, task: Option<&Task>) -> String {
    let id = &job.id;
    match task {
        Some(task) if task.exit_code.is_some() && task.reason.is_none() => {
            format!("{id} {}: see `gridlb logs --stderr {id}`", describe_end(task))
        }
        Some(task) => format!("{id} {}: see `gridlb show {id}`", describe_end(task)),
        None => format!("{id} ended with {}: see `gridlb show {id}`", describe_counts(&job.counts)),
    }
}
