//! A site's role in the election: master, or standby.

use std::time::Duration;

use backup::Standby;
use common::message::ClaimedRole;
use common::{LoadTable, SiteId, Term, Time};
use master::Master;

/// Whether this site is the master, or stands by to replace it.
pub(crate) enum ElectionRole {
    Master(Master),
    Standby {
        standby: Standby,
        /// The master's session. One that has restarted counts its appointments afresh.
        session: u64,
        /// The last other site to claim a later term: the first to try if the master fails.
        rival: Option<SiteId>,
    },
}

impl ElectionRole {
    pub fn leaderless(now: Time, me: SiteId, term: Term) -> Self {
        Self::Standby {
            standby: Standby::leaderless(now, me, term, LoadTable::default()),
            session: 0,
            rival: None,
        }
    }

    pub fn term(&self) -> Term {
        match self {
            Self::Master(master) => master.term(),
            Self::Standby { standby, .. } => standby.term(),
        }
    }

    /// The live master, which may be this site.
    pub fn leader(&self) -> Option<SiteId> {
        match self {
            Self::Standby { standby, .. } if !standby.has_master() => None,
            _ => Some(self.term().master),
        }
    }

    pub fn backup(&self) -> Option<SiteId> {
        match self {
            Self::Master(master) => master.backup(),
            Self::Standby { standby, .. } => standby.backup(),
        }
    }

    pub fn table(&self) -> &LoadTable {
        match self {
            Self::Master(master) => master.table(),
            Self::Standby { standby, .. } => standby.table(),
        }
    }

    pub fn master_mut(&mut self) -> Option<&mut Master> {
        match self {
            Self::Master(master) => Some(master),
            Self::Standby { .. } => None,
        }
    }

    pub fn deadline(&self) -> Time {
        match self {
            Self::Master(master) => master.deadline(),
            Self::Standby { standby, .. } => standby.deadline(),
        }
    }

    /// The part of [`Self::deadline`] that is not about heartbeats.
    pub fn next_look(&self) -> Option<Time> {
        match self {
            Self::Master(master) => master.next_look(),
            Self::Standby { .. } => None,
        }
    }

    /// Discounts time in which this process did not run.
    pub fn excuse(&mut self, stall: Duration) {
        match self {
            Self::Master(master) => master.excuse(stall),
            Self::Standby { standby, .. } => standby.excuse(stall),
        }
    }

    /// Stops relying on a site that has been removed from the grid.
    pub fn exclude(&mut self, now: Time, site: SiteId) {
        match self {
            Self::Master(master) => master.lose(now, site),
            Self::Standby { standby, .. } if standby.term().master == site => standby.resigned(now),
            Self::Standby { .. } => {}
        }
    }

    pub fn claimed_role(&self, to: SiteId) -> ClaimedRole {
        match self {
            Self::Master(master) => ClaimedRole::Leads(master.claim(to)),
            Self::Standby { standby, .. } if standby.has_master() => ClaimedRole::Follows(standby.term()),
            Self::Standby { standby, .. } => ClaimedRole::Leaderless(standby.term()),
        }
    }
}
