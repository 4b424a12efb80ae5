//! `gridlb doctor`: gathers the findings of the agent, or of this machine where there is no agent to ask.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use api::{Check, Checkup, Client, ClientError, Finding, Severity};
use site_agent::net::RELEASE;
use site_agent::{StateDir, doctor};
use tokio::time::timeout;

use crate::output::OutputFormat;
use crate::state_dir;

/// A healthy agent gives its status at once, since that needs no other site.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// The agent limits each step of a checkup, so only a hung one takes this long.
const CHECKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// The options of `gridlb doctor`.
#[derive(Debug, clap::Args)]
pub struct DoctorArgs {
    /// Check instead whether this machine could join a grid with this token from `gridlb invite`. The token is not
    /// used up [default: $GRIDLB_JOIN, which other users cannot see]
    #[arg(long, value_name = "TOKEN")]
    join: Option<Option<String>>,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn doctor(given: Option<PathBuf>, DoctorArgs { join, format }: DoctorArgs) -> Result<ExitCode> {
    let dir = match state_dir::choose(given.clone()) {
        Err(_) if join.is_some() => state_dir::own_or_new(given)?,
        dir => dir?,
    };
    let checkup = match join {
        Some(token) => {
            let token = token.or_else(|| std::env::var("GRIDLB_JOIN").ok());
            let token = token.context("--join needs a token: give it one, or set GRIDLB_JOIN")?;
            let (invitation, machine) = tokio::join!(doctor::invitation(&token), doctor::machine(&dir));
            Checkup::new(None, [invitation, machine].concat())
        }
        None => match ask_agent(&dir).await {
            Ok(checkup) => checkup,
            Err(finding) => Checkup::new(None, [vec![finding], doctor::machine(&dir).await].concat()),
        },
    };
    format.print(&checkup)?;
    Ok(if checkup.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn ask_agent(dir: &Path) -> Result<Checkup, Finding> {
    let client = Client::new(dir);
    let status = call_agent(STATUS_TIMEOUT, dir, client.status()).await?;
    let Checkup { release, mut findings, .. } = call_agent(CHECKUP_TIMEOUT, dir, client.checkup()).await?;
    findings.push(Check::Agent.finds(Severity::Ok, format!("the agent of {} is running", status.site)));
    if let Some(theirs) = release.as_ref().filter(|theirs| *theirs != RELEASE) {
        let summary = format!("the agent runs gridlb {theirs}, but this command is gridlb {RELEASE}");
        let fix = format!("if this command is the newer, {}", doctor::RESTART);
        findings.push(Check::Version.finds(Severity::Problem, summary).fix(fix));
    }
    Ok(Checkup::new(release, findings))
}

/// Makes a call to the agent, and turns an error or a timeout into a finding.
async fn call_agent<T>(
    limit: Duration,
    dir: &Path,
    call: impl Future<Output = Result<T, ClientError>>,
) -> Result<T, Finding> {
    let problem = |what| Check::Agent.finds(Severity::Problem, format!("{what} in {}", dir.display()));
    match timeout(limit, call).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(ClientError::NoAgent(_))) if !StateDir::has_site(dir) => Err(problem(
            "no agent is running, and there is no site,",
        )
        .fix(
            "`gridlb start --join TOKEN` joins a grid, and `gridlb doctor --join TOKEN` says why that fails; \
             `gridlb start` alone founds a new one",
        )),
        Ok(Err(ClientError::NoAgent(_))) => Err(problem("no agent is running")
            .fix("run `gridlb start`, or choose another site's directory with --dir or GRIDLB_DIR")),
        Ok(Err(error @ ClientError::Answer(_))) => {
            Err(Check::Version.finds(Severity::Problem, error).fix(doctor::RESTART))
        }
        Ok(Err(error)) => Err(Check::Agent.finds(Severity::Problem, error)),
        Err(_) => Err(problem("there is no answer from the agent")
            .fix(format!("if it was suspended, resume it; otherwise {}", doctor::RESTART))),
    }
}
