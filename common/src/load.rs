//! How busy a site is.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Speed;

/// Utilisation is `demand / capacity`. Both are kept, in thousandths of a core, so that
/// comparisons are exact: 5 points must never round to more than 5.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub capacity: u64,
    /// Allocated cores, the machine's other work, and the cores that waiting tasks ask for.
    pub demand: u64,
    /// Of each of those cores.
    pub speed: Speed,
    /// Cores that stand idle although tasks wait, as those are too wide. A change in this alone is not reported.
    /// For a cluster: what is left of its share, however full it is, and that is reported.
    pub gaps: u32,
}

impl Load {
    /// One core, in the unit of both fields.
    pub const CORE: u64 = 1_000;

    /// 1.0 is full. A site without cores has no load.
    pub fn utilisation(self) -> f64 {
        if self.capacity == 0 { 0.0 } else { self.demand as f64 / self.capacity as f64 }
    }

    /// What a guest might get: the free cores, or a gap to backfill.
    pub fn open_cores(self) -> u64 {
        self.free_cores().max(self.gaps.into())
    }

    pub fn free_cores(self) -> u64 {
        self.capacity.saturating_sub(self.demand).saturating_add(Self::CORE / 2) / Self::CORE
    }
}

/// The state of the cluster that a site submits to, with all of its users' jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClusterLoad {
    /// On the nodes that work.
    pub cores: u64,
    /// Cores that are allocated, or that jobs are queued for.
    pub demand: u64,
    /// When a job submitted now should start. `None` while none can be.
    pub wait: Option<Duration>,
}

/// Percentages of utilisation that part the levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Thresholds {
    pub light: u32,
    pub medium: u32,
    /// Above this, a site with waiting jobs looks for room elsewhere.
    pub heavy: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Light,
    Medium,
    Busy,
    Heavy,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { light: 30, medium: 60, heavy: 80 }
    }
}

impl Thresholds {
    pub fn level(self, load: Load) -> Level {
        let percent = u128::from(load.demand) * 100;
        let threshold_demand = |threshold: u32| u128::from(threshold) * u128::from(load.capacity);
        if load.capacity == 0 || percent < threshold_demand(self.light) {
            Level::Light
        } else if percent <= threshold_demand(self.medium) {
            Level::Medium
        } else if percent <= threshold_demand(self.heavy) {
            Level::Busy
        } else {
            Level::Heavy
        }
    }
}
