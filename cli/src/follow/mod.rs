//! The commands that follow a job as it runs: `run`, `wait` and `logs`.

mod channel_writer;
mod logs;
mod output_printer;
mod reconnecting_client;
mod run;
mod stdin;
mod wait;

pub use logs::{LogsArgs, logs};
pub use reconnecting_client::ReconnectingClient;
pub use run::run;
pub use wait::{WaitArgs, wait};

use std::path::PathBuf;

use anyhow::Result;
use api::{Job, JobRef, JobSummary, Task};

use crate::output::{self, describe_counts, describe_end, describe_note};

/// Says where a job's files are. `dir` holds those of one task, and an array's whole folder is named instead.
fn print_results_path(job: &Job, dir: PathBuf) {
    let whole = job.summary.array.is_some() && job.summary.counts.total() > 1;
    let dir = match &job.results {
        Some(results) if whole => results,
        _ => &dir,
    };
    output::notice(format!("the files that {} created are in {}", job.summary.id, dir.display()));
}

/// Prints the notes of an ended job, or of the task that `id` names.
async fn print_notes(agent: &ReconnectingClient<'_>, id: &JobRef, job: &JobSummary) -> Result<()> {
    if !job.has_notes {
        return Ok(());
    }
    if job.array.is_some() && id.task.is_none() {
        for count in agent.call(async || agent.client.overview(id).await).await?.notes {
            output::notice(describe_note(&job.id, &count));
        }
    } else {
        let name = JobRef { task: id.task, ..job.id.clone() };
        for note in agent.job(id, 0, 1).await?.tasks.iter().flat_map(|task| &task.notes) {
            output::notice(format!("{name}: {}", note.message));
        }
    }
    Ok(())
}

/// Says what went wrong with a job, and which command shows more. `task` is given if the job has only one.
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
