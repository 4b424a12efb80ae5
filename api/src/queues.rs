//! How a site is shared between its queues.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Queues {
    /// By name. Empty at a site that has none.
    pub queues: Vec<QueueStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct QueueStatus {
    pub name: String,
    /// If empty, anyone may use it.
    pub members: Vec<String>,
    /// `fifo`, `capacity`, `fair` or `deadline`.
    pub policy: String,
    /// Whether it lends what it leaves idle.
    pub shareable: bool,
    pub quota_percent: u32,
    /// The whole cores of that, which it takes back from borrowers.
    pub quota_cores: u32,
    /// The most that it can hold, with what it borrows.
    pub limit_cores: u32,
    /// At this site.
    pub running_cores: u64,
    pub suspended_cores: u64,
    pub waiting_cores: u64,
}
