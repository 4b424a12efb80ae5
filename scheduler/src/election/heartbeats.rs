//! What a heartbeat says of the election, and how a site settles rival claims to be master.

use std::time::Duration;

use common::message::{BalanceMessage, ClaimedRole, ElectionMessage, Heartbeat, HeartbeatKind, Message};
use common::{MasterClaim, SiteId, Term, Time};
use master::FollowerStatus;

use super::role::ElectionRole;
use crate::outbox::When;
use crate::{Effect, Site};

/// An answer to a ping older than this no longer counts as direct contact.
const MAX_PONG_AGE: Duration = Duration::from_secs(3);

impl Site {
    pub(crate) fn on_beat(&mut self, from: SiteId, beat: Heartbeat) {
        let fresh = match beat.kind {
            HeartbeatKind::Pong { echo } if self.now.time - echo < MAX_PONG_AGE => Some(echo),
            _ => None,
        };
        match beat.claimed_role {
            ClaimedRole::Leads(claim) if claim.term.master == from => {
                self.on_claim(claim, beat.position.session, fresh)
            }
            ClaimedRole::Leads(_) => return,
            ClaimedRole::Follows(term) | ClaimedRole::Leaderless(term) => {
                self.on_standby_beat(from, term, beat, fresh.is_some())
            }
        }
        // An older term is answered with ours, like any other ping.
        if let HeartbeatKind::Ping { sent } = beat.kind {
            self.beat(from, HeartbeatKind::Pong { echo: sent });
        }
    }

    /// Takes in a heartbeat from a master. `fresh` is the time of this site's ping, if it answers a recent one.
    fn on_claim(&mut self, claim: MasterClaim, its_session: u64, fresh: Option<Time>) {
        let (now, from) = (self.now.time, claim.term.master);
        let rtt = self.peers.rtt(from);
        let proven = match &mut self.role {
            ElectionRole::Master(master) => {
                master.lose(now, from);
                if !claim.outranks(&master.claim(from)) {
                    return;
                }
                fresh.is_some()
            }
            ElectionRole::Standby { standby, session, .. }
                if (claim.term, its_session) == (standby.term(), *session) =>
            {
                let backup = standby.backup();
                standby.heard(now, claim, rtt);
                let new_backup = standby.backup().filter(|&new| Some(new) != backup);
                for (site, round) in fresh.map(|echo| standby.refuted(echo)).unwrap_or_default() {
                    self.out.emit(
                        Effect::Send(site, Message::Election(ElectionMessage::Veto { round, claim })),
                        When::Now,
                    );
                }
                self.greet_backup(new_backup);
                return;
            }
            // A site leaves a live master only when that master does.
            ElectionRole::Standby { standby, rival, .. }
                if standby.has_master() && standby.term().master != from =>
            {
                if claim.term > standby.term() {
                    *rival = Some(from);
                }
                return;
            }
            ElectionRole::Standby { standby, .. } => fresh.is_some() || claim.term > standby.term(),
        };
        if proven { self.follow(claim, its_session) } else { self.ping_if_due(from) }
    }

    /// Takes in a heartbeat from a site that is not a master, and last followed `term`.
    fn on_standby_beat(&mut self, from: SiteId, term: Term, beat: Heartbeat, fresh: bool) {
        let now = self.now.time;
        let follows = matches!(beat.claimed_role, ClaimedRole::Follows(_));
        let can_serve = !beat.leaving && self.reachability(from).can_hold_role();
        match &mut self.role {
            ElectionRole::Master(master) if term == master.term() => {
                let heartbeat = FollowerStatus { rtt: self.peers.rtt(from), can_serve, table: beat.table };
                if let Some(delta) = master.heard(now, from, heartbeat) {
                    self.out.emit(
                        Effect::Send(from, Message::Balance(BalanceMessage::Table { term, delta })),
                        When::Now,
                    );
                }
                return;
            }
            ElectionRole::Master(master) => master.lose(now, from),
            ElectionRole::Standby { standby, .. } if from == standby.term().master => {
                if term == standby.term() {
                    standby.resigned(now);
                } else if standby.has_master() && (fresh || term > standby.term()) {
                    standby.master_gone(now);
                }
            }
            ElectionRole::Standby { .. } => {}
        }
        if follows && self.role.leader().is_none_or(|leader| leader == self.me) {
            self.ping_if_due(term.master);
        }
    }
}
