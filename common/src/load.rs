//! How busy a site is.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Speed;

/// A site's load. Its utilisation is `demand / capacity`. Both are kept, in thousandths of a core, so that
/// comparisons are exact: a change of 5 points must never round to more than 5.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub capacity: u64,
    /// Allocated cores, the machine's other work, and the cores that waiting tasks ask for.
    pub demand: u64,
    /// The speed of each of the site's cores.
    pub speed: Speed,
    /// The cores that stand idle although tasks wait, because those tasks are too wide. A change in this alone is
    /// not reported.
    ///
    /// For a cluster, this is what is left of the site's share, however full the cluster is, and a change is
    /// reported.
    pub backfill_cores: u32,
}

impl Load {
    /// One core, in the unit of `capacity` and `demand`.
    pub const CORE: u64 = 1_000;

    /// Returns 1.0 for a site that is exactly full, and 0.0 for one without cores.
    pub fn utilisation(self) -> f64 {
        if self.capacity == 0 { 0.0 } else { self.demand as f64 / self.capacity as f64 }
    }

    /// The cores that another site's task might get: the free ones, or a gap to backfill.
    pub fn open_cores(self) -> u64 {
        self.free_cores().max(self.backfill_cores.into())
    }

    pub fn free_cores(self) -> u64 {
        self.capacity.saturating_sub(self.demand).saturating_add(Self::CORE / 2) / Self::CORE
    }
}

/// The state of the cluster that a site submits to, with all of its users' jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClusterLoad {
    /// The cores of the nodes that are working.
    pub cores: u64,
    /// Cores that are allocated, or that jobs are queued for.
    pub demand: u64,
    /// How long a job submitted now should wait. This is `None` while no job can be submitted.
    pub wait: Option<Duration>,
}

/// The percentages of utilisation that separate the levels of load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Thresholds)]
pub struct LoadThresholds {
    pub light: u32,
    pub medium: u32,
    /// Above this, a site with waiting jobs looks for room elsewhere.
    pub heavy: u32,
}

/// How busy a site is, by its utilisation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Level)]
pub enum LoadLevel {
    Light,
    Medium,
    Busy,
    Heavy,
}

impl Default for LoadThresholds {
    fn default() -> Self {
        Self { light: 30, medium: 60, heavy: 80 }
    }
}

impl LoadThresholds {
    pub fn level(self, load: Load) -> LoadLevel {
        let percent = u128::from(load.demand) * 100;
        let threshold_demand = |threshold: u32| u128::from(threshold) * u128::from(load.capacity);
        if load.capacity == 0 || percent < threshold_demand(self.light) {
            LoadLevel::Light
        } else if percent <= threshold_demand(self.medium) {
            LoadLevel::Medium
        } else if percent <= threshold_demand(self.heavy) {
            LoadLevel::Busy
        } else {
            LoadLevel::Heavy
        }
    }
}
