//! Three sites that are as far apart as one machine allows: each has its own account, home, address and disks.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use api::{Client, ClientError, Job, JobQuery, JobRef, JobSummary, JobsQuery, LogQuery, WaitQuery};
use tokio::runtime::{Builder, Runtime};

use crate::Scope;
use crate::fillable_disk::Disk;
use crate::harness::{Grid, UNPRIVILEGED, is_root};

pub const SITES: [&str; 3] = ["a", "b", "c"];
pub const CORES: u32 = 2;
/// For the scope in which sites give up on each other. No site counts as out of reach any sooner.
pub const LOST_AFTER: Duration = Duration::from_secs(3);

pub struct Lab {
    /// By site. Empty if no disk is to fill.
    pub disks: Vec<Disks>,
    pub grid: Grid,
    pub ledger: PathBuf,
}

pub struct Disks {
    pub state: Disk,
    pub results: Disk,
}

/// What a site's user needs in order to work there, from any thread.
pub struct Login {
    pub site: String,
    pub home: PathBuf,
    /// Holds one folder for each sweep.
    pub results: PathBuf,
    pub uid: Option<u32>,
    binary: PathBuf,
    state: PathBuf,
    client: Client,
    runtime: Runtime,
}

impl Lab {
    pub fn new(scope: Scope, has_disks: bool) -> Self {
        let grid = Grid::empty();
        let mut lab = Self { disks: Vec::new(), ledger: grid.ledger("ledger"), grid };
        let (shared, cores) = (lab.grid.shared(), CORES.to_string());
        for number in 1..=SITES.len() as u32 {
            let listen = format!("127.0.0.{}:0", number + 1);
            // The jobs of `a` run unconfined, and all other guests in a sandbox.
            let trust = if number > 1 { &["--trust", "a"][..] } else { &[] };
            let options = ["--cores", &cores, "--listen", &listen, "--share", shared.to_str().unwrap()];
            // A disk that the storm fills must not evict the guests on it, since every job is to succeed.
            let share = ["--guest-disk", "100"];
            let uid = is_root().then_some(UNPRIVILEGED + number);
            let mut site = lab.grid.prepare_as(uid, &[&options[..], &share, trust].concat());
            if scope == Scope::Everything {
                site.configure(&format!("lost_after = \"{}s\"", LOST_AFTER.as_secs()));
            }
            for dir in [site.home(), site.home().join("sweeps"), site.dir.clone()] {
                make_dir(&dir, 0o700, uid);
            }
            if has_disks {
                lab.disks.push(Disks { state: Disk::mount(&site.dir), results: Disk::mount(&site.cwd) });
            }
            lab.grid.enter(site);
        }
        lab.grid.settle();
        lab
    }

    pub fn login(&self, at: usize) -> Login {
        let site = &self.grid[at];
        Login {
            site: site.name.clone(),
            home: site.home(),
            results: site.cwd.clone(),
            uid: site.uid,
            binary: site.binary.clone(),
            state: site.dir.clone(),
            client: Client::new(&site.dir),
            runtime: Builder::new_current_thread().enable_all().build().unwrap(),
        }
    }
}

impl Drop for Lab {
    /// The sites stop before their disks go, and those go before the grid deletes its directory.
    fn drop(&mut self) {
        self.grid.sites.clear();
    }
}

impl Login {
    pub fn command(&self, cwd: &Path, umask: u32) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &format!(r#"umask {umask:o}; exec "$0" "$@""#)]).arg(&self.binary);
        command.current_dir(cwd).stdin(Stdio::null()).env_clear();
        command.env("PATH", "/usr/bin:/bin").env("HOME", &self.home).env("GRIDLB_DIR", &self.state);
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command
    }

    pub fn make_dir(&self, dir: &Path, mode: u32) {
        make_dir(dir, mode, self.uid);
    }

    pub fn give(&self, path: &Path) {
        chown(path, self.uid, self.uid).unwrap();
    }

    /// The jobs whose name contains this.
    pub fn jobs(&self, name: &str) -> Result<Vec<JobSummary>, ClientError> {
        let query =
            JobsQuery { name: Some(name.into()), limit: Some(api::PAGE_LIMIT), ..JobsQuery::default() };
        Ok(self.runtime.block_on(self.client.jobs(&query))?.jobs)
    }

    /// The job once it has ended, or as it is after `patience`.
    pub fn job(&self, id: &JobRef, patience: Duration) -> Result<Job, ClientError> {
        self.runtime.block_on(async {
            self.client.wait(id, &WaitQuery { timeout_ms: Some(patience.as_millis() as u64) }).await?;
            self.client.job(id, &JobQuery::default()).await
        })
    }

    pub fn log(&self, id: &JobRef, query: &LogQuery) -> Result<Vec<u8>, ClientError> {
        self.runtime.block_on(async { self.client.logs(id, query).await?.collect().await })
    }
}

fn make_dir(dir: &Path, mode: u32, uid: Option<u32>) {
    fs::create_dir_all(dir).unwrap();
    fs::set_permissions(dir, Permissions::from_mode(mode)).unwrap();
    chown(dir, uid, uid).unwrap();
}
