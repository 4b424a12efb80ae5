//! `jobs`, `show`, `cancel` and `retry`: the commands on jobs that answer at once.

use std::process::ExitCode;

use anyhow::Result;
use api::{Changed, Client, ClientError, Job, JobPage, JobQuery, JobRef, JobsQuery, PAGE_LIMIT};
use serde::Serialize;

use crate::output::{self, Format, Report, text};

#[derive(Debug, clap::Args)]
pub struct ListArgs {
    /// Only jobs that have not ended
    #[arg(long)]
    active: bool,
    /// List at most this many
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// List them all
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    /// Only jobs older than this one
    #[arg(long, value_name = "ID")]
    before: Option<JobRef>,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, clap::Args)]
pub struct OneJob {
    /// A job such as lab-42 or 42, or a task such as lab-42.7
    id: JobRef,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, clap::Args)]
pub struct CancelArgs {
    /// Jobs such as lab-42 or 42, or tasks such as lab-42.7
    #[arg(value_name = "ID", required = true)]
    ids: Vec<JobRef>,
    #[command(flatten)]
    format: Format,
}

pub async fn list(client: &Client, args: ListArgs) -> Result<()> {
    let limit = if args.all { usize::MAX } else { args.limit as usize };
    let mut found = JobPage { jobs: Vec::new(), next: args.before.map(|id| id.number.0) };
    loop {
        let wanted = (limit - found.jobs.len()).min(PAGE_LIMIT);
        let page =
            client.jobs(&JobsQuery { before: found.next, limit: Some(wanted), active: args.active }).await?;
        found.jobs.extend(page.jobs);
        found.next = page.next;
        if found.next.is_none() || found.jobs.len() >= limit {
            return args.format.print(&found);
        }
    }
}

pub async fn show(client: &Client, args: OneJob) -> Result<()> {
    args.format.print(&with_all_tasks(client, &args.id).await?)
}

pub async fn with_all_tasks(client: &Client, id: &JobRef) -> Result<Job, ClientError> {
    let mut job = client.job(id, &JobQuery::default()).await?;
    while let Some(from) = job.next {
        let page = client.job(id, &JobQuery { from, limit: None }).await?;
        job.tasks.extend(page.tasks);
        job.next = page.next;
    }
    Ok(job)
}

/// One bad id does not spare the jobs after it.
pub async fn cancel(client: &Client, args: CancelArgs) -> Result<ExitCode> {
    let mut cancelled = Vec::new();
    for id in &args.ids {
        match client.cancel(id).await {
            Ok(changed) => cancelled.push(changed),
            Err(ClientError::Problem(problem)) => output::notice(problem),
            Err(error) => return Err(error.into()),
        }
    }
    let code = if cancelled.len() == args.ids.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    args.format.print(&Cancelled(cancelled))?;
    Ok(code)
}

pub async fn retry(client: &Client, args: OneJob) -> Result<()> {
    args.format.print(&Retried(client.retry(&args.id).await?))
}

#[derive(Serialize)]
struct Cancelled(Vec<Changed>);

#[derive(Serialize)]
struct Retried(Changed);

impl Report for Cancelled {
    fn lines(&self) -> Vec<String> {
        let line = |Changed { id, tasks }: &Changed| match tasks {
            0 => format!("{id} had already ended"),
            _ => format!("{id}: cancelled {}", text::count(*tasks, "task")),
        };
        self.0.iter().map(line).collect()
    }
}

impl Report for Retried {
    fn lines(&self) -> Vec<String> {
        let Changed { id, tasks } = &self.0;
        vec![match tasks {
            0 => format!("{id} has no task to retry"),
            _ => format!("{id}: queued {} again", text::count(*tasks, "task")),
        }]
    }
}
