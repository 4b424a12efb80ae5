//! Budgets: jobs bid for the cores of sites at which their users have credits.
//!
//! A job's origin splits its budget between sites, and records each part before that site hears of it. A site records a
//! charge and the balance in one write, and never charges past the part that it was given or the balance. Both figures are
//! running totals, so nothing that is lost or repeated can overspend or count twice. Bids themselves are only advice.

mod accounts;
mod bidder;

use common::message::{BidMessage, Message};
use common::{JobNo, SiteId};

use crate::outbox::When;
use crate::{Effect, Site};

pub(crate) use self::accounts::Accounts;
pub use self::accounts::{CreditAccount, CreditEntry, CreditEntryId, TooManyAccounts};
pub(crate) use self::bidder::Bidder;
pub use self::bidder::BudgetShare;

impl Site {
    pub(crate) fn on_bid_message(&mut self, from: SiteId, job: JobNo, message: BidMessage) {
        match message {
            BidMessage::Bid(bid) => self.on_bid(from, job, bid),
            BidMessage::Quote(quote) => self.on_quote(from, job, quote),
            BidMessage::Won { tasks, generation } => self.on_win(from, job, tasks, generation),
        }
    }

    fn send_bid_message(&mut self, to: SiteId, job: JobNo, message: BidMessage) {
        if to == self.me {
            self.on_bid_message(to, job, message);
        } else {
            self.out.emit(Effect::Send(to, Message::Market(job, message)), When::Durable);
        }
    }
}
