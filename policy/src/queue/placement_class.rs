//! Groups waiting tasks by the sites that could run them.

use std::sync::Arc;

use common::{Capacity, Requirements, SiteId};

use crate::sharing::TaskGroup;

/// Where a task may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AllowedSites {
    Home,
    Anywhere,
    /// One other site.
    Only(SiteId),
    /// Any other site, because the task's time limit is too long for this one.
    OtherSites,
    /// Any site but the cluster in whose own queue the task waits. It must be withdrawn from there first.
    OutsideCluster,
}

impl AllowedSites {
    /// A job has at most one queue entry of each kind.
    pub(super) fn entry_kind(self) -> u8 {
        match self {
            Self::Home => 0,
            Self::Anywhere | Self::Only(_) | Self::OtherSites => 1,
            Self::OutsideCluster => 2,
        }
    }
}

/// Tasks of one class are alike in which sites could ever take them. Narrower classes sort first.
/// The queue rounds a class's memory down, so another site that suits the class may yet be too small for an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PlacementClass {
    pub requirements: Arc<Requirements>,
    pub allowed_sites: AllowedSites,
    pub group: TaskGroup,
}

impl PlacementClass {
    pub fn suits_home(&self, home: &Capacity) -> bool {
        matches!(self.allowed_sites, AllowedSites::Home | AllowedSites::Anywhere)
            && home.covers(&self.requirements)
    }

    pub fn allows(&self, site: SiteId) -> bool {
        matches!(
            self.allowed_sites,
            AllowedSites::Anywhere | AllowedSites::OtherSites | AllowedSites::OutsideCluster
        ) || self.allowed_sites == AllowedSites::Only(site)
    }

    pub fn suits(&self, site: SiteId, capacity: &Capacity) -> bool {
        self.allows(site) && capacity.covers(&self.requirements)
    }
}
