//! `start` and `stop`: an agent that runs on with no terminal.

mod log;
mod session;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use api::{Client, ClientError, Status};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use site_agent::StateDir;
use tokio::time::sleep;

use self::log::Log;
use crate::agent::AgentArgs;
use crate::output::{self, Format, Started, text};
use crate::{sites, state_dir};

const POLL: Duration = Duration::from_millis(10);
/// An agent bounds each step of its start, and needs seconds to stop. Only a hung one takes this long.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long `start` waits for the site to hear of a master. It can take jobs without one.
const SETTLING: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub struct StartArgs {
    #[command(flatten)]
    pub agent: AgentArgs,
    /// Become the agent, as a service manager needs
    #[arg(long, conflicts_with = "json")]
    foreground: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn start(dir: Option<PathBuf>, StartArgs { agent, foreground, format }: StartArgs) -> Result<()> {
    let token = agent.token()?;
    if token.is_none() && state_dir::means_system(&dir) {
        bail!(
            "this machine has a site for all its users, which `sudo systemctl start gridlb` starts: \
             for one of your own, give --join or --dir"
        );
    }
    let dir = StateDir::prepare(&state_dir::own(dir)?)?;
    let client = Client::new(&dir);
    if StateDir::is_in_use(&dir) {
        if token.is_some() {
            bail!(
                "this machine's site is running already: to join another grid instead, `gridlb stop` it, move {} \
                 away, and run this again",
                text::path(&dir)
            );
        } else if foreground || !agent.typed.is_empty() {
            bail!("an agent is running in {} already: `gridlb stop` it first", text::path(&dir));
        }
        output::notice("the agent is running already");
        let status = client.status().await?;
        return format.print(&Started { status, log: None, invitation: None });
    }
    let options = agent.typed.or_last(&dir)?;
    let founds = token.is_none() && !StateDir::has_site(&dir);
    let program = std::env::current_exe().context("cannot find gridlb's own file")?;
    let mut command = if foreground { Command::new(program) } else { session::outliving(&program) };
    command.arg("agent").arg("--dir").arg(&dir).args(options.words()).current_dir("/");
    // Other users can read arguments, but not the environment.
    command.env_remove("GRIDLB_JOIN").envs(token.map(|token| ("GRIDLB_JOIN", token)));
    if foreground {
        return Err(command.exec()).context("cannot start the agent");
    }

    let (log, file) = Log::open(&dir)?;
    command.arg("--detach").stdin(Stdio::null()).stdout(Stdio::null()).stderr(file);
    let mut child = command.spawn().context("cannot start the agent")?;
    let status = settled(&client, &mut child, &log).await?;
    let invitation = if founds { Some(client.invite(&sites::usual_invitation()).await?) } else { None };
    format.print(&Started { status, log: Some(log.path), invitation })
}

async fn settled(client: &Client, agent: &mut Child, log: &Log) -> Result<Status> {
    let began = Instant::now();
    let mut answered = None;
    while began.elapsed() < PATIENCE {
        if let Some(exit) = agent.try_wait()? {
            bail!(log.last_words().unwrap_or_else(|| format!("the agent stopped ({exit}): see {log}")));
        }
        if let Ok(status) = client.status().await
            && (status.master.is_some() || answered.get_or_insert_with(Instant::now).elapsed() > SETTLING)
        {
            return Ok(status);
        }
        sleep(POLL).await;
    }
    bail!("the agent (process {}) has not answered in {PATIENCE:?}: see {log}", agent.id())
}

pub async fn stop(dir: Option<PathBuf>) -> Result<()> {
    if state_dir::means_system(&dir) {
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
    let pid = process.and_then(Pid::from_raw).context(
        "the agent is still starting, or runs on another machine or in a container: try again, or stop it there",
    )?;
    match kill_process(pid, Signal::TERM) {
        Ok(()) | Err(Errno::SRCH) => {}
        Err(cause) => bail!("cannot stop the agent in {}: {cause}: use its owner's account", text::path(dir)),
    }
    let began = Instant::now();
    while StateDir::is_in_use(dir) {
        if began.elapsed() > PATIENCE {
            bail!("the agent has not stopped in {PATIENCE:?}: `kill -9 {pid}` ends it, and loses nothing");
        }
        sleep(POLL).await;
    }
    output::notice("stopped; running jobs go on, and `gridlb start` adopts them");
    Ok(())
}
