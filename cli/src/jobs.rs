//! `jobs`, `show`, `explain`, `cancel` and the other commands on jobs that answer at once.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use api::{
    Adjustment, CHANGES_LIMIT, Change, ChangeResult, Changes, Client, ClientError, Job, JobChangeResult,
    JobPage, JobQuery, JobRef, JobsQuery, PAGE_LIMIT, Prune, Retried, RetryFiles, RetryQuery, State,
};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::output::{self, ArrayDetails, CommandOutput, OutputFormat, text};

/// The options of `gridlb jobs`.
#[derive(Debug, clap::Args)]
pub struct ListArgs {
    /// Only jobs that have not ended
    #[arg(long)]
    active: bool,
    /// Only jobs in this state, such as pending, running or failed
    #[arg(long, value_parser = state)]
    state: Option<State>,
    /// Only jobs whose name contains this
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// List at most this many
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    /// List every job that matches, however many there are
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    /// Only jobs older than this one
    #[arg(long, value_name = "ID")]
    before: Option<JobRef>,
    #[command(flatten)]
    format: OutputFormat,
}

/// The options of a command that takes one job or task.
#[derive(Debug, clap::Args)]
pub struct OneJobArgs {
    /// A job such as lab-42 or 42, or a task such as lab-42.7
    id: JobRef,
    #[command(flatten)]
    format: OutputFormat,
}

/// The options of `gridlb retry`.
#[derive(Debug, clap::Args)]
pub struct RetryArgs {
    #[command(flatten)]
    job: OneJobArgs,
    /// Use the script, inputs and --each-line file as they were when you submitted the job
    #[arg(long, conflicts_with = "as_now")]
    as_submitted: bool,
    /// Use those files as they are now. They replace the job's stored copies
    #[arg(long)]
    as_now: bool,
}

/// The options of a command that takes several jobs or tasks.
#[derive(Debug, clap::Args)]
pub struct ManyJobsArgs {
    /// Jobs such as lab-42 or 42, or tasks such as lab-42.7
    #[arg(value_name = "ID", required = true)]
    ids: Vec<JobRef>,
    #[command(flatten)]
    format: OutputFormat,
}

/// The options of `gridlb priority`.
#[derive(Debug, clap::Args)]
pub struct PriorityArgs {
    /// A job such as lab-42 or 42
    id: JobRef,
    /// The new priority. Jobs with a higher one start first, and the default is 0
    #[arg(allow_negative_numbers = true)]
    priority: i32,
    #[command(flatten)]
    format: OutputFormat,
}

/// The options of `gridlb prune`.
#[derive(Debug, clap::Args)]
pub struct PruneArgs {
    /// Delete the jobs that ended at least this long ago
    #[arg(long, value_name = "TIME", value_parser = api::duration::parse, required_unless_present = "all")]
    older_than: Option<Duration>,
    /// Delete every job that has ended
    #[arg(long, conflicts_with = "older_than")]
    all: bool,
    #[command(flatten)]
    format: OutputFormat,
}

fn state(text: &str) -> Result<State, serde::de::value::Error> {
    State::deserialize(text.to_lowercase().into_deserializer())
}

pub async fn list(client: &Client, args: ListArgs) -> Result<()> {
    let limit = if args.all { usize::MAX } else { args.limit as usize };
    let mut found = JobPage { jobs: Vec::new(), next: args.before.map(|id| id.number.0) };
    loop {
        let wanted = (limit - found.jobs.len()).min(PAGE_LIMIT);
        let page = client
            .jobs(&JobsQuery {
                before: found.next,
                limit: Some(wanted),
                active: args.active,
                state: args.state,
                name: args.name.clone(),
                user: args.user.clone(),
            })
            .await?;
        found.jobs.extend(page.jobs);
        found.next = page.next;
        if found.next.is_none() || found.jobs.len() >= limit {
            return args.format.print(&found);
        }
    }
}

pub async fn show(client: &Client, args: OneJobArgs) -> Result<()> {
    if args.format.json {
        return args.format.print(&with_all_tasks(client, &args.id).await?);
    }
    let job = client.job(&args.id, &JobQuery { from: 0, limit: Some(1) }).await?;
    match job.next {
        Some(_) => args.format.print(&ArrayDetails { overview: client.overview(&args.id).await?, job }),
        None => args.format.print(&job),
    }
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

pub async fn explain(client: &Client, args: OneJobArgs) -> Result<()> {
    args.format.print(&client.explain(&args.id).await?)
}

pub async fn cancel(client: &Client, args: ManyJobsArgs) -> Result<ExitCode> {
    change_each(client, args, ["cancelled", "had already ended"], Change::Cancel).await
}

pub async fn hold(client: &Client, args: ManyJobsArgs, held: bool) -> Result<ExitCode> {
    let adjustment = Adjustment { held: Some(held), priority: None };
    let words = [if held { "held" } else { "released" }, "has no task waiting"];
    change_each(client, args, words, Change::Adjust(adjustment)).await
}

pub async fn priority(client: &Client, args: PriorityArgs) -> Result<()> {
    let changed = client.adjust(&args.id, Adjustment { held: None, priority: Some(args.priority) }).await?;
    args.format.print(&ChangedJob { changed, words: ["changed the priority of", "has no task waiting"] })
}

pub async fn retry(client: &Client, args: RetryArgs) -> Result<()> {
    let files = match (args.as_submitted, args.as_now) {
        (true, _) => Some(RetryFiles::AsSubmitted),
        (_, true) => Some(RetryFiles::AsNow),
        _ => None,
    };
    let Retried { id, tasks, notices } = client.retry(&args.job.id, RetryQuery { files }).await?;
    for notice in &notices {
        output::notice(notice);
    }
    args.job.format.print(&ChangedJob {
        changed: JobChangeResult { id, tasks },
        words: ["requeued", "has no task to retry"],
    })
}

pub async fn prune(client: &Client, args: PruneArgs) -> Result<()> {
    let older_than_seconds = args.older_than.map_or(0, |age| age.as_secs_f64().ceil() as u64);
    args.format.print(&client.prune(Prune { older_than_seconds }).await?)
}

/// Applies one change to each job. A bad id is reported, and the jobs after it are still changed.
async fn change_each(
    client: &Client,
    args: ManyJobsArgs,
    words: [&'static str; 2],
    change: Change,
) -> Result<ExitCode> {
    let mut done = Vec::new();
    for ids in args.ids.chunks(CHANGES_LIMIT) {
        for result in client.change(&Changes { ids: ids.into(), change }).await? {
            match result {
                ChangeResult::Changed(changed) => done.push(ChangedJob { changed, words }),
                ChangeResult::Refused(problem) => output::notice(problem),
            }
        }
    }
    args.format.print(&done)?;
    Ok(if done.len() == args.ids.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The result of a change to one job.
#[derive(Serialize)]
struct ChangedJob {
    #[serde(flatten)]
    changed: JobChangeResult,
    /// The verb for what was done to the job's tasks, and the words to use if no task was affected.
    #[serde(skip)]
    words: [&'static str; 2],
}

impl CommandOutput for ChangedJob {
    fn lines(&self) -> Vec<String> {
        let Self { changed: JobChangeResult { id, tasks }, words: [verb, none] } = self;
        vec![if *tasks == 0 {
            format!("{id} {none}")
        } else {
            format!("{id}: {verb} {}", text::count(*tasks, "task"))
        }]
    }
}

impl CommandOutput for Vec<ChangedJob> {
    fn lines(&self) -> Vec<String> {
        self.iter().flat_map(ChangedJob::lines).collect()
    }
}
