//! The handoff: how a task moves from its origin to a receiver, once, without the master.
//!
//! ```text
//! origin                              receiver
//!   | -- Offer ------------------------> |  1. The origin has recorded it, and will not start the attempt.
//!   | <------------------------ Answer - |  2. The receiver has checked the job, and recorded its answer.
//!   | <------------ Update (Started) --- |  3. A refusal has put the task back in the origin's queue instead.
//!   | <-------------- Update (Ended) --- |  4. The origin fetches the output and files, and records the outcome.
//!   | -- Confirm ----------------------> |  5. Only now does the receiver forget the run.
//! ```
//!
//! A message that promises something leaves only when the state behind it is on disk. Any message may be lost with
//! its connection, so on each new one both ends repeat all that is open. A repeated offer gets the same answer,
//! and the origin never guesses an answer that it has not had.
//!
//! A ticket is the origin's number for one attempt at one site. It is never issued twice, so a late message cannot be
//! taken for a later attempt's. An offer's tickets are in order, and its answer says below which ticket the receiver
//! took them. A refusal is therefore an answer that takes none.
//!
//! | Message | Meaning | Sent in | Handled in |
//! | --- | --- | --- | --- |
//! | `Offer` | Take these tasks. | `origin_offers` | `receiver_answers`, `receiver_preflight` |
//! | `Withdraw` | Refuse this offer, unless you have answered it. | `origin_offers` | `receiver_answers` |
//! | `Answer` | I took these, or none. | `receiver_answers` | `origin_offers` |
//! | `Update` | The run is parked, started, suspended or over. | `receiver_reports` | `origin_updates` |
//! | `Short` | I lack something for now, so pause your offers. | `receiver_reports`, `receiver_preflight`, `eviction` | `origin_updates` |
//! | `Inquire` | Report this run as lost if you do not know it. | the `origin_` files | `receiver_reports` |
//! | `Confirm` | The result is safe at home. | `origin_outcomes`, `origin_updates` | `receiver_reports` |
//! | `Cancel` | Stop this run. | `cancel`, and the `origin_` files | `cancel` |
//! | `Recall` | Give this back, unless it has started. | `recall` | `recall` |
//!
//! A task that runs at home skips the offer, and takes the rest of the same path. Every move begins with
//! [`Site::offer`], and [`SettledOffer`] tells the rest of the site how that went.

mod cancel;
mod eviction;
mod origin_lost_sites;
mod origin_offers;
mod origin_outcomes;
mod origin_results;
mod origin_updates;
mod recall;
mod receiver_answers;
mod receiver_preflight;
mod receiver_reports;

use common::message::{HandoffMessage, Message};
use common::{RunId, SiteId};

use crate::outbox::{Outbox, When};
use crate::{Effect, Site};

pub use self::eviction::GuestSelection;
pub(crate) use self::origin_offers::{OfferGrounds, SettledOffer};
pub(crate) use self::origin_results::EndedAttempt;
pub use self::origin_results::{AttemptFiles, FetchedResults, LandedResults};
pub(crate) use self::receiver_answers::OfferAnswers;
pub(crate) use self::receiver_preflight::Preflights;

/// Sends a message once everything that has been decided so far is durable.
fn send_handoff(out: &mut Outbox, to: SiteId, message: HandoffMessage) {
    send_handoff_when(out, to, message, When::Durable);
}

fn send_handoff_when(out: &mut Outbox, to: SiteId, message: HandoffMessage, when: When) {
    out.emit(Effect::Send(to, Message::Handoff(message)), when);
}

impl Site {
    /// Each message is about the sender's own tickets, or those that it was given, and can touch no others.
    pub(crate) fn on_handoff(&mut self, from: SiteId, message: HandoffMessage) -> Option<SettledOffer> {
        let run = |ticket| RunId { origin: from, ticket };
        match message {
            HandoffMessage::Offer(offer) => {
                self.note_position(from, offer.position);
                self.on_offer(from, offer);
            }
            HandoffMessage::Withdraw(offer) => self.on_withdrawal(from, offer),
            HandoffMessage::Answer { offer, answer } => return self.on_answer(from, offer, answer),
            HandoffMessage::Update(ticket, update) => self.on_run_update(from, ticket, update),
            HandoffMessage::Short(ticket, cause) => self.on_shortage(from, ticket, cause),
            HandoffMessage::Inquire(ticket) => self.on_inquire(run(ticket)),
            HandoffMessage::Confirm(ticket) => self.forget_run(run(ticket)),
            HandoffMessage::Cancel(ticket) => self.cancel_run(run(ticket)),
            HandoffMessage::Recall(ticket) => self.withdraw_run(run(ticket)),
        }
        None
    }
}
