//! The demo's agents: real processes on loopback, in a temporary directory.

use std::cell::{Cell, RefCell};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use api::{Client, NewInvitation, Role, SiteState, Status};
use common::{SandboxKind, SiteName};

use super::{poll_until, teardown};

pub const CORES: u32 = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The demo's sites, and the temporary directory that holds them.
pub struct DemoGrid {
    pub root: PathBuf,
    /// There are at least two. The first founds the grid, and the job is submitted to the last.
    pub sites: Vec<DemoSite>,
    /// Whether the agents must trust the last site, because this machine cannot put its jobs in a sandbox.
    trusting: Cell<bool>,
}

/// One of the demo's sites, and its agent's process.
pub struct DemoSite {
    pub name: SiteName,
    pub client: Client,
    dir: PathBuf,
    agent: RefCell<Option<Child>>,
}

impl DemoGrid {
    pub fn new(count: u32) -> Result<Self> {
        let width = count.to_string().len();
        let names: Vec<SiteName> =
            (1..=count).map(|number| format!("site{number:0width$}").parse()).collect::<Result<_, _>>()?;
        let root = make_root().map_err(|error| {
            anyhow!("cannot make a temporary directory: {error}: set TMPDIR to one that you can write")
        })?;
        let site = |name: SiteName| {
            let dir = root.join(name.as_str());
            DemoSite { name, client: Client::new(&dir), dir, agent: RefCell::new(None) }
        };
        Ok(Self { sites: names.into_iter().map(site).collect(), root, trusting: Cell::new(false) })
    }

    pub fn submit_site(&self) -> &DemoSite {
        &self.sites[self.sites.len() - 1]
    }

    /// The file, shared by all sites, in which each task notes its start.
    pub fn ledger(&self) -> PathBuf {
        self.root.join("shared/ledger")
    }

    /// Starts every agent, and returns once all know each other, the master and the backup.
    pub async fn form(&self) -> Result<()> {
        let founder = &self.sites[0];
        let found = async || {
            self.start(founder, None)?;
            let ask = async || Ok(founder.status().await?.filter(|status| status.role == Role::Master));
            poll_until("the first agent", POLL_INTERVAL, ask).await
        };
        if found().await?.sites.iter().any(|site| site.sandbox == SandboxKind::None) {
            self.trusting.set(true);
            founder.kill()?;
            found().await?;
        }

        let invitation =
            NewInvitation { uses: self.sites.len() as u32 - 1, expires_seconds: 600, admin: false };
        let token = founder.client.invite(&invitation).await?.token;
        for site in &self.sites[1..] {
            self.start(site, Some(&token))?;
        }
        let settled = |status: &Status| {
            let up = status.sites.iter().filter(|site| site.state == SiteState::Up).count();
            up == self.sites.len() && status.master.is_some() && status.backup.is_some()
        };
        poll_until("the sites to join", POLL_INTERVAL, async || {
            let mut all = true;
            for site in &self.sites {
                all &= site.status().await?.is_some_and(|status| settled(&status));
            }
            Ok(all.then_some(()))
        })
        .await
    }

    pub fn start(&self, site: &DemoSite, token: Option<&str>) -> Result<()> {
        let mut command = Command::new(std::env::current_exe().context("cannot find gridlb's own file")?);
        command.args(["agent", "--name", site.name.as_str(), "--listen", "127.0.0.1:0"]);
        command.args(["--cores", &CORES.to_string(), "--speed", "1"]).arg("--dir").arg(&site.dir);
        command.arg("--share").arg(self.root.join("shared"));
        if self.trusting.get() && site.name != self.submit_site().name {
            command.args(["--trust", self.submit_site().name.as_str()]);
        }
        // Other users can read arguments, but not the environment.
        command.env_remove("GRIDLB_JOIN").envs(token.map(|token| ("GRIDLB_JOIN", token)));
        let log = File::options()
            .create(true)
            .append(true)
            .open(site.log())
            .context("cannot open an agent's log")?;
        // In a group of its own, an agent gets neither Ctrl-C nor the terminal's hang-up.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        site.agent.replace(Some(command.spawn().context("cannot start an agent")?));
        Ok(())
    }

    pub async fn take_down(&self) -> Result<()> {
        // The state is about to be deleted, so there is nothing to gain from handing roles over.
        let killed: Vec<Result<()>> = self.sites.iter().map(DemoSite::kill).collect();
        teardown::take_down(&self.root).await?;
        killed.into_iter().collect()
    }
}

impl DemoSite {
    /// Returns `None` while the agent is starting or has been killed. An agent that stopped by itself is an error.
    pub async fn status(&self) -> Result<Option<Status>> {
        if let Ok(status) = self.client.status().await {
            return Ok(Some(status));
        }
        if let Some(agent) = &mut *self.agent.borrow_mut()
            && let Some(exit) = agent.try_wait()?
        {
            let log = fs::read_to_string(self.log()).unwrap_or_default();
            let lines: Vec<&str> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(5)..].join("\n");
            bail!("the agent of {} stopped ({exit}), and its log ends:\n{tail}", self.name);
        }
        Ok(None)
    }

    pub fn kill(&self) -> Result<()> {
        if let Some(mut agent) = self.agent.take() {
            agent.kill().and_then(|()| agent.wait()).context("cannot kill an agent")?;
        }
        Ok(())
    }

    fn log(&self) -> PathBuf {
        self.dir.with_extension("log")
    }
}

fn make_root() -> std::io::Result<PathBuf> {
    // A root agent runs guests under another account, which must be able to reach the ledger.
    let other_account = rustix::process::geteuid().is_root();
    let open_to_all = |dir: &Path| dir.metadata().is_ok_and(|dir| dir.permissions().mode() & 0o001 != 0);
    let mut parent = std::env::temp_dir().canonicalize()?;
    if other_account && !parent.ancestors().all(open_to_all) {
        parent = Path::new("/tmp").canonicalize()?;
    }
    let temp = tempfile::Builder::new().prefix("gridlb-demo-").tempdir_in(parent)?;
    let root = temp.path();
    fs::create_dir(root.join("shared"))?;
    File::create(root.join("shared/ledger"))?;
    File::create(root.join(teardown::MARKER))?;
    let modes =
        [("", if other_account { 0o755 } else { 0o700 }), ("shared", 0o755), ("shared/ledger", 0o666)];
    for (path, mode) in modes {
        fs::set_permissions(root.join(path), Permissions::from_mode(mode))?;
    }
    Ok(temp.keep())
}
