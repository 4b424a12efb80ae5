//! Which sites a waiting task could go to.

use std::sync::Arc;

use common::{Kit, SiteId};

use crate::sharing::Group;

/// Where a task may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Home,
    Anywhere,
    /// One other site.
    Only(SiteId),
    /// Any other site: its time limit is too long for this one.
    Abroad,
    /// Any site but the cluster in whose own queue it waits. It must be withdrawn from there first.
    Away,
}

impl Reach {
    /// A job has at most one entry in each.
    pub(super) fn place(self) -> u8 {
        match self {
            Self::Home => 0,
            Self::Anywhere | Self::Only(_) | Self::Abroad => 1,
            Self::Away => 2,
        }
    }
}

/// Tasks of one class are alike in which sites could ever take them. Narrower classes sort first.
/// The queue rounds a class's memory down, so another site that suits the class may yet be too small for an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub kit: Arc<Kit>,
    pub reach: Reach,
    pub group: Group,
}

impl Class {
    pub fn suits_home(&self, home: &Kit) -> bool {
        matches!(self.reach, Reach::Home | Reach::Anywhere) && home.covers(&self.kit)
    }

    pub fn allows(&self, site: SiteId) -> bool {
        matches!(self.reach, Reach::Anywhere | Reach::Abroad | Reach::Away) || self.reach == Reach::Only(site)
    }

    pub fn suits(&self, site: SiteId, kit: &Kit) -> bool {
        self.allows(site) && kit.covers(&self.kit)
    }
}
