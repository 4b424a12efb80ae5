//! `gridlb snakemake`: a profile for Snakemake's cluster-generic executor, and the commands that it calls.

mod interrupt_watcher;
mod job_script;
mod profile;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use api::{Client, ClientError, JobRef, ProblemKind, State};
use serde::Serialize;

use crate::follow::{self, ReconnectingClient};
use crate::output::{self, CommandOutput, OutputFormat};
use crate::state_dir;

const PLAIN: OutputFormat = OutputFormat { json: false };

/// The subcommands of `gridlb snakemake`.
#[derive(Debug, clap::Subcommand)]
pub enum SnakemakeCommand {
    /// Write a Snakemake profile that runs a workflow's jobs on the grid
    ///
    /// With --dir, the profile always uses that site. Otherwise it uses this machine's site, as other commands do.
    #[command(after_help = "Example:\n  gridlb snakemake profile ~/.config/snakemake/gridlb")]
    Profile {
        /// The folder to write it in
        #[arg(value_name = "FOLDER")]
        folder: PathBuf,
    },
    /// Queue a job script that Snakemake wrote, and print its id; the profile calls this
    #[command(after_help = "Example:\n  gridlb snakemake submit .snakemake/tmp.k3j2h1ab/snakejob.align.7.sh")]
    Submit {
        /// A script with Snakemake's `# properties` line
        script: String,
    },
    /// Print running, success or failed; the profile calls this
    #[command(after_help = "Example:\n  gridlb snakemake status lab-42")]
    Status {
        /// A job such as lab-42
        id: JobRef,
    },
    #[command(hide = true, after_help = "Example: none, since `submit` starts it")]
    Watch(interrupt_watcher::WatchArgs),
}

pub async fn snakemake(given: Option<PathBuf>, command: SnakemakeCommand) -> Result<ExitCode> {
    let dir = state_dir::choose(given.clone())?;
    let client = Client::new(&dir);
    // Any error ends the workflow, so a missing agent is waited for even before its first answer.
    let agent = ReconnectingClient::already_connected(&client);
    match command {
        SnakemakeCommand::Profile { folder } => profile::write(&folder, given.and(Some(&dir)))?,
        SnakemakeCommand::Submit { script } => submit(&agent, &dir, &script).await?,
        SnakemakeCommand::Status { id } => PLAIN.print(&status(&agent, &id).await?)?,
        SnakemakeCommand::Watch(args) => interrupt_watcher::watch(&agent, args).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn submit(agent: &ReconnectingClient<'_>, dir: &Path, script: &str) -> Result<()> {
    let run = interrupt_watcher::SnakemakeRun::of(script.as_ref());
    let job = job_script::prepare(agent.client, script, run.as_ref()).await?;
    if let Some(run) = &run {
        run.start_watcher(dir)?;
    }
    // The job's UUID makes the call safe to repeat. The agent's notices would be the same for every job.
    let submitted = agent.call(async || agent.client.submit(&job).await).await?;
    PLAIN.print(&api::Submitted { notices: Vec::new(), ..submitted })
}

/// One of the three words that Snakemake understands: `running`, `success` or `failed`.
#[derive(Serialize)]
struct SnakemakeStatus(&'static str);

impl CommandOutput for SnakemakeStatus {
    fn lines(&self) -> Vec<String> {
        vec![self.0.into()]
    }
}

async fn status(agent: &ReconnectingClient<'_>, id: &JobRef) -> Result<SnakemakeStatus> {
    let job = match agent.job(id, 0, 1).await {
        Err(ClientError::Problem(problem)) if problem.kind == ProblemKind::NotFound => {
            // Another site's job may be running, and Snakemake deletes the outputs of one that has failed.
            let here = agent.call(async || agent.client.status().await).await?.site;
            if id.site.as_ref().is_some_and(|site| *site != here) {
                return Err(problem.into());
            }
            output::notice(format!("{id} has been pruned, or never existed, so it counts as failed"));
            return Ok(SnakemakeStatus("failed"));
        }
        job => job?,
    };
    Ok(SnakemakeStatus(match job.summary.state {
        // A task that is out of reach may still be writing its outputs.
        State::Pending | State::Running | State::Suspended | State::Unreachable => "running",
        State::Succeeded => "success",
        State::Failed | State::Cancelled | State::Lost => {
            output::notice(follow::failure(&job.summary, job.tasks.first()));
            "failed"
        }
    }))
}
