//! What has happened in the grid lately: load, roles and failures, and tasks that moved.

use std::time::Duration;

use common::{LoadThresholds, SiteName};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The number of equal slots into which a [`LookbackPeriod`] is divided.
pub const SLOTS: usize = 150;
/// The most sites in one [`Activity`].
pub const TRACES_LIMIT: usize = 100;
/// The most events that an agent remembers.
pub const TIMELINE_LIMIT: usize = 500;
/// The most flows in one [`Flows`].
pub const FLOWS_LIMIT: usize = 1_000;

/// How far to look back from now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Span)]
pub enum LookbackPeriod {
    #[default]
    #[serde(rename = "5m")]
    Minutes,
    #[serde(rename = "1h")]
    Hour,
    #[serde(rename = "24h")]
    Day,
}

impl LookbackPeriod {
    pub const ALL: [Self; 3] = [Self::Minutes, Self::Hour, Self::Day];

    /// The length of one of its [`SLOTS`].
    pub fn slot(self) -> Duration {
        let minutes = match self {
            Self::Minutes => 5,
            Self::Hour => 60,
            Self::Day => 24 * 60,
        };
        Duration::from_secs(minutes * 60) / SLOTS as u32
    }
}

/// Chooses the period and the sites of an activity report.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ActivityQuery {
    #[param(inline)]
    pub span: LookbackPeriod,
    /// Include the load of only those sites whose name contains this.
    pub site: String,
}

/// The grid's recent load and events, as this site has seen them since its agent started.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Activity {
    /// This site's thresholds, by which it gives every site a level of load.
    pub thresholds: LoadThresholds,
    /// When the first slot began. The last slot is still under way.
    pub start: Timestamp,
    pub slot_seconds: f64,
    /// The load of up to 100 sites, sorted by name.
    pub load: Vec<LoadHistory>,
    /// Up to 500 events, newest first. The span does not limit these.
    pub timeline: Vec<GridEvent>,
}

/// One site's load over time.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Trace)]
pub struct LoadHistory {
    pub site: SiteName,
    /// The mean load in each slot, oldest first, where 1.0 is full. It is null where nothing is known.
    pub load: Vec<Option<f32>>,
}

/// An event in the grid, such as a change of master or a site that became unreachable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Happening)]
pub struct GridEvent {
    /// When this site learned of the event.
    pub at: Timestamp,
    pub kind: GridEventKind,
    pub site: SiteName,
    pub epoch: u64,
}

/// What happened to the event's site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = HappeningKind)]
pub enum GridEventKind {
    /// This site's agent started.
    Started,
    /// The site became the master.
    Master,
    /// The site was the master, and no other has taken over yet.
    MasterLost,
    /// The site became the backup.
    Backup,
    Joined,
    Removed,
    Unreachable,
    Returned,
    Draining,
    Resumed,
}

/// Chooses the period over which moved tasks are counted.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct FlowsQuery {
    #[param(inline)]
    pub span: LookbackPeriod,
}

/// How many tasks have moved between each pair of sites.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Flows {
    /// Up to 1,000 flows, largest first.
    pub flows: Vec<Flow>,
    /// The sites that did not answer. A flow between two of them is missing.
    pub silent: Vec<SiteName>,
}

/// The tasks that have moved from one site to another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Flow {
    pub from: SiteName,
    pub to: SiteName,
    /// How many tasks moved within the span.
    pub moved: u64,
    /// How many tasks are at the receiving site now, whenever they moved.
    pub present: u64,
}
