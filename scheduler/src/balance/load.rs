//! Measures this site's load: the demand for cores, over the cores that it has.

use common::{ClusterLoad, Load, LoadLevel};

use crate::Site;

impl Site {
    /// The load that this site reports. For a share of a cluster, it is that of the whole cluster.
    pub(crate) fn load_now(&self) -> Load {
        let own = self.own_load();
        if !self.config.capacity.backend.is_share {
            return own;
        }
        let (ClusterLoad { cores, demand, wait }, used) = (self.cluster, self.runs.committed_cores());
        let waiting = own.demand.saturating_sub(used * Load::CORE);
        Load {
            capacity: cores.max(1).saturating_mul(Load::CORE),
            demand: demand.max(used).saturating_mul(Load::CORE).saturating_add(waiting),
            backfill_cores: wait
                .map_or(0, |_| u64::from(self.config.capacity.resources.cores).saturating_sub(used) as u32),
            ..own
        }
    }

    /// Whether waiting tasks should look elsewhere. A share or a quota can hold them back at any load.
    pub(crate) fn is_heavy(&self, load: Load) -> bool {
        self.config.thresholds.level(load) == LoadLevel::Heavy
            || self.config.capacity.backend.is_share
            || self.uses_sharing_policy()
    }
}
