//! `gridlb wait`: waits for jobs to end, with a progress bar in a terminal.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use api::{Client, JobRef, JobSummary, State, duration};
use serde::Serialize;

use super::reconnecting_client::ReconnectingClient;
use crate::output::{self, CommandOutput, OutputFormat, describe_counts, text};

const REDRAW_MS: u64 = 300;
/// How many unfinished jobs are asked about for one redraw. The first ones are the likeliest to have changed.
const JOBS_PER_REDRAW: usize = 200;
/// How many tasks are looked at to see whether a job made files.
const TASKS_CHECKED_FOR_FILES: usize = 100;

/// The options of `gridlb wait`.
#[derive(Debug, clap::Args)]
pub struct WaitArgs {
    /// Jobs such as lab-42 or 42, or tasks such as lab-42.7
    #[arg(value_name = "ID", required = true)]
    ids: Vec<JobRef>,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn wait(client: &Client, args: WaitArgs) -> Result<ExitCode> {
    let agent = ReconnectingClient::new(client);
    // A mistyped id should fail now, and not after the jobs before it have ended.
    let mut jobs = Vec::new();
    for id in &args.ids {
        jobs.push(agent.wait(id, 0).await?);
    }
    if console::user_attended_stderr() {
        show_progress(&agent, &args.ids, &mut jobs).await?;
    }
    let mut code = ExitCode::SUCCESS;
    for (id, job) in args.ids.iter().zip(&mut jobs) {
        if !job.state.has_ended() {
            *job = agent.end_of(id).await?;
        }
        job.id.task = id.task;
        if console::user_attended_stderr() {
            let detail = agent.job(id, 0, TASKS_CHECKED_FOR_FILES).await?;
            if job.state == State::Succeeded {
                output::notice(format!("{}: {}", job.id, describe_counts(&job.counts)));
            }
            if let Some(dir) = detail.tasks.iter().find_map(|task| task.results.clone()) {
                super::print_results_path(&detail, dir);
            }
        }
        super::print_notes(&agent, id, job).await?;
        if job.displaced > 0 {
            code = ExitCode::FAILURE;
        }
        if job.state != State::Succeeded {
            let task = if job.counts.total() == 1 { agent.job(id, 0, 1).await?.tasks.pop() } else { None };
            output::notice(super::failure(job, task.as_ref()));
            code = ExitCode::FAILURE;
        }
    }
    args.format.print(&EndedJobs(jobs))?;
    Ok(code)
}

/// Draws a progress bar until every job has ended.
async fn show_progress(
    agent: &ReconnectingClient<'_>,
    ids: &[JobRef],
    jobs: &mut [JobSummary],
) -> Result<()> {
    let ended = |jobs: &[JobSummary]| jobs.iter().map(|job| job.counts.ended()).sum::<u64>();
    let total = jobs.iter().map(|job| job.counts.total()).sum();
    let bar = output::progress_bar(total, "{pos}/{len}")?;
    let since = Instant::now();
    let at_first = ended(jobs);

    while let Some(job) = jobs.iter().find(|job| !job.state.has_ended()) {
        let done = ended(jobs);
        let left = time_left(since.elapsed(), done.saturating_sub(at_first), total.saturating_sub(done));
        let left =
            left.map(|seconds| format!("about {} left; ", duration::show(seconds))).unwrap_or_default();
        let why = match &job.reason {
            Some(reason) if job.state == State::Pending => format!(" ({})", text::escape_controls(reason)),
            _ => String::new(),
        };
        bar.set_position(done);
        bar.set_message(format!("{left}{}: {}{why}", job.id, describe_counts(&job.counts)));

        let mut timeout_ms = REDRAW_MS;
        let mut unfinished = 0;
        for (id, job) in ids.iter().zip(&mut *jobs).filter(|(_, job)| !job.state.has_ended()) {
            let timeout_ms = std::mem::take(&mut timeout_ms);
            *job = match ReconnectingClient::without_retries(agent.client).wait(id, timeout_ms).await {
                Ok(job) => job,
                Err(_) => {
                    // The call that retries may print a notice, which needs the bar's line.
                    let _ = console::Term::stderr().clear_line();
                    agent.wait(id, 0).await?
                }
            };
            unfinished += usize::from(!job.state.has_ended());
            if unfinished == JOBS_PER_REDRAW {
                break;
            }
        }
    }
    Ok(())
}

/// Estimates the seconds that remain, at the pace seen so far.
fn time_left(watched: Duration, done: u64, remaining: u64) -> Option<f64> {
    (done > 0).then(|| watched.as_secs_f64() * remaining as f64 / done as f64)
}

/// The jobs that were waited for, which only `--json` prints.
#[derive(Serialize)]
struct EndedJobs(Vec<JobSummary>);

impl CommandOutput for EndedJobs {
    /// The exit code and the notices say it all.
    fn lines(&self) -> Vec<String> {
        Vec::new()
    }
}
