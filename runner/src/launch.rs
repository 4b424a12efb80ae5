//! What the agent tells the keeper about one run.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use common::{JobSpec, Resources, RunId, SiteId};
use guest_network::NetworkPolicy;
use serde::{Deserialize, Serialize};

/// An invitation and an API token, which a job that moves would carry away, and Slurm would store.
pub const SECRET_VARIABLES: [&str; 2] = ["GRIDLB_JOIN", "GRIDLB_TOKEN"];

/// All that a keeper needs to start one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub run: RunId,
    pub spec: Arc<JobSpec>,
    /// The `GRIDLB_*` variables, which override the job's own.
    pub env: BTreeMap<String, String>,
    /// The task's own last argument.
    pub line: Option<String>,
    /// The account to run under. `None` keeps the agent's own.
    pub account: Option<Account>,
    /// The limits of the sandbox. A local or trusted job has none.
    pub confinement: Option<Arc<Confinement>>,
    /// The most bytes that are kept of each output channel.
    pub output_limit: u64,
    /// The numbers of the devices that the run may use.
    pub gpus: Vec<u32>,
    pub redirect: Option<Redirect>,
    /// Runs start in order, each once it fits in this beside those that have. `None` always fits.
    pub room: Option<Resources>,
    /// If the run has not started within this time, it ends as [`Returned`](common::Exit::Returned).
    pub patience: Option<Duration>,
}

/// Files of the user's choice that take a run's output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Redirect {
    pub stdout: PathBuf,
    /// `None` joins it to `stdout`.
    pub stderr: Option<PathBuf>,
    pub append: bool,
    /// For `stdout` and `stderr`: whether a file that has the name already is another job's, and is kept.
    #[serde(default)]
    pub keep: [bool; 2],
}

/// The user and group ids under which a job runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// What a guest may reach, beyond the system's own files and its own directories.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    /// The paths that are open for reading and writing.
    pub shared: Vec<PathBuf>,
    /// Other names of those paths. A guest has the symbolic links on their way, which open nothing by themselves.
    pub aliases: Vec<PathBuf>,
    pub network: NetworkPolicy,
    pub disk: DiskShare,
}

/// How much of a disk guests may fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskShare {
    /// The percentage that all guests together may take of the space and inodes that would be free without them.
    pub percent: u8,
    /// The site that runs the guests. The files of every other site's tasks count.
    pub host: Option<SiteId>,
}

impl Default for DiskShare {
    fn default() -> Self {
        Self { percent: 50, host: None }
    }
}
