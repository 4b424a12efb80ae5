//! The grid as one site sees it, and changes to its membership.

use common::{Labels, Level, SiteName};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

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
    /// By name.
    pub sites: Vec<SiteStatus>,
    /// This site's own, if it has any.
    pub queues: Vec<crate::QueueStatus>,
    pub counters: Counters,
    /// What this site's owner should know or do.
    pub notices: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Master,
    Backup,
    Member,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sites {
    /// By name.
    pub sites: Vec<SiteStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SiteStatus {
    pub name: SiteName,
    pub state: SiteState,
    pub cores: u32,
    /// It submits to Slurm. Its cores are then its share, and its load the whole partition's.
    pub cluster: bool,
    pub memory_bytes: u64,
    pub gpus: u32,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    /// 1.0 is full; more means that jobs wait.
    pub load: f64,
    pub level: Level,
    /// Of one core, where 1.0 is a typical one. `None` if it has no cores, or has not reported.
    pub speed: Option<f64>,
    /// From this site, where it has been measured.
    pub round_trip_seconds: Option<f64>,
    /// At which inputs go there from this site, where that has been measured.
    pub bandwidth_bytes_per_second: Option<u64>,
    pub admin: bool,
    /// Empty for a site that can only dial out.
    pub addresses: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SiteState {
    Up,
    Draining,
    Unreachable,
}

/// Since the agent started. An array's tasks count one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counters {
    pub load_reports_sent: u64,
    pub jobs_forwarded: u64,
    pub jobs_received: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SiteAction {
    /// Start nothing more there. What runs finishes, and its waiting jobs move if they can.
    Drain,
    Resume,
    Remove,
}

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

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Invitation {
    pub token: String,
    pub expires: jiff::Timestamp,
}

/// The answer of an agent that can take jobs. One that cannot gives a problem.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Health {
    pub ok: bool,
}
