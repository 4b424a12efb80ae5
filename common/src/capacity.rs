//! What a site has for tasks, and what its way of running them allows.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cause::Shortfall;
use crate::resources::is_within_limits;
use crate::{Labels, Requirements, ResourceKind, Resources};

/// All that a site has for tasks, whether it is in use or not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    pub resources: Resources,
    pub labels: Labels,
    /// The most that one task can get, where that is less than everything: one node of a cluster, or what a site
    /// lends to guests.
    pub per_task_limit: Option<Resources>,
    pub backend: BackendCapabilities,
    /// The longest time limit that the site allows.
    pub max_time_limit: Option<Duration>,
}

/// How a site's way of running tasks bears on scheduling. The scheduler asks these, and never which backend it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackendCapabilities {
    /// The site's resources are a share of a cluster that others use too, so the cluster's load counts as well.
    pub is_share: bool,
    /// A task that the site has accepted may wait in another scheduler's queue, from which it can be recalled.
    pub has_own_queue: bool,
    /// The site can suspend a running task, so it can take lent cores back and hold reservations.
    pub can_suspend: bool,
    /// A start costs so little that short tasks are worth running here, and can be claimed before a core is free.
    pub can_claim_ahead: bool,
}

impl BackendCapabilities {
    /// Tasks run on the agent's own machine.
    pub const LOCAL: Self =
        Self { is_share: false, has_own_queue: false, can_suspend: true, can_claim_ahead: true };
    /// Each task is a Slurm batch job.
    pub const SLURM: Self =
        Self { is_share: true, has_own_queue: true, can_suspend: false, can_claim_ahead: false };
}

impl Default for BackendCapabilities {
    fn default() -> Self {
        Self::LOCAL
    }
}

impl Capacity {
    pub fn cores(cores: u32) -> Self {
        Self::new(Resources::cores(cores), Labels::new())
    }

    pub const fn new(resources: Resources, labels: Labels) -> Self {
        Self {
            resources,
            labels,
            per_task_limit: None,
            backend: BackendCapabilities::LOCAL,
            max_time_limit: None,
        }
    }

    /// Whether a job with this time limit, or with none, may run here.
    pub fn allows(&self, time_limit: Option<Duration>) -> bool {
        self.max_time_limit.is_none_or(|longest| time_limit <= Some(longest))
    }

    /// The most that one task can get.
    pub fn largest(&self) -> Resources {
        self.per_task_limit.map_or(self.resources, |most| most.meet(self.resources))
    }

    /// Whether the site could ever run a task with these requirements.
    pub fn covers(&self, need: &Requirements) -> bool {
        self.largest().covers(need.resources) && self.missing_label(need).is_none()
    }

    pub fn missing_label<'a>(&self, need: &'a Requirements) -> Option<(&'a String, &'a String)> {
        need.labels.iter().find(|&(key, value)| self.labels.get(key) != Some(value))
    }

    /// The first requirement that the site does not meet.
    pub fn shortfall(&self, need: &Requirements) -> Option<Shortfall> {
        let largest = self.largest();
        if let Some(kind) =
            ResourceKind::ALL.into_iter().find(|kind| kind.of(largest) < kind.of(need.resources))
        {
            return Some(match kind.of(largest) {
                0 => Shortfall::NoneOf(kind),
                most if self.per_task_limit.is_some() => Shortfall::TooLittleForOneTask { kind, most },
                most => Shortfall::TooLittle { kind, most },
            });
        }
        let (key, value) = self.missing_label(need)?;
        Some(Shortfall::Label { key: key.as_str().into(), value: value.as_str().into() })
    }

    pub fn is_within_limits(&self) -> bool {
        is_within_limits(self.resources, &self.labels)
    }
}
