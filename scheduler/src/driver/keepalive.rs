//! The slow pings that keep open the links which some part of the site depends on.

use std::collections::BTreeSet;
use std::time::Duration;

use super::ROUND;
use crate::Site;

/// The silence after which an idle link is pinged. The round trip of a busy one is measured half as often.
const REMEASURE: Duration = Duration::from_secs(2);
/// How many round trips are measured in the search for neighbours.
const SURVEYED: usize = 16;

impl Site {
    /// Pings each site that this one depends on. Links to the rest are left to time out.
    pub(crate) fn keep_in_touch(&mut self) {
        self.choose_neighbours();
        let mut watched: BTreeSet<_> = self
            .ledger
            .tickets
            .sites()
            .chain(self.runs.origins())
            .chain(self.bookings.partners(self.me, self.now.wall))
            .collect();
        let surveyed = self.peers.count_measured(SURVEYED);
        if self.config.neighbours.is_empty() && surveyed < SURVEYED.min(self.roster.len().saturating_sub(1)) {
            watched.extend(self.next_in_turn(1));
        }
        // No task depends on these, so their links need only stay open.
        let others = self.peers.neighbours().iter().copied().chain(self.role.backup());
        let others: BTreeSet<_> = others.chain(self.asking.partners()).chain(self.lending.askers()).collect();
        for &site in watched.union(&others) {
            // Between sites that watch each other, one's pings serve both.
            let quiet = if watched.contains(&site) { ROUND } else { REMEASURE };
            let needed =
                self.peers.silence(self.now.time, site) >= quiet || self.peers.rtt(site).mean().is_zero();
            self.ping_unless_within(site, if needed { ROUND / 2 } else { REMEASURE * 2 });
        }
        self.forget_departed_askers();
    }
}
