//! The slow pings that keep open the links which some part of the site depends on.

use std::collections::BTreeSet;
use std::time::Duration;

use super::PERIODIC_CHECK_INTERVAL;
use crate::Site;

/// The silence after which an idle link is pinged. The round trip of a busy one is measured half as often.
const IDLE_PING_INTERVAL: Duration = Duration::from_secs(2);
/// How many round trips are measured in the search for neighbours.
const NEIGHBOUR_CANDIDATES: usize = 16;

impl Site {
    /// Pings each site that this one depends on. Links to the rest are left to time out.
    pub(crate) fn send_keepalives(&mut self) {
        self.choose_neighbours();
        let mut watched: BTreeSet<_> = self
            .job_table
            .tickets
            .sites()
            .chain(self.runs.origins())
            .chain(self.reservations.partners(self.me, self.now.wall))
            .collect();
        let surveyed = self.peers.count_measured(NEIGHBOUR_CANDIDATES);
        if self.config.neighbours.is_empty()
            && surveyed < NEIGHBOUR_CANDIDATES.min(self.roster.len().saturating_sub(1))
        {
            watched.extend(self.next_in_turn(1));
        }
        // No task depends on these, so their links need only stay open.
        let others = self.peers.neighbours().iter().copied().chain(self.role.backup());
        let others: BTreeSet<_> =
            others.chain(self.room_requests.lenders()).chain(self.room_lender.askers()).collect();
        for &site in watched.union(&others) {
            // Between sites that watch each other, one's pings serve both.
            let quiet = if watched.contains(&site) { PERIODIC_CHECK_INTERVAL } else { IDLE_PING_INTERVAL };
            let needed =
                self.peers.silence(self.now.time, site) >= quiet || self.peers.rtt(site).mean().is_zero();
            self.ping_unless_within(
                site,
                if needed { PERIODIC_CHECK_INTERVAL / 2 } else { IDLE_PING_INTERVAL * 2 },
            );
        }
        self.forget_departed_askers();
    }
}
