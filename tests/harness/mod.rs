//! Real agents for tests and benchmarks, driven through the command line and stopped on drop.

// Each test binary uses its own part of this.
#![allow(dead_code, unused_imports)]

mod doctor;
mod http_client;
mod relay;
mod site;
mod site_setup;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use api::{Role, SiteState, SiteStatus, Status};
pub use http_client::{Answer, Web};
pub use relay::{Relay, Wire};
pub use site::{Ran, Site, signal};
pub use site_setup::{UNPRIVILEGED, install, install_binary, owners, request};

pub const BINARY: &str = env!("CARGO_BIN_EXE_gridlb");
/// Long enough that only a real fault runs into it, however busy the machine is.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `check` gives a value.
#[track_caller]
pub fn until_some<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(50)));
    }
}

#[track_caller]
pub fn until(what: &str, mut check: impl FnMut() -> bool) {
    until_some(what, || check().then_some(()));
}

/// Whether a process exists and is not a zombie.
pub fn is_alive(pid: i32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
}

/// Whether any process is left of the attempt that had this `$GRIDLB_RUN_TAG`. A guest's own process ids mean nothing
/// outside its sandbox.
pub fn has_processes(tag: &str) -> bool {
    let entry = format!("GRIDLB_RUN_TAG={tag}");
    let mut environments =
        fs::read_dir("/proc").unwrap().flatten().flat_map(|it| fs::read(it.path().join("environ")));
    environments.any(|bytes| bytes.split(|&byte| byte == 0).any(|variable| variable == entry.as_bytes()))
}

/// A number from the environment, such as `GRIDLB_SEED`.
pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Sites named `a`, `b` and so on, each with its own state and working directory, and one that all share.
pub struct Grid {
    pub sites: Vec<Site>,
    root: tempfile::TempDir,
}

impl Grid {
    pub fn empty() -> Self {
        let root = tempfile::Builder::new().prefix("gridlb-test-").tempdir().unwrap();
        let grid = Self { sites: Vec::new(), root };
        fs::create_dir(grid.shared()).unwrap();
        // Under a root agent, guests run as `nobody`.
        fs::set_permissions(grid.root(), fs::Permissions::from_mode(0o755)).unwrap();
        fs::set_permissions(grid.shared(), fs::Permissions::from_mode(0o777)).unwrap();
        grid
    }

    /// One site for each number of cores, all sharing [`Grid::shared`], and settled on their roles.
    pub fn of(cores: &[u32]) -> Self {
        let mut grid = Self::empty();
        let shared = grid.shared();
        for cores in cores {
            grid.add(&["--cores", &cores.to_string(), "--share", shared.to_str().unwrap()]);
        }
        grid.settle();
        grid
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn shared(&self) -> PathBuf {
        self.root().join("shared")
    }

    /// The next site, not yet started or in the grid.
    pub fn prepare(&self, options: &[&str]) -> Site {
        let count = self.sites.len();
        let name = if count < 26 { char::from(b'a' + count as u8).to_string() } else { format!("s{count}") };
        Site::new(self.root(), &name, options)
    }

    /// Starts a site, which founds the grid or joins it through the first.
    pub fn add(&mut self, options: &[&str]) -> usize {
        self.enter(self.prepare(options))
    }

    pub fn enter(&mut self, mut site: Site) -> usize {
        if let Some(founder) = self.sites.first() {
            site.options.extend(["--join".into(), founder.ok(&["invite"]).trim().into()]);
        }
        site.start();
        self.sites.push(site);
        self.sites.len() - 1
    }

    /// The master and the backup, if every running site agrees on them and knows every other as it is now.
    ///
    /// A master that stalls for 300 ms loses its role, so no test may count on the roles staying as they are.
    pub fn roles(&self) -> Option<(usize, Option<usize>)> {
        let running: Vec<_> = (0..self.sites.len()).filter(|&at| self[at].is_running()).collect();
        let views: Vec<_> = running.iter().map(|&at| self[at].try_status()).collect::<Option<_>>()?;
        let holder = |role| views.iter().position(|view| view.role == role).map(|at| running[at]);
        let (master, backup) = (holder(Role::Master)?, holder(Role::Backup));
        let agreed = views.iter().all(|view| {
            let up = view.sites.iter().filter(|site| site.state != SiteState::Unreachable);
            (&view.master, &view.backup, view.epoch) == (&views[0].master, &views[0].backup, views[0].epoch)
                && up.count() == running.len()
                && views.iter().all(|other| knows(view, other))
        });
        (agreed && backup.is_some() == (running.len() > 1)).then_some((master, backup))
    }

    #[track_caller]
    pub fn settle(&self) -> (usize, Option<usize>) {
        until_some("the running sites agree on a master and a backup", || self.roles())
    }

    /// A file in the shared directory that any job can append to.
    pub fn ledger(&self, name: &str) -> PathBuf {
        let path = self.shared().join(name);
        fs::write(&path, "").unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
        path
    }

    /// Holds jobs back until the test lets them go.
    pub fn gate(&self, name: &str) -> Gate {
        Gate(self.shared().join(name))
    }
}

/// Whether `view` shows what `other` offers and where it is dialled. Both come some time after it has joined.
fn knows(view: &Status, other: &Status) -> bool {
    let profile = |status: &Status| {
        let SiteStatus { state, cores, memory_bytes, gpus, labels, addresses, .. } =
            status.sites.iter().find(|site| site.name == other.site)?.clone();
        let is_tried = !addresses.is_empty() || other.notices.concat().contains("cannot dial");
        is_tried.then_some((state, cores, memory_bytes, gpus, labels, addresses))
    };
    profile(other).is_some() && profile(view) == profile(other)
}

pub struct Gate(PathBuf);

impl Gate {
    /// A shell command that returns once the gate is open.
    pub fn script(&self) -> String {
        format!("until [ -e {} ]; do sleep 0.05; done", self.0.display())
    }

    pub fn open(&self) {
        fs::write(&self.0, "").unwrap();
    }
}

pub fn lines(path: &Path) -> Vec<String> {
    fs::read_to_string(path).unwrap().lines().map(String::from).collect()
}

impl std::ops::Index<usize> for Grid {
    type Output = Site;

    fn index(&self, at: usize) -> &Site {
        &self.sites[at]
    }
}

impl std::ops::IndexMut<usize> for Grid {
    fn index_mut(&mut self, at: usize) -> &mut Site {
        &mut self.sites[at]
    }
}
