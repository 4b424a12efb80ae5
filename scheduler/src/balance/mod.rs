//! Finding room: load reports, a busy site's requests, and a light site's answers.
//!
//! All of this is advice, and none of it is stored. Only the handoff commits anyone.

mod asking;
mod lending;
mod placing;
mod report;
mod rule;
mod shortages;
mod weighing;

use common::message::{Balance, Message};
use common::{Kit, SiteId, Stamp};

pub(crate) use asking::Asking;
pub(crate) use lending::Lending;
pub(crate) use report::Reporter;
pub use rule::Rule;
pub(crate) use weighing::{Route, Scales, Verdict};

use crate::Site;
use crate::grid::Role;

impl Site {
    pub(crate) fn on_balance(&mut self, from: SiteId, message: Balance) {
        let current = self.role.term();
        match (message, &mut self.role) {
            (Balance::Report { term, stamp, load }, Role::Master(master)) if term == current => {
                master.report(from, stamp, load);
            }
            (Balance::Ask { term, stamp, need }, Role::Master(master)) if term == current => {
                master.ask(from, stamp, need);
            }
            (Balance::Table { term, delta }, Role::Standby { standby, .. })
                if term == current && from == term.master =>
            {
                standby.table_mut().apply(delta);
            }
            // The sender's term is over. Our heartbeat tells it so.
            (Balance::Report { .. } | Balance::Ask { .. } | Balance::Table { .. }, _) => self.nudge(from),
            (Balance::Summon { site }, Role::Master(master)) if master.is_followed_by(site) => {
                self.advise(site, Balance::Introduce { asker: from });
            }
            (Balance::Summon { .. }, _) => {}
            (Balance::Introduce { asker }, _) => self.on_introduction(asker),
            (Balance::Want { stamp, shapes }, _) => self.lending.on_want(from, stamp, shapes),
            (Balance::Room(room), _) => self.on_room(from, room),
            (Balance::Check(spec), _) => self.on_check(from, spec),
            (Balance::Checked { job, verdict }, _) => self.on_checked(from, job, verdict),
        }
    }

    /// A new master, or one on a new connection, has heard none of what is open.
    pub(crate) fn address_new_master(&mut self) {
        self.reporter.repeat();
        self.asking.repeat_to_master();
    }

    /// As master, tells light sites of the busy ones that they could help.
    pub(crate) fn introduce(&mut self) {
        let (roster, Role::Master(master)) = (&self.roster, &mut self.role) else { return };
        let suits = |asker, site, kit: &Kit| {
            let both = roster.get(asker).zip(roster.get(site));
            both.is_some_and(|(asker, site)| {
                (asker.profile.dialable || site.profile.dialable) && site.open_kit().covers(kit)
            })
        };
        let mut introductions = master.introductions(self.now.time, suits);
        introductions.truncate(self.config.rule.most_answers());
        if !self.config.rule.remembers_requests() {
            master.forget_requests();
        }
        for master::Introduction { site, asker } in introductions {
            self.advise(site, Balance::Introduce { asker });
        }
    }

    /// A site that can only dial out has to be told that this one wants it, and the master can tell it.
    pub(crate) fn summon(&mut self, site: SiteId) {
        let stuck = !self.is_dialable(site) && self.can_connect(site) && self.is_up(site);
        if let Some(master) = self.role.leader().filter(|&master| stuck && master != self.me) {
            self.out.send(master, Message::Balance(Balance::Summon { site }));
        }
    }

    /// Sends advice, perhaps to this site itself. Without a connection it opens one, and is repeated then.
    fn advise(&mut self, to: SiteId, message: Balance) {
        if to == self.me {
            self.on_balance(to, message);
        } else if self.out.is_greeted(to) {
            self.out.send(to, Message::Balance(message));
        } else {
            self.nudge(to);
        }
    }

    fn stamp(&mut self) -> Stamp {
        self.stamps += 1;
        Stamp { session: self.own.mark.session, count: self.stamps }
    }
}
