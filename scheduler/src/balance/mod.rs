//! Finding room: load reports, a busy site's requests, and a light site's answers.
//!
//! All of this is advice, and none of it is stored. Only the handoff commits anyone.

mod choose_offers;
mod five_percent_rule;
mod load;
mod room_lender;
mod room_requests;
mod strategy;

use common::message::{BalanceMessage, Message};
use common::{Requirements, SequenceNumber, SiteId};
use master::Introduction;

use crate::election::ElectionRole;
use crate::outbox::When;
use crate::{Effect, Site};

pub(crate) use self::five_percent_rule::LoadReporter;
pub(crate) use self::room_lender::RoomLender;
pub(crate) use self::room_requests::RoomRequests;
pub use self::strategy::BalanceRule;

impl Site {
    pub(crate) fn on_balance(&mut self, from: SiteId, message: BalanceMessage) {
        let current = self.role.term();
        match (message, &mut self.role) {
            (BalanceMessage::Report { term, stamp, load }, ElectionRole::Master(master))
                if term == current =>
            {
                master.report(from, stamp, load);
            }
            (BalanceMessage::Ask { term, stamp, need }, ElectionRole::Master(master)) if term == current => {
                master.ask(from, stamp, need);
            }
            (BalanceMessage::Table { term, delta }, ElectionRole::Standby { standby, .. })
                if term == current && from == term.master =>
            {
                standby.table_mut().apply(delta);
            }
            // The sender's term is over. Our heartbeat tells it so.
            (
                BalanceMessage::Report { .. } | BalanceMessage::Ask { .. } | BalanceMessage::Table { .. },
                _,
            ) => self.ping_if_due(from),
            (BalanceMessage::DialBack { site }, ElectionRole::Master(master))
                if master.is_followed_by(site) =>
            {
                self.send_advice(site, BalanceMessage::Introduce { asker: from });
            }
            (BalanceMessage::DialBack { .. }, _) => {}
            (BalanceMessage::Introduce { asker }, _) => self.on_introduction(asker),
            (BalanceMessage::Want { stamp, task_sizes }, _) => {
                self.room_lender.on_want(from, stamp, task_sizes)
            }
            (BalanceMessage::Room(room), _) => self.on_room(from, room),
            (BalanceMessage::Check(spec), _) => self.on_check(from, spec),
            (BalanceMessage::Checked { job, verdict }, _) => self.on_checked(from, job, verdict),
        }
    }

    /// Has the load and the open request sent again, as a new master, or one on a new connection, has heard
    /// neither.
    pub(crate) fn address_new_master(&mut self) {
        self.reporter.repeat();
        self.room_requests.repeat_to_master();
    }

    /// As master, tells light sites of the busy ones that they could help.
    pub(crate) fn introduce(&mut self) {
        let (roster, ElectionRole::Master(master)) = (&self.roster, &mut self.role) else { return };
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
            self.send_advice(site, BalanceMessage::Introduce { asker });
        }
    }

    /// Sends advice, perhaps to this site itself. Without a connection it opens one, and is repeated then.
    fn send_advice(&mut self, to: SiteId, message: BalanceMessage) {
        if to == self.me {
            self.on_balance(to, message);
        } else if self.out.is_greeted(to) {
            self.out.emit(Effect::Send(to, Message::Balance(message)), When::Now);
        } else {
            self.ping_if_due(to);
        }
    }

    fn stamp(&mut self) -> SequenceNumber {
        self.stamps += 1;
        SequenceNumber { session: self.own.position.session, count: self.stamps }
    }
}
