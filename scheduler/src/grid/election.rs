//! The only place where a site changes role: it takes over, steps down or follows.

use std::time::Duration;

use backup::{Standby, TakeoverContext};
use common::message::{BalanceMessage, ClaimedRole, ElectionMessage, Heartbeat, HeartbeatKind, Message};
use common::{LoadTable, MasterClaim, SiteId, Term, Time};
use master::{FollowerStatus, Master};

use crate::Site;

/// An answer to a ping older than this no longer counts as direct contact.
const FRESH: Duration = Duration::from_secs(3);

const CROWD: usize = 16;

pub(crate) enum Role {
    Master(Master),
    Standby {
        standby: Standby,
        /// The master's session. One that has restarted counts its appointments afresh.
        session: u64,
        /// The last other site to claim a later term: the first to try if the master fails.
        rival: Option<SiteId>,
    },
}

impl Role {
    pub fn adrift(now: Time, me: SiteId, term: Term) -> Self {
        Self::Standby {
            standby: Standby::adrift(now, me, term, LoadTable::default()),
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

    pub fn excuse(&mut self, stall: Duration) {
        match self {
            Self::Master(master) => master.excuse(stall),
            Self::Standby { standby, .. } => standby.excuse(stall),
        }
    }

    /// `site` has been removed from the grid.
    pub fn exclude(&mut self, now: Time, site: SiteId) {
        match self {
            Self::Master(master) => master.lose(now, site),
            Self::Standby { standby, .. } if standby.term().master == site => standby.resigned(now),
            Self::Standby { .. } => {}
        }
    }

    fn stance(&self, to: SiteId) -> ClaimedRole {
        match self {
            Self::Master(master) => ClaimedRole::Leads(master.claim(to)),
            Self::Standby { standby, .. } if standby.has_master() => ClaimedRole::Follows(standby.term()),
            Self::Standby { standby, .. } => ClaimedRole::Leaderless(standby.term()),
        }
    }
}

impl Site {
    pub(crate) fn beat(&mut self, to: SiteId, kind: HeartbeatKind) {
        let beat = Heartbeat {
            kind,
            stance: self.role.stance(to),
            leaving: self.leaving,
            position: self.mark_for_peers(),
            roster: self.roster.digest(),
            table: self.role.table().version(),
        };
        self.out.send(to, Message::Beat(beat));
    }

    pub(crate) fn on_beat(&mut self, from: SiteId, beat: Heartbeat) {
        self.note_beat(from, beat);
        let fresh = match beat.kind {
            HeartbeatKind::Pong { echo } if self.now.time - echo < FRESH => Some(echo),
            _ => None,
        };
        match beat.stance {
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

    /// A heartbeat from a master. `fresh` is the time of our ping, if it answers a recent one.
    fn on_claim(&mut self, claim: MasterClaim, its_session: u64, fresh: Option<Time>) {
        let (now, from) = (self.now.time, claim.term.master);
        let rtt = self.peers.rtt(from);
        let proven = match &mut self.role {
            Role::Master(master) => {
                master.lose(now, from);
                if !claim.outranks(&master.claim(from)) {
                    return;
                }
                fresh.is_some()
            }
            Role::Standby { standby, session, .. }
                if (claim.term, its_session) == (standby.term(), *session) =>
            {
                let backup = standby.backup();
                standby.heard(now, claim, rtt);
                let new_backup = standby.backup().filter(|&new| Some(new) != backup);
                for (site, round) in fresh.map(|echo| standby.refuted(echo)).unwrap_or_default() {
                    self.out.send(site, Message::Election(ElectionMessage::Veto { round, claim }));
                }
                self.greet_backup(new_backup);
                return;
            }
            // A site leaves a live master only when that master does.
            Role::Standby { standby, rival, .. } if standby.has_master() && standby.term().master != from => {
                if claim.term > standby.term() {
                    *rival = Some(from);
                }
                return;
            }
            Role::Standby { standby, .. } => fresh.is_some() || claim.term > standby.term(),
        };
        if proven { self.follow(claim, its_session) } else { self.nudge(from) }
    }

    /// A heartbeat from a site that is not a master, and last followed `term`.
    fn on_standby_beat(&mut self, from: SiteId, term: Term, beat: Heartbeat, fresh: bool) {
        let now = self.now.time;
        let follows = matches!(beat.stance, ClaimedRole::Follows(_));
        let can_serve = !beat.leaving && self.reachability(from).can_hold_role();
        match &mut self.role {
            Role::Master(master) if term == master.term() => {
                let heartbeat = FollowerStatus { rtt: self.peers.rtt(from), can_serve, table: beat.table };
                if let Some(delta) = master.heard(now, from, heartbeat) {
                    self.out.send(from, Message::Balance(BalanceMessage::Table { term, delta }));
                }
                return;
            }
            Role::Master(master) => master.lose(now, from),
            Role::Standby { standby, .. } if from == standby.term().master => {
                if term == standby.term() {
                    standby.resigned(now);
                } else if standby.has_master() && (fresh || term > standby.term()) {
                    standby.deserted(now);
                }
            }
            Role::Standby { .. } => {}
        }
        if follows && self.role.leader().is_none_or(|leader| leader == self.me) {
            self.nudge(term.master);
        }
    }

    pub(crate) fn on_election(&mut self, from: SiteId, election: ElectionMessage) {
        let now = self.now.time;
        let rtt = self.peers.rtt(self.role.term().master);
        match (election, &mut self.role) {
            (ElectionMessage::Doubt { round }, Role::Master(master)) => {
                self.out.send(
                    from,
                    Message::Election(ElectionMessage::Veto { round, claim: master.claim(from) }),
                );
            }
            (ElectionMessage::Doubt { round }, Role::Standby { standby, .. }) => {
                standby.doubted(now, from, round, rtt)
            }
            (ElectionMessage::Veto { round, claim }, Role::Standby { standby, .. }) => {
                standby.vetoed(now, round, claim, rtt);
                self.nudge(claim.term.master);
            }
            (ElectionMessage::Veto { .. }, Role::Master(_)) => {}
        }
    }

    /// Gives up any role, so that the grid need not wait for this site's silence.
    pub(crate) fn leave(&mut self) {
        self.leaving = true;
        self.resign();
    }

    /// Fires a standby's timers.
    pub(crate) fn drive_standby(&mut self) {
        if self.dozing.is_some() {
            return;
        }
        let now = self.now.time;
        let alone = self.roster.len() <= 1 || self.roster.get(self.me).is_none();
        match self.role {
            Role::Standby { .. } if alone && !self.leaving => self.take_over(),
            Role::Master(_) if !alone && !self.reachability(self.me).can_hold_role() => self.resign(),
            _ => {}
        }
        while let Role::Standby { standby, .. } = &mut self.role {
            let (roster, peers, me, leaving) = (&self.roster, &self.peers, self.me, self.leaving);
            let old = [Some(standby.term().master), standby.backup()];
            let standing = || {
                let able = roster.iter().filter(|(site, member)| {
                    member.profile.reachability.can_hold_role() && !old.contains(&Some(*site))
                });
                let rank = able.take_while(|&(site, _)| site < me).count();
                let may = !leaving
                    && roster.get(me).is_some_and(|member| member.profile.reachability.can_hold_role());
                TakeoverContext { rank: may.then_some(rank), farthest: peers.farthest() }
            };
            let master = standby.term().master;
            match standby.poll(now, peers.rtt(master), standing) {
                None => return,
                Some(backup::StandbyAction::Ping) => self.ping(master),
                Some(backup::StandbyAction::Search { is_wide }) => self.search(is_wide),
                Some(backup::StandbyAction::PreVote { round }) => self.canvass(round),
                Some(backup::StandbyAction::TakeOver) => self.take_over(),
            }
        }
    }

    /// Fires the master's timers, and sends what it has for its backup and its followers.
    pub(crate) fn drive_master(&mut self) {
        while let Role::Master(master) = &mut self.role {
            let followers = match master.poll(self.dozing.unwrap_or(self.now.time)) {
                None => return,
                Some(master::MasterAction::Copy(site, delta)) => {
                    self.out
                        .send(site, Message::Balance(BalanceMessage::Table { term: master.term(), delta }));
                    continue;
                }
                Some(master::MasterAction::Announce) => false,
                Some(master::MasterAction::Appointed) => true,
            };
            let Role::Master(master) = &self.role else { return };
            let chosen: Vec<_> =
                self.peer_ids().filter(|&site| master.is_followed_by(site) == followers).collect();
            chosen.into_iter().for_each(|site| self.ping(site));
        }
    }

    fn search(&mut self, is_wide: bool) {
        let Role::Standby { standby, rival, .. } = &mut self.role else { return };
        let inviter = self.roster.get(self.me).map(|member| member.invited_by);
        let mut sites = vec![Some(standby.term().master), standby.backup(), rival.take()];
        if is_wide {
            sites.extend(self.next_in_turn(2).into_iter().map(Some).chain([inviter]));
        }
        sites.sort();
        sites.dedup();
        sites.into_iter().flatten().for_each(|site| self.ping(site));
    }

    fn canvass(&mut self, round: Time) {
        for site in self.peer_ids().collect::<Vec<_>>() {
            self.out.send(site, Message::Election(ElectionMessage::Doubt { round }));
        }
    }

    fn take_over(&mut self) {
        let last = self.role.term();
        let term = Term { epoch: last.epoch.max(self.own.led).saturating_add(1), master: self.me };
        self.own.led = term.epoch;
        self.switch(Role::Master(Master::new(self.now.time, term, self.role.table().clone(), last.master)));
    }

    fn follow(&mut self, claim: MasterClaim, session: u64) {
        let was_master = matches!(self.role, Role::Master(_));
        let (rtt, table) = (self.peers.rtt(claim.term.master), self.role.table().clone());
        let standby = Standby::following(self.now.time, self.me, claim, rtt, table);
        self.switch(Role::Standby { standby, session, rival: None });
        if was_master {
            self.tell_everyone();
        }
        self.greet_backup(claim.backup);
    }

    /// In a large grid that is left to each site's next round, so that the handshakes do not all come at once.
    fn greet_backup(&mut self, backup: Option<SiteId>) {
        if let Some(backup) = backup.filter(|_| self.roster.len() <= CROWD) {
            self.nudge(backup);
        }
    }

    fn resign(&mut self) {
        if let Role::Master(master) = &self.role {
            let standby = Standby::adrift(self.now.time, self.me, master.term(), master.table().clone());
            self.role = Role::Standby { standby, session: 0, rival: None };
        }
        self.tell_everyone();
    }

    fn tell_everyone(&mut self) {
        for site in self.peers.connected().collect::<Vec<_>>() {
            self.ping(site);
        }
    }

    /// No job's safety rests on a term, so nothing waits for it to be written: a full disk cannot stop a failover.
    fn switch(&mut self, role: Role) {
        self.own.term = role.term();
        self.out.touch();
        self.role = role;
        self.address_new_master();
    }
}
