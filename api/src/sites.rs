//! The grid as one site sees it, and changes to its membership.

use std::fmt;

use common::{Labels, LoadLevel, SandboxKind, SiteName};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The grid, as this site sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub site: SiteName,
    /// The grid's fingerprint, which is the same at all its sites.
    #[serde(default)]
    pub grid: Option<String>,
    pub role: Role,
    pub epoch: u64,
    pub master: Option<SiteName>,
    pub backup: Option<SiteName>,
    /// The grid's sites, sorted by name.
    pub sites: Vec<SiteStatus>,
    /// This site's queues, if it has any.
    pub queues: Vec<crate::QueueStatus>,
    pub counters: Counters,
    /// What this site's owner should know or do.
    pub notices: Vec<String>,
    /// This site's GPUs that can take no task, because other programs use them or they do not work.
    #[serde(default)]
    pub unavailable_gpus: Vec<UnavailableGpu>,
}

/// A GPU that can take no task just now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UnavailableGpu {
    /// Its number in `nvidia-smi`.
    pub gpu: String,
    /// The programs outside gridlb that use it. At most 8 are listed, those with the most memory first.
    pub processes: Vec<GpuProcess>,
    /// What `nvidia-smi` says, if the GPU does not work.
    pub fault: Option<String>,
}

/// A process that uses a GPU. What the driver or the system does not tell is null.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuProcess {
    pub program: Option<String>,
    pub pid: Option<i32>,
    pub user: Option<String>,
    pub memory_bytes: Option<u64>,
}

impl fmt::Display for UnavailableGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(fault) = &self.fault {
            return write!(f, "GPU {} does not work (nvidia-smi: {fault})", self.gpu);
        }
        let processes: Vec<_> = self.processes.iter().map(ToString::to_string).collect();
        write!(f, "GPU {} is in use by {}", self.gpu, processes.join(", "))
    }
}

impl fmt::Display for GpuProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.program.as_deref().unwrap_or("an unknown program"))?;
        let details = [
            self.pid.map(|pid| format!("pid {pid}")),
            self.user.as_ref().map(|user| format!("user {user}")),
            self.memory_bytes.map(|bytes| bytesize::ByteSize(bytes).to_string()),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        if details.is_empty() { Ok(()) } else { write!(f, " ({})", details.join(", ")) }
    }
}

/// A site's role in the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Master,
    Backup,
    Member,
}

/// The grid's sites.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sites {
    /// The sites, sorted by name.
    pub sites: Vec<SiteStatus>,
}

/// One site's resources and load.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SiteStatus {
    pub name: SiteName,
    pub state: SiteState,
    pub cores: u32,
    /// Whether the site submits to Slurm. Its `cores` are then its share, and its `load` is that of the whole
    /// partition.
    pub cluster: bool,
    pub memory_bytes: u64,
    pub gpus: u32,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    /// The site's utilisation, where 1.0 is full. More than that means that jobs wait.
    pub load: f64,
    pub level: LoadLevel,
    /// The speed of one core, where 1.0 is a typical one. It is null if the site has no cores, or has not reported.
    pub speed: Option<f64>,
    /// The round trip from this site, if it has been measured.
    pub round_trip_seconds: Option<f64>,
    /// The rate at which inputs go there from this site, if it has been measured.
    pub bandwidth_bytes_per_second: Option<u64>,
    pub admin: bool,
    /// The site's addresses. The list is empty for a site that can only dial out.
    pub addresses: Vec<String>,
    /// The sandbox in which the site runs other sites' jobs. For a cluster it is the login node's, and the compute
    /// nodes may have another.
    #[serde(default)]
    pub sandbox: SandboxKind,
    /// Whether the site would refuse this site's jobs, because it has no sandbox and does not trust this one.
    #[serde(default)]
    pub refuses_jobs: bool,
}

/// Whether a site can be reached, and takes new work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SiteState {
    Up,
    Draining,
    Unreachable,
}

/// Counts since the agent started. Each task of an array counts as one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counters {
    pub load_reports_sent: u64,
    pub jobs_forwarded: u64,
    pub jobs_received: u64,
}

/// A change to a site's place in the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SiteAction {
    /// Start nothing more at the site. Its running tasks finish, and its waiting jobs move if they can.
    Drain,
    Resume,
    Remove,
}

/// The options for changing a site.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SiteActionQuery {
    /// Makes a drain also end the tasks that other sites have there. The other actions ignore it.
    pub now: bool,
}

/// A request for an invitation to join the grid.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewInvitation {
    #[schema(minimum = 1, maximum = 4_096)]
    pub uses: u32,
    #[schema(minimum = 1, maximum = 31_622_400)]
    pub expires_seconds: u64,
    #[serde(default)]
    pub admin: bool,
}

/// An invitation, whose token lets another machine join the grid.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Invitation {
    pub token: String,
    pub expires: jiff::Timestamp,
}

/// The answer of an agent that can take jobs. An agent that cannot answers with a `Problem`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Health {
    pub ok: bool,
}
