//! `gridlb run`: a job that behaves like a local command.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use api::{Client, JobRef, State, Submitted, Task};
use common::Channel;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::channel_writer::{ChannelWriter, StreamingMode};
use super::output_printer::{OutputPrinter, is_closed_pipe};
use super::reconnecting_client::ReconnectingClient;
use super::stdin::StdinMode;
use crate::output::{self, describe_end};
use crate::submit::{self, JobArgs};

/// The exit code that a shell reports for a command that SIGINT ended.
const INTERRUPTED: u8 = 130;
/// The exit code that a shell reports for a command that SIGPIPE ended.
const PIPE_CLOSED: u8 = 141;
/// How long a job may wait before the user is told why.
const EXPLAIN_WAIT_AFTER: Duration = Duration::from_millis(1500);

pub async fn run(client: &Client, args: JobArgs, no_stdin: bool) -> Result<ExitCode> {
    let no_stdin = no_stdin || args.has_lines_on_stdin();
    let mut job = args.prepare(client).await?;
    let stdin = if no_stdin { StdinMode::Unused } else { StdinMode::choose(&mut job)? };
    let agent = ReconnectingClient::already_connected(client);
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot listen for Ctrl-C")?;

    let mut sending = std::pin::pin!(submit::send(client, &job));
    let Submitted { id, notices } = tokio::select! {
        submitted = &mut sending => submitted?,
        _ = interrupt.recv() => {
            // The job may exist already, and only the answer says what to cancel.
            let submitted = tokio::time::timeout(Duration::from_secs(3), sending).await;
            let submitted = submitted.ok().context("the agent has not answered: check `gridlb jobs` for the job")?;
            return cancel(&agent, &submitted?.id, &mut interrupt).await;
        }
    };
    for notice in &notices {
        output::notice(notice);
    }
    let follow = async {
        let mut printing = std::pin::pin!(print_until_end(&agent, &id, job.retries));
        tokio::select! {
            result = &mut printing => result,
            () = explain_wait(client, &id) => printing.await,
        }
    };
    tokio::select! {
        // Ctrl-C also ends the command that feeds us, which must not pass for the end of the input.
        biased;
        _ = interrupt.recv() => cancel(&agent, &id, &mut interrupt).await,
        result = stdin.run_alongside(&agent, &id, follow) => match result {
            Err(error) if is_closed_pipe(&error) => {
                // A dropped ssh session looks the same, and must not cost the job.
                if console::user_attended_stderr() && !agent.wait(&id, 0).await?.state.has_ended() {
                    output::notice(format!("{id} goes on: stop it with `gridlb cancel {id}`"));
                }
                Ok(PIPE_CLOSED.into())
            }
            result => result,
        },
    }
}

/// Prints the job's output until it ends, and returns the exit code for `run`.
async fn print_until_end(agent: &ReconnectingClient<'_>, id: &JobRef, retries: u32) -> Result<ExitCode> {
    let mut printer = OutputPrinter {
        agent,
        first: ChannelWriter::new(Channel::Stdout, tokio::io::stdout(), StreamingMode::of_stdout(retries)),
        second: Some(ChannelWriter::new(Channel::Stderr, tokio::io::stderr(), StreamingMode::EveryAttempt)),
        follow: true,
    };
    let mut first_failure = None::<Task>;
    let mut files = None;
    let mut has_notes = false;
    let seen = |task: Task| {
        if files.is_none() {
            files.clone_from(&task.results);
        }
        has_notes |= !task.notes.is_empty();
        if task.state != State::Succeeded {
            first_failure.get_or_insert(task);
        }
    };
    printer.print(id, seen).await?;

    if let Some(dir) = files {
        super::print_results_path(&agent.job(id, 0, 1).await?, dir);
    }
    if first_failure.is_none() && !has_notes {
        return Ok(ExitCode::SUCCESS);
    }
    let job = agent.wait(id, 0).await?;
    super::print_notes(agent, id, &job).await?;
    let Some(task) = first_failure else { return Ok(u8::from(job.displaced > 0).into()) };
    let code = task.exit_code.and_then(|code| u8::try_from(code).ok()).filter(|&code| code != 0);
    if job.array.is_some() {
        output::notice(super::failure(&job, None));
    } else if code.is_none() || task.reason.is_some() || task.state != State::Failed {
        output::notice(format!("{id} {}", describe_end(&task)));
    }
    Ok(code.unwrap_or(1).into())
}

/// Says once why the job has not started. Errors are left for the output streams to report.
async fn explain_wait(client: &Client, id: &JobRef) {
    loop {
        tokio::time::sleep(EXPLAIN_WAIT_AFTER).await;
        let Ok(job) = ReconnectingClient::without_retries(client).wait(id, 0).await else { continue };
        if job.counts.pending == job.counts.total() {
            let reason = job.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
            output::notice(format!("{id} is waiting to start{reason}; `gridlb explain {id}` says more"));
        }
        return;
    }
}

async fn cancel(agent: &ReconnectingClient<'_>, id: &JobRef, interrupt: &mut Signal) -> Result<ExitCode> {
    tokio::select! {
        changed = agent.call(async || agent.client.cancel(id).await) => match changed?.tasks {
            0 => output::notice(format!("{id} had already ended")),
            _ => output::notice(format!("cancelled {id}")),
        },
        _ = interrupt.recv() => output::notice(format!("{id} may still run: stop it with `gridlb cancel {id}`")),
    }
    Ok(INTERRUPTED.into())
}
