//! What the roster says of each site, from where this one stands.

use common::{Kit, Labels, Resources, SiteId};

use crate::{Member, Site};

pub(super) static NOTHING: Kit = Kit::new(Resources { cores: 0, memory: 0, gpus: 0 }, Labels::new());

impl Site {
    pub(crate) fn name_of(&self, site: SiteId) -> String {
        self.roster.name(site).map_or_else(|| site.to_string(), ToString::to_string)
    }

    /// What the site has for this one's jobs, draining or not.
    pub(crate) fn kit_at(&self, site: SiteId) -> &Kit {
        if site == self.me {
            return &self.config.kit;
        }
        self.roster.get(site).map_or(&NOTHING, |member| &member.profile.kit)
    }

    pub(crate) fn open_kit_at(&self, site: SiteId) -> &Kit {
        self.roster.get(site).filter(|_| self.is_peer(site)).map_or(&NOTHING, Member::open_kit)
    }

    /// What new tasks may start on.
    pub(crate) fn open_kit(&self) -> &Kit {
        if self.roster.get(self.me).is_some_and(|member| member.draining) {
            &NOTHING
        } else {
            &self.config.kit
        }
    }

    pub(crate) fn is_cluster(&self, site: SiteId) -> bool {
        self.roster.get(site).is_some_and(|member| member.profile.kit.is_cluster)
    }

    /// Whether this site may deal with `site`. One that has itself been removed deals with nobody.
    pub(crate) fn is_peer(&self, site: SiteId) -> bool {
        site != self.me && self.roster.get(site).is_some() && self.roster.get(self.me).is_some()
    }

    pub(crate) fn peer_ids(&self) -> impl Iterator<Item = SiteId> + '_ {
        let inside = self.roster.get(self.me).is_some();
        self.roster.iter().map(|(site, _)| site).filter(move |&site| inside && site != self.me)
    }

    pub(crate) fn is_dialable(&self, site: SiteId) -> bool {
        self.roster.get(site).is_some_and(|member| member.profile.dialable)
    }

    pub(crate) fn can_connect(&self, site: SiteId) -> bool {
        self.is_peer(site) && (self.is_dialable(site) || self.is_dialable(self.me))
    }
}
