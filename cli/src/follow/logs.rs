//! `gridlb logs`: prints what a job has written to its standard output or error.

use anyhow::Result;
use api::{Client, Job, JobRef, Note, Task};
use common::Channel;

use super::channel_writer::{ChannelWriter, StreamingMode};
use super::output_printer::{OutputPrinter, is_closed_pipe};
use super::reconnecting_client::ReconnectingClient;
use crate::output::{self, text};

/// The options of `gridlb logs`.
#[derive(Debug, clap::Args)]
pub struct LogsArgs {
    /// A job such as lab-42 or 42, or a task such as lab-42.7
    id: JobRef,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Print the job's standard error instead of its standard output
    #[arg(long)]
    stderr: bool,
    /// With -f, print failed attempts too, as they run. A terminal always gets them
    #[arg(long, requires = "follow")]
    every_attempt: bool,
}

pub async fn logs(client: &Client, LogsArgs { id, follow, stderr, every_attempt }: LogsArgs) -> Result<()> {
    let agent =
        if follow { ReconnectingClient::new(client) } else { ReconnectingClient::without_retries(client) };
    let channel = if stderr { Channel::Stderr } else { Channel::Stdout };
    let job = agent.job(&id, 0, 1).await?;
    let mode =
        if every_attempt { StreamingMode::EveryAttempt } else { StreamingMode::of_stdout(job.retries) };
    if follow && mode == StreamingMode::AfterTaskEnds && !job.summary.state.has_ended() {
        output::notice(format!(
            "{id} has retries, so output comes as each task ends: add --every-attempt to see it now"
        ));
    }
    let first = ChannelWriter::new(channel, tokio::io::stdout(), mode);
    let mut printer = OutputPrinter { agent: &agent, first, second: None, follow };
    let pending = if follow { 0 } else { job.summary.counts.pending };
    if let Job { slurm: Some(style), workdir, results, .. } = job {
        let file = match style.error {
            Some(error) if stderr => error,
            _ => style.output,
        };
        let path = workdir.or(results).unwrap_or_default().join(file);
        output::notice(format!("{id} is a Slurm script, so its {channel} goes to {}", path.display()));
    }
    let mut cut = None;
    let seen = |task: Task| {
        let is_cut = |note: &Note| note.loss && note.code.starts_with("output-");
        if cut.is_none()
            && let Some(note) = task.notes.into_iter().find(is_cut)
        {
            cut = Some((task.index, note));
        }
    };
    match printer.print(&id, seen).await {
        Err(error) if is_closed_pipe(&error) => return Ok(()),
        result => result?,
    }
    if let Some((index, note)) = cut {
        output::notice(format!("task {index} of {id}: {}", note.message));
    }
    if pending > 0 {
        output::notice(format!("{id} has {} still to start: add -f to wait", text::count(pending, "task")));
    }
    Ok(())
}
