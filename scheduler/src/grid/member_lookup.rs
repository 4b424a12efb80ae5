//! Looks up what the roster says of each site, as it bears on this one.

use common::{BackendCapabilities, Capacity, Labels, Reachability, Resources, SiteId};

use super::Member;
use crate::Site;

pub(super) static NO_CAPACITY: Capacity =
    Capacity::new(Resources { cores: 0, memory: 0, gpus: 0 }, Labels::new());

impl Site {
    pub(crate) fn name_of(&self, site: SiteId) -> String {
        self.roster.name(site).map_or_else(|| site.to_string(), ToString::to_string)
    }

    /// What the site has for this one's jobs, draining or not.
    pub(crate) fn capacity_at(&self, site: SiteId) -> &Capacity {
        if site == self.me {
            return &self.config.capacity;
        }
        self.roster.get(site).map_or(&NO_CAPACITY, |member| &member.profile.capacity)
    }

    pub(crate) fn open_capacity_at(&self, site: SiteId) -> &Capacity {
        if !self.is_peer(site) {
            return &NO_CAPACITY;
        }
        self.roster.get(site).map_or(&NO_CAPACITY, Member::open_capacity)
    }

    /// What new tasks may start on.
    pub(crate) fn open_capacity(&self) -> &Capacity {
        if self.roster.get(self.me).is_some_and(|member| member.draining) {
            &NO_CAPACITY
        } else {
            &self.config.capacity
        }
    }

    pub(crate) fn backend_at(&self, site: SiteId) -> BackendCapabilities {
        self.roster.get(site).map_or(BackendCapabilities::LOCAL, |member| member.profile.capacity.backend)
    }

    /// Whether this site may deal with `site`. One that has itself been removed deals with nobody.
    pub(crate) fn is_peer(&self, site: SiteId) -> bool {
        site != self.me && self.roster.get(site).is_some() && self.roster.get(self.me).is_some()
    }

    pub(crate) fn peer_ids(&self) -> impl Iterator<Item = SiteId> + '_ {
        let inside = self.roster.get(self.me).is_some();
        self.roster.iter().map(|(site, _)| site).filter(move |&site| inside && site != self.me)
    }

    pub(crate) fn reachability(&self, site: SiteId) -> Reachability {
        self.roster.get(site).map_or(Reachability::OutboundOnly, |member| member.profile.reachability)
    }

    pub(crate) fn can_connect(&self, site: SiteId) -> bool {
        self.is_peer(site) && self.reachability(site).can_connect_with(self.reachability(self.me))
    }
}
