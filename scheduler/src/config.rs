//! What a site's owner chooses.

use std::sync::Arc;
use std::time::Duration;

use common::{Capacity, Resources, SiteName, Speed, Thresholds};
use policy::QueueOrder;
use policy::planner::Algorithm;
use policy::reserving::FitRule;
use policy::sharing::{DiskClassRules, SharingRules};

use crate::BalanceRule;

#[derive(Clone, Debug)]
pub struct SiteConfig {
    /// What the site offers.
    pub capacity: Capacity,
    pub speed: Speed,
    /// The time after which a cluster ends any task.
    pub longest: Option<Duration>,
    /// Where others can dial this site, each as `HOST:PORT`.
    pub addresses: Vec<String>,
    /// If empty, the sites with the shortest round trip.
    pub neighbours: Vec<SiteName>,
    pub thresholds: Thresholds,
    /// How long a site may be out of reach before its guests with retries left get a new attempt.
    pub lost_after: Duration,
    /// Guests are taken only while the load stays at or under this percentage.
    pub accept_up_to: u32,
    pub order: QueueOrder,
    pub queues: Arc<SharingRules>,
    /// With one, tasks that compute and tasks that wait for it are mixed.
    pub disk: Option<DiskClassRules>,
    /// Where the reservations that are asked for here are placed.
    pub fit: FitRule,
    /// Whether other sites' reservations may suspend the tasks that were submitted here.
    pub others_may_suspend: bool,
    pub planner: Algorithm,
    /// Whether the driver answers [`Effect::Probe`](crate::Effect::Probe).
    pub probe: bool,
    pub rule: BalanceRule,
}

impl SiteConfig {
    /// What other sites are told that this one has.
    pub(crate) fn capacity_for_guests(&self) -> Capacity {
        let (own, rules) = (self.capacity.largest(), &self.queues);
        let cores = rules.ceiling(rules.guests().queue, self.capacity.resources.cores);
        let most = (cores < own.cores).then_some(Resources { cores, ..own }).or(self.capacity.most);
        Capacity { most, ..self.capacity.clone() }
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
            thresholds: Thresholds::default(),
            lost_after: Duration::from_secs(600),
            accept_up_to: 100,
            order: QueueOrder::default(),
            queues: Arc::default(),
            disk: None,
            fit: FitRule::default(),
            others_may_suspend: false,
            planner: Algorithm::default(),
            probe: true,
            rule: BalanceRule::Predictive,
        }
    }
}
