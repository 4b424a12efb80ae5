//! The handoff: how a task moves between two sites, once, without the master.
//!
//! 1. The origin records the offer, and from then on will not start the attempt.
//! 2. The receiver records its answer, and only then sends it. A repeated offer gets the same one.
//! 3. The origin records the answer. Until it has one it asks again, and never guesses.
//! 4. The receiver reports the start and the result, and keeps them until the origin confirms.
//!
//! A task that runs at home skips the offer and takes the rest of the same path.

mod origin;
mod recall;
mod receiver;

use common::message::HandoffMessage;
use common::{RunId, SiteId};

pub(crate) use recall::PROMPT;
pub(crate) use receiver::{Inbox, shorten};

use crate::Site;

impl Site {
    /// Each message is about the sender's own tickets, or those that it was given, and can touch no others.
    pub(crate) fn on_handoff(&mut self, from: SiteId, message: HandoffMessage) {
        let run = |ticket| RunId { origin: from, ticket };
        match message {
            HandoffMessage::Offer(offer) => {
                self.note_mark(from, offer.position);
                self.on_offer(from, offer);
            }
            HandoffMessage::Withdraw(offer) => self.on_withdrawal(from, offer),
            HandoffMessage::Answer { offer, answer } => self.on_answer(from, offer, answer),
            HandoffMessage::Cancel(ticket) => self.cancel_run(run(ticket)),
            HandoffMessage::Recall(ticket) => self.withdraw_run(run(ticket)),
            HandoffMessage::Inquire(ticket) => self.account_for(run(ticket)),
            HandoffMessage::News(ticket, news) => self.on_news(from, ticket, news),
            HandoffMessage::Short(ticket, cause) => {
                if let Some((job, ..)) = self.ledger.holder(from, ticket) {
                    self.asking.shortages.record(self.now.time, from, job, shorten(cause));
                }
            }
            HandoffMessage::Confirm(ticket) => self.forget_run(run(ticket)),
        }
    }
}
