//! What a site's owner chooses.

use std::sync::Arc;
use std::time::Duration;

use common::{Capacity, LoadThresholds, Resources, SiteName, Speed};
use policy::QueueOrder;
use policy::planner::Algorithm;
use policy::reservation_placement::FitRule;
use policy::sharing::{DiskClassRules, SharingRules};

use crate::BalanceRule;

/// A site's settings. They stay the same while its agent runs.
#[derive(Clone, Debug)]
pub struct SiteConfig {
    /// The resources and labels that the site offers.
    pub capacity: Capacity,
    pub speed: Speed,
    /// The time after which a cluster ends any task.
    pub longest: Option<Duration>,
    /// Where others can dial this site, each as `HOST:PORT`.
    pub addresses: Vec<String>,
    /// The sites that are asked for room directly. If it is empty, those with the shortest round trip are.
    pub neighbours: Vec<SiteName>,
    pub thresholds: LoadThresholds,
    /// How long a site may be out of reach before its guests with retries left get a new attempt.
    pub lost_after: Duration,
    /// Guests are taken only while the load stays at or under this percentage.
    pub accept_up_to: u32,
    pub order: QueueOrder,
    pub queues: Arc<SharingRules>,
    /// If this is set, tasks that compute are mixed with tasks that wait for the disk.
    pub disk: Option<DiskClassRules>,
    /// How a period is chosen for a reservation that is asked for here.
    pub fit: FitRule,
    /// Whether other sites' reservations may suspend the tasks that were submitted here.
    pub others_may_suspend: bool,
    /// Whether guests are suspended for the site's own waiting tasks.
    pub suspend_guests: bool,
    pub planner: Algorithm,
    /// Whether the driver answers [`Effect::Probe`](crate::Effect::Probe).
    pub probe: bool,
    pub rule: BalanceRule,
    /// What the grid is told about this site's sandbox.
    pub sandbox: common::SandboxProfile,
}

impl SiteConfig {
    /// The capacity that other sites are told of. It is limited to what the guests' queue may hold.
    pub(crate) fn capacity_for_guests(&self) -> Capacity {
        let (own, rules) = (self.capacity.largest(), &self.queues);
        let cores = rules.ceiling(rules.guests().queue, self.capacity.resources.cores);
        let most =
            if cores < own.cores { Some(Resources { cores, ..own }) } else { self.capacity.per_task_limit };
        Capacity { per_task_limit: most, ..self.capacity.clone() }
    }
}

impl Default for SiteConfig {
    fn default() -> Self {
        Self {
            capacity: Capacity::default(),
            speed: Speed::ONE,
            longest: None,
            addresses: Vec::new(),
            neighbours: Vec::new(),
            thresholds: LoadThresholds::default(),
            lost_after: Duration::from_secs(600),
            accept_up_to: 100,
            order: QueueOrder::default(),
            queues: Arc::default(),
            disk: None,
            fit: FitRule::default(),
            others_may_suspend: false,
            suspend_guests: true,
            planner: Algorithm::default(),
            probe: true,
            rule: BalanceRule::Predictive,
            sandbox: common::SandboxProfile::default(),
        }
    }
}
