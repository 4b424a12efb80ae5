//! Budgets: jobs bid for the cores of sites at which their users have credits.
//!
//! A job's origin splits its budget between sites, and records each part before that site hears of it. A site records a
//! charge and the balance in one write, and never charges past the part that it was given or the balance. Both figures are
//! running totals, so nothing that is lost or repeated can overspend or count twice. Bids themselves are only advice.

mod bidder;
mod teller;

pub(crate) use bidder::Bidder;
pub use bidder::BudgetShare;
use common::message::{BidMessage, Message};
use common::{JobNo, SiteId};
pub(crate) use teller::Teller;
pub use teller::{CreditAccount, CreditEntry, CreditEntryId, LedgerFull};

use crate::{Effect, Site};

impl Site {
    pub(crate) fn on_market(&mut self, from: SiteId, job: JobNo, message: BidMessage) {
        match message {
            BidMessage::Bid(bid) => self.on_bid(from, job, bid),
            BidMessage::Quote(quote) => self.on_quote(from, job, quote),
            BidMessage::Won { tasks, generation } => self.on_win(from, job, tasks, generation),
        }
    }

    fn trade(&mut self, to: SiteId, job: JobNo, message: BidMessage) {
        if to == self.me {
            self.on_market(to, job, message);
        } else {
            self.out.once_durable(Effect::Send(to, Message::Market(job, message)));
        }
    }
}
