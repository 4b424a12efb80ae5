//! `gridlb logs`.

use anyhow::Result;
use api::{Client, Job, JobRef};
use common::Channel;

use super::link::Link;
use super::stream::{Pipe, Printer, is_closed_pipe};
use crate::output::{self, text};

#[derive(Debug, clap::Args)]
pub struct LogsArgs {
    /// A job such as lab-42 or 42, or a task such as lab-42.7
    id: JobRef,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Print the job's standard error, and not its standard output
    #[arg(long)]
    stderr: bool,
}

pub async fn logs(client: &Client, LogsArgs { id, follow, stderr }: LogsArgs) -> Result<()> {
    let link = if follow { Link::new(client) } else { Link::impatient(client) };
    let channel = if stderr { Channel::Stderr } else { Channel::Stdout };
    let mut printer =
        Printer { link: &link, first: Pipe::new(channel, tokio::io::stdout()), second: None, follow };
    let job = link.job(&id, 0, 1).await?;
    let pending = if follow { 0 } else { job.summary.counts.pending };
    if let Job { slurm: Some(style), workdir, results, .. } = job {
        let file = style.error.filter(|_| stderr).unwrap_or(style.output);
        let path = workdir.or(results).unwrap_or_default().join(file);
        output::notice(format!("{id} is a Slurm script, so its {channel} goes to {}", path.display()));
    }
    match printer.print(&id, drop).await {
        Err(error) if is_closed_pipe(&error) => return Ok(()),
        result => result?,
    }
    if pending > 0 {
        output::notice(format!("{id} has {} still to start: add -f to wait", text::count(pending, "task")));
    }
    Ok(())
}
