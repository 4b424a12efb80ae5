//! How a site is shared between its queues.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A site's queues.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Queues {
    /// The queues, sorted by name. The list is empty at a site that has none.
    pub queues: Vec<QueueStatus>,
}

/// One queue's configuration and current use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct QueueStatus {
    pub name: String,
    /// The users who may use the queue. If there are none, anyone may.
    pub members: Vec<String>,
    /// How the queue orders its jobs: `fifo`, `capacity`, `fair` or `deadline`.
    pub policy: String,
    /// Whether the queue lends the cores that it leaves idle.
    pub shareable: bool,
    pub quota_percent: u32,
    /// The quota in whole cores, which the queue takes back from borrowers.
    pub quota_cores: u32,
    /// The most cores that the queue can hold, including what it borrows.
    pub limit_cores: u32,
    /// The cores of the queue's tasks that are running at this site.
    pub running_cores: u64,
    pub suspended_cores: u64,
    pub waiting_cores: u64,
}
