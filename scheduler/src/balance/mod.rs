//! Finding room: load reports, a busy site's requests, and a light site's answers.
//!
//! All of this is advice, and none of it is stored. Only the handoff commits anyone.

mod asking;
mod lending;
mod load;
mod placing;
mod report;
mod rule;

use common::message::{BalanceMessage, Message};
use common::{Requirements, SequenceNumber, SiteId};
use master::Introduction;

use crate::election::Role;
use crate::outbox::When;
use crate::{Effect, Site};

pub(crate) use self::asking::Asking;
pub(crate) use self::lending::Lending;
pub(crate) use self::report::Reporter;
pub use self::rule::BalanceRule;

impl Site {
    pub(crate) fn on_balance(&mut self, from: SiteId, message: BalanceMessage) {
        let current = self.role.term();
        match (message, &mut self.role) {
            (BalanceMessage::Report { term, stamp, load }, Role::Master(master)) if term == current => {
                master.report(from, stamp, load);
            }
            (BalanceMessage::Ask { term, stamp, need }, Role::Master(master)) if term == current => {
                master.ask(from, stamp, need);
            }
            (BalanceMessage::Table { term, delta }, Role::Standby { standby, .. })
                if term == current && from == term.master =>
            {
                standby.table_mut().apply(delta);
            }
            // The sender's term is over. Our heartbeat tells it so.
            (
                BalanceMessage::Report { .. } | BalanceMessage::Ask { .. } | BalanceMessage::Table { .. },
                _,
            ) => self.nudge(from),
            (BalanceMessage::DialBack { site }, Role::Master(master)) if master.is_followed_by(site) => {
                self.advise(site, BalanceMessage::Introduce { asker: from });
            }
            (BalanceMessage::DialBack { .. }, _) => {}
            (BalanceMessage::Introduce { asker }, _) => self.on_introduction(asker),
            (BalanceMessage::Want { stamp, task_sizes }, _) => self.lending.on_want(from, stamp, task_sizes),
            (BalanceMessage::Room(room), _) => self.on_room(from, room),
            (BalanceMessage::Check(spec), _) => self.on_check(from, spec),
            (BalanceMessage::Checked { job, verdict }, _) => self.on_checked(from, job, verdict),
        }
    }

    /// Has the load and the open request sent again, as a new master, or one on a new connection, has heard
    /// neither.
    pub(crate) fn address_new_master(&mut self) {
        self.reporter.repeat();
        self.asking.repeat_to_master();
    }

    /// As master, tells light sites of the busy ones that they could help.
    pub(crate) fn introduce(&mut self) {
        let (roster, Role::Master(master)) = (&self.roster, &mut self.role) else { return };
        let suits = |asker, site, requirements: &Requirements| {
            let both = roster.get(asker).zip(roster.get(site));
            both.is_some_and(|(asker, site)| {
                asker.profile.reachability.can_connect_with(site.profile.reachability)
                    && site.open_capacity().covers(requirements)
            })
        };
        let mut introductions = master.introductions(self.now.time, suits);
        self.config.rule.strategy().before_introducing(master, &mut introductions);
        for Introduction { site, asker } in introductions {
            self.advise(site, BalanceMessage::Introduce { asker });
        }
    }

    /// Sends advice, perhaps to this site itself. Without a connection it opens one, and is repeated then.
    fn advise(&mut self, to: SiteId, message: BalanceMessage) {
        if to == self.me {
            self.on_balance(to, message);
        } else if self.out.is_greeted(to) {
            self.out.emit(Effect::Send(to, Message::Balance(message)), When::Now);
        } else {
            self.nudge(to);
        }
    }

    fn stamp(&mut self) -> SequenceNumber {
        self.stamps += 1;
        SequenceNumber { session: self.own.position.session, count: self.stamps }
    }
}
