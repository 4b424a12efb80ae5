//! Election terms, and the rule for which of two masters stays.

use serde::{Deserialize, Serialize};

use crate::SiteId;

/// One site's time as master. Ordered by epoch, then by site, so no two masters ever tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term {
    pub epoch: u64,
    pub master: SiteId,
}

/// What a master says of itself in each heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MasterClaim {
    pub term: Term,
    /// Whether any site other than the heartbeat's receiver follows this master.
    pub followed: bool,
    pub backup: Option<SiteId>,
    /// Counts changes of `backup` within the term.
    pub appointment: u64,
}

impl MasterClaim {
    /// Whether this master stays when the two meet. Having followers counts before the term, so that a site which
    /// elected itself while alone unseats nobody.
    pub fn outranks(&self, other: &Self) -> bool {
        (self.followed, self.term) > (other.followed, other.term)
    }
}
