//! `gridlb start` and `gridlb stop`: run an agent in the background, with no terminal.

mod agent_log;
mod systemd_scope;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use api::{Client, ClientError, Status};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use site_agent::StateDir;
use site_agent::net::InvitationToken;
use tokio::time::sleep;

use self::agent_log::AgentLog;
use crate::agent::AgentArgs;
use crate::output::{self, OutputFormat, StartedSite, text};
use crate::saved_options::SavedOptions;
use crate::{sites, state_dir};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// An agent limits each step of its start, and stops within seconds, so only a hung one takes this long.
const START_STOP_TIMEOUT: Duration = Duration::from_secs(120);
/// How long `start` waits for the site to hear of a master. The site can take jobs without one.
const MASTER_TIMEOUT: Duration = Duration::from_secs(3);
const AGENT_UNREACHABLE: &str = "the agent is still starting, or runs on another machine or in a container";

/// The options of `gridlb start`.
#[derive(Debug, clap::Args)]
pub struct StartArgs {
    #[command(flatten)]
    pub agent: AgentArgs,
    /// Stay in the foreground, as a service manager such as systemd needs
    #[arg(long, conflicts_with = "json")]
    foreground: bool,
    /// Do nothing unless this machine is a site already. Use it in a service that several machines read from one
    /// home
    #[arg(long)]
    if_site: bool,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn start(dir: Option<PathBuf>, args: StartArgs) -> Result<()> {
    let StartArgs { agent, foreground, if_site, format } = args;
    if if_site && let Err(why) = state_dir::existing(dir.clone()) {
        output::notice(format!("nothing is started: {why}"));
        return Ok(());
    }
    let token = agent.token()?;
    if token.is_none() && state_dir::uses_system_site(&dir) {
        bail!(
            "this machine has a site for all its users, which `sudo systemctl start gridlb` starts: \
             for one of your own, give --join or --dir"
        );
    }
    let dir = StateDir::prepare(&agent.dir(dir)?)?;
    let client = Client::new(&dir);
    let options = agent.options_in_force(&dir)?;
    let last = SavedOptions::load(&dir).unwrap_or_default();
    if StateDir::is_in_use(&dir) {
        if foreground {
            bail!("an agent is running in {} already: `gridlb stop` it first", text::path(&dir));
        }
        let status = check_running_agent(&client, &dir, token.as_deref(), &options, &last).await?;
        output::notice("the agent is running already");
        show_options(&options, &last);
        return format.print(&StartedSite { status, log: None, invitation: None });
    }
    if !foreground {
        show_options(&options, &last);
    }
    let founds = token.is_none() && !StateDir::has_site(&dir);
    let program = std::env::current_exe().context("cannot find gridlb's own file")?;
    let mut command =
        if foreground { Command::new(program) } else { systemd_scope::command_outliving_logout(&program) };
    command.args(["agent", "--reset", "--dir"]).arg(&dir).args(options.words()).current_dir("/");
    // Other users can read arguments, but not the environment.
    command.env_remove("GRIDLB_JOIN").envs(token.map(|token| ("GRIDLB_JOIN", token)));
    if foreground {
        return Err(command.exec()).context("cannot start the agent");
    }

    let (log, file) = AgentLog::open(&dir)?;
    command.arg("--detach").stdin(Stdio::null()).stdout(Stdio::null()).stderr(file);
    let mut child = command.spawn().context("cannot start the agent")?;
    let status = wait_until_ready(&client, &mut child, &log).await?;
    if !founds && is_changed(&options, &last) {
        warn_of_running_guests(&client).await;
    }
    let invitation = if founds { Some(client.invite(&sites::default_invitation()).await?) } else { None };
    format.print(&StartedSite { status, log: Some(log.path), invitation })
}

/// Returns the status of the agent that is running already, unless it is not what this start asks for.
async fn check_running_agent(
    client: &Client,
    dir: &Path,
    token: Option<&str>,
    options: &SavedOptions,
    last: &SavedOptions,
) -> Result<Status> {
    let status = match client.status().await {
        Err(ClientError::NoAgent(_)) => bail!("{AGENT_UNREACHABLE}: try again, or use it there"),
        status => status?,
    };
    if let Some(token) = token {
        check_grid(&token.parse()?, &status, dir)?;
    }
    if is_changed(options, last) {
        bail!("the agent is running already, with other options ({last}): `gridlb stop` it first");
    }
    Ok(status)
}

fn is_changed(options: &SavedOptions, last: &SavedOptions) -> bool {
    !options.without(last).is_empty() || !last.without(options).is_empty()
}

/// A sandbox is built once, so an owner who has just closed something must hear that it is still open to some.
async fn warn_of_running_guests(client: &Client) {
    let Ok(listed) = client.guests().await else { return };
    if listed
        .guests
        .iter()
        .any(|guest| matches!(guest.state, api::GuestState::Running | api::GuestState::Suspended))
    {
        output::notice(
            "guests that were running keep the network and the paths that they had: `gridlb guests end --all` ends them",
        );
    }
}

/// Refuses an invitation to any grid other than the running site's own.
fn check_grid(token: &InvitationToken, status: &Status, dir: &Path) -> Result<()> {
    match &status.grid {
        Some(grid) if *grid == token.grid.to_string() => Ok(()),
        Some(_) => bail!(
            "this machine's site is running already, in another grid than the token's: to join that one instead, \
             `gridlb stop` it, move {} away, and run this again",
            text::path(dir)
        ),
        None => bail!("an older gridlb is running already: `gridlb stop` it, and run this again"),
    }
}

/// Prints all the options in force, since a forgotten one may be letting other sites in.
fn show_options(options: &SavedOptions, last: &SavedOptions) {
    let dropped = last.without(options);
    if !dropped.is_empty() {
        output::notice(format!("no longer in force: {dropped}"));
    }
    if !options.is_empty() {
        output::notice(format!("options in force: {options}"));
        output::notice("later starts keep these: `--unset OPTION` drops one, and `--reset` all");
    }
}

/// Waits for the new agent to answer, and briefly for it to find a master.
async fn wait_until_ready(client: &Client, agent: &mut Child, log: &AgentLog) -> Result<Status> {
    let began = Instant::now();
    let mut answered = None;
    while began.elapsed() < START_STOP_TIMEOUT {
        if let Some(exit) = agent.try_wait()? {
            bail!(log.failure_message().unwrap_or_else(|| format!("the agent stopped ({exit}): see {log}")));
        }
        if let Ok(status) = client.status().await
            && (status.master.is_some()
                || answered.get_or_insert_with(Instant::now).elapsed() > MASTER_TIMEOUT)
        {
            return Ok(status);
        }
        sleep(POLL_INTERVAL).await;
    }
    bail!("the agent (process {}) has not answered in {START_STOP_TIMEOUT:?}: see {log}", agent.id())
}

pub async fn stop(dir: Option<PathBuf>) -> Result<()> {
    if state_dir::uses_system_site(&dir) {
        bail!("this machine's site is a system service: use `sudo systemctl stop gridlb`, or `restart`");
    }
    let dir = &state_dir::own(dir)?;
    let process = match Client::new(dir).process().await {
        Err(ClientError::NoAgent(_)) if !StateDir::is_in_use(dir) => {
            output::notice(format!("no agent is running in {}", text::path(dir)));
            return Ok(());
        }
        Err(ClientError::NoAgent(_)) => None,
        process => process?,
    };
    let pid = process
        .and_then(Pid::from_raw)
        .with_context(|| format!("{AGENT_UNREACHABLE}: try again, or stop it there"))?;
    match kill_process(pid, Signal::TERM) {
        Ok(()) | Err(Errno::SRCH) => {}
        Err(cause) => bail!("cannot stop the agent in {}: {cause}: use its owner's account", text::path(dir)),
    }
    let began = Instant::now();
    while StateDir::is_in_use(dir) {
        if began.elapsed() > START_STOP_TIMEOUT {
            bail!(
                "the agent has not stopped in {START_STOP_TIMEOUT:?}: `kill -9 {pid}` ends it, and loses nothing"
            );
        }
        sleep(POLL_INTERVAL).await;
    }
    output::notice("stopped; running jobs go on, and `gridlb start` adopts them");
    Ok(())
}
