//! The takeover: how another site becomes master when the master fails. Every change of role is in this file.
//!
//! A site is in one of five states:
//!
//! | State | What the site does | What ends it |
//! | --- | --- | --- |
//! | `Following` | It pings the master. | Missed answers make it `Leaderless`. |
//! | `Leaderless` | It looks for a master, and waits for its turn. | Its turn begins a `PreVote`. |
//! | `PreVote` | It sends every site a `Doubt`. | A `Veto` makes it `Leaderless`, and silence makes it `Master`. |
//! | `MasterResigned` | It is the backup, and the master has said that it stops. | It becomes `Master` at once. |
//! | `Master` | It leads the next epoch, and names a backup. | It resigns, or a master that outranks it answers its ping. |
//!
//! In any state, a heartbeat from a master that it accepts makes a site `Following`; `heartbeats.rs` has those rules.
//!
//! Of two masters, one with followers outranks one without, and then the higher term does.
//!
//! The backup pings fast, and its turn comes at once. The other sites ping slowly and take turns in order of rank,
//! so an election is a takeover that starts later. A site that hears a doubt pings the master, and vetoes only if that
//! answers. No majority is needed: no job's safety depends on the master, so two masters in a partition do no harm.
//!
//! The `backup` crate holds the first four states and their timers, as [`Standby`]. The `master` crate holds the last,
//! as [`Master`]: it watches the followers, names the backup, and says when to copy the load table to it. Neither sends
//! anything. This folder gives them the messages that arrive, and carries out the actions that they return.

use backup::{Standby, StandbyAction, TakeoverContext};
use common::message::{ElectionMessage, Message};
use common::{MasterClaim, SiteId, Term, Time};
use master::Master;

use super::role::ElectionRole;
use crate::outbox::When;
use crate::{Effect, Site};

/// In a grid of up to this many sites, each connects to a new backup at once.
const SMALL_GRID_SITES: usize = 16;

impl Site {
    pub(crate) fn on_election(&mut self, from: SiteId, election: ElectionMessage) {
        let now = self.now.time;
        let rtt = self.peers.rtt(self.role.term().master);
        match (election, &mut self.role) {
            (ElectionMessage::Doubt { round }, ElectionRole::Master(master)) => {
                self.out.emit(
                    Effect::Send(
                        from,
                        Message::Election(ElectionMessage::Veto { round, claim: master.claim(from) }),
                    ),
                    When::Now,
                );
            }
            (ElectionMessage::Doubt { round }, ElectionRole::Standby { standby, .. }) => {
                standby.doubted(now, from, round, rtt)
            }
            (ElectionMessage::Veto { round, claim }, ElectionRole::Standby { standby, .. }) => {
                standby.vetoed(now, round, claim, rtt);
                self.ping_if_due(claim.term.master);
            }
            (ElectionMessage::Veto { .. }, ElectionRole::Master(_)) => {}
        }
    }

    /// Gives up any role, so that the grid need not wait for this site's silence.
    pub(crate) fn leave(&mut self) {
        self.leaving = true;
        self.resign();
    }

    /// Fires a standby's timers.
    pub(crate) fn drive_standby(&mut self) {
        if self.heartbeats_paused.is_some() {
            return;
        }
        let now = self.now.time;
        let alone = self.roster.len() <= 1 || self.roster.get(self.me).is_none();
        match self.role {
            ElectionRole::Standby { .. } if alone && !self.leaving => self.take_over(),
            ElectionRole::Master(_) if !alone && !self.reachability(self.me).can_hold_role() => self.resign(),
            _ => {}
        }
        while let ElectionRole::Standby { standby, .. } = &mut self.role {
            let (roster, peers, me, leaving) = (&self.roster, &self.peers, self.me, self.leaving);
            let old = [Some(standby.term().master), standby.backup()];
            let context = || {
                let able = roster.iter().filter(|(site, member)| {
                    member.profile.reachability.can_hold_role() && !old.contains(&Some(*site))
                });
                let rank = able.take_while(|&(site, _)| site < me).count();
                let may = !leaving
                    && roster.get(me).is_some_and(|member| member.profile.reachability.can_hold_role());
                TakeoverContext { rank: may.then_some(rank), farthest: peers.farthest() }
            };
            let master = standby.term().master;
            match standby.poll(now, peers.rtt(master), context) {
                None => return,
                Some(StandbyAction::Ping) => self.ping(master),
                Some(StandbyAction::Search { is_wide }) => self.search(is_wide),
                Some(StandbyAction::PreVote { round }) => self.send_pre_vote(round),
                Some(StandbyAction::TakeOver) => self.take_over(),
            }
        }
    }

    /// Pings the sites that are most likely to be master, or to know of one.
    fn search(&mut self, is_wide: bool) {
        let ElectionRole::Standby { standby, rival, .. } = &mut self.role else { return };
        let inviter = self.roster.get(self.me).map(|member| member.invited_by);
        let mut sites = vec![Some(standby.term().master), standby.backup(), rival.take()];
        if is_wide {
            sites.extend(self.next_in_turn(2).into_iter().map(Some).chain([inviter]));
        }
        sites.sort();
        sites.dedup();
        for site in sites.into_iter().flatten() {
            self.ping(site);
        }
    }

    /// Tells every site that this one will take over unless it is vetoed.
    fn send_pre_vote(&mut self, round: Time) {
        for site in self.peer_ids().collect::<Vec<_>>() {
            self.out.emit(Effect::Send(site, Message::Election(ElectionMessage::Doubt { round })), When::Now);
        }
    }

    /// Makes this site the master of an epoch that it has never led or followed.
    fn take_over(&mut self) {
        let last = self.role.term();
        let term = Term { epoch: last.epoch.max(self.own.led).saturating_add(1), master: self.me };
        self.own.led = term.epoch;
        self.switch(ElectionRole::Master(Master::new(
            self.now.time,
            term,
            self.role.table().clone(),
            last.master,
        )));
    }

    pub(super) fn follow(&mut self, claim: MasterClaim, session: u64) {
        let was_master = matches!(self.role, ElectionRole::Master(_));
        let (rtt, table) = (self.peers.rtt(claim.term.master), self.role.table().clone());
        let standby = Standby::following(self.now.time, self.me, claim, rtt, table);
        self.switch(ElectionRole::Standby { standby, session, rival: None });
        if was_master {
            self.tell_everyone();
        }
        self.greet_backup(claim.backup);
    }

    /// Connects to a new backup. In a large grid that is left to the periodic checks, so that the handshakes do not
    /// all come at once.
    pub(super) fn greet_backup(&mut self, backup: Option<SiteId>) {
        if let Some(backup) = backup
            && self.roster.len() <= SMALL_GRID_SITES
        {
            self.ping_if_due(backup);
        }
    }

    fn resign(&mut self) {
        if let ElectionRole::Master(master) = &self.role {
            let standby = Standby::leaderless(self.now.time, self.me, master.term(), master.table().clone());
            self.role = ElectionRole::Standby { standby, session: 0, rival: None };
        }
        self.tell_everyone();
    }

    fn tell_everyone(&mut self) {
        for site in self.peers.connected().collect::<Vec<_>>() {
            self.ping(site);
        }
    }

    /// Changes role. No job's safety rests on a term, so nothing waits for it to be written: a full disk cannot
    /// stop a failover.
    fn switch(&mut self, role: ElectionRole) {
        self.own.term = role.term();
        self.out.touch();
        self.role = role;
        self.address_new_master();
    }
}
