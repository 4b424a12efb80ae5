//! The commands that stay with a job: `run`, `wait` and `logs`.

mod link;
mod logs;
mod run;
mod stream;
mod wait;

pub use logs::{LogsArgs, logs};
pub use run::run;
pub use wait::{WaitArgs, wait};

use api::{JobSummary, Task};

use crate::output::{describe_counts, describe_end};

/// What went wrong with a job that did not succeed, and how to look. `task` is its only one, if so.
fn failure(job: &JobSummary, task: Option<&Task>) -> String {
    let id = &job.id;
    match task {
        Some(task) if task.exit_code.is_some() => {
            format!("{id} {}: see `gridlb logs --stderr {id}`", describe_end(task))
        }
        Some(task) => format!("{id} {}: see `gridlb show {id}`", describe_end(task)),
        None => format!("{id} ended with {}: see `gridlb show {id}`", describe_counts(&job.counts)),
    }
}
