//! What has happened in the grid lately: load, roles and failures, and tasks that moved.

use std::time::Duration;

use common::{SiteName, Thresholds};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The parts into which a [`Span`] is cut.
pub const SLOTS: usize = 150;
/// The most sites in one [`Activity`].
pub const TRACES_LIMIT: usize = 100;
/// The most happenings that an agent remembers.
pub const TIMELINE_LIMIT: usize = 500;
/// The most flows in one [`Flows`].
pub const FLOWS_LIMIT: usize = 1_000;

/// How far to look back from now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub enum Span {
    #[default]
    #[serde(rename = "5m")]
    Minutes,
    #[serde(rename = "1h")]
    Hour,
    #[serde(rename = "24h")]
    Day,
}

impl Span {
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

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ActivityQuery {
    #[param(inline)]
    pub span: Span,
    /// Only the load of sites whose name contains this.
    pub site: String,
}

/// As this site saw it, since its agent started.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Activity {
    /// This site's own, by which it gives every site its level.
    pub thresholds: Thresholds,
    /// When the first slot began. The last is still under way.
    pub start: Timestamp,
    pub slot_seconds: f64,
    /// By name, and no more than 100.
    pub load: Vec<Trace>,
    /// Newest first, whatever the span, and no more than 500.
    pub timeline: Vec<Happening>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Trace {
    pub site: SiteName,
    /// The mean of each slot, oldest first, where 1.0 is full. Null where nothing is known.
    pub load: Vec<Option<f32>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Happening {
    /// When this site learned of it.
    pub at: Timestamp,
    pub kind: HappeningKind,
    pub site: SiteName,
    pub epoch: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HappeningKind {
    /// The site is this one, and its agent started.
    Started,
    /// The site is the master.
    Master,
    /// The site was the master, and no other is yet.
    MasterLost,
    /// The site is the backup.
    Backup,
    Joined,
    Removed,
    Unreachable,
    Returned,
    Draining,
    Resumed,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct FlowsQuery {
    #[param(inline)]
    pub span: Span,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Flows {
    /// Largest first, and no more than 1,000.
    pub flows: Vec<Flow>,
    /// Sites that gave no count. A flow between two of them is missing.
    pub silent: Vec<SiteName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Flow {
    pub from: SiteName,
    pub to: SiteName,
    /// Tasks that moved within the span.
    pub moved: u64,
    /// Tasks that are there now, whenever they moved.
    pub present: u64,
}
