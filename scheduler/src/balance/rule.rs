//! Every way in which the published rule, which the simulator compares with, differs from the daemon's.

use common::Level;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BalanceRule {
    Predictive,
    /// Only the simulator offers it.
    Published,
}

impl BalanceRule {
    /// Whether a site at this level tells the master its load.
    pub(crate) fn reports(self, level: Level) -> bool {
        self == Self::Predictive || matches!(level, Level::Light | Level::Medium)
    }

    /// If not, master and neighbours answer once, and each change at the asker makes its request afresh.
    pub(crate) fn remembers_requests(self) -> bool {
        self == Self::Predictive
    }

    /// How many of the lightest sites the master names at once.
    pub(crate) fn most_answers(self) -> usize {
        if self == Self::Predictive { usize::MAX } else { 3 }
    }

    /// Whether a task moves only if it should end sooner. If not, it takes the first answer that fits.
    pub(crate) fn weighs_moves(self) -> bool {
        self == Self::Predictive
    }
}
