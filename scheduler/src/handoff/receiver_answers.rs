//! The receiver gives each offer one answer, from its own true state, and the same answer to every repeat.

use std::collections::BTreeMap;

use common::cause::UnfitCause;
use common::message::{HandoffMessage, Offer, OfferAnswer, OfferId};
use common::{SiteId, Ticket, limits};

use super::send_handoff;
use crate::outbox::When;
use crate::{Effect, Row, RowKey, Site};

/// The stored answers to each origin's offers, from its floor on. Its offers below that number are all settled.
#[derive(Default)]
pub(crate) struct OfferAnswers {
    answers: BTreeMap<SiteId, BTreeMap<Ticket, OfferAnswer>>,
}

impl OfferAnswers {
    pub fn load_answer(&mut self, origin: SiteId, offer: Ticket, answer: OfferAnswer) {
        self.answers.entry(origin).or_default().insert(offer, answer);
    }
}

impl Site {
    pub(super) fn on_offer(&mut self, from: SiteId, offer: Offer) {
        if self.answer_if_decided(from, offer.id) {
            return;
        }
        let verdict = match self.check_offer(&offer) {
            Ok(()) => self.verdict_on(from, &offer.spec),
            unsound => Some(unsound),
        };
        let Some(verdict) = verdict else { return self.await_verdict(from, offer) };
        let answer = match verdict {
            Ok(()) => OfferAnswer::Took { below: self.take_what_fits(from, &offer) },
            Err(cause) => OfferAnswer::Unfit(cause),
        };
        self.record_answer(from, offer.id.number, answer);
    }

    fn check_offer(&self, offer: &Offer) -> Result<(), UnfitCause> {
        match self.config.longest {
            _ if !is_well_formed(offer) => Err(UnfitCause::MalformedOffer),
            Some(longest) if offer.task_size.expected > Some(longest) && offer.spec.time_limit.is_none() => {
                Err(UnfitCause::OutlastsDefaultTime { minutes: longest.as_secs() / 60 })
            }
            _ => Ok(()),
        }
    }

    /// A withdrawal that overtakes its offer becomes that offer's refusal.
    pub(super) fn on_withdrawal(&mut self, from: SiteId, offer: OfferId) {
        if !self.answer_if_decided(from, offer) {
            self.record_answer(from, offer.number, OfferAnswer::Took { below: offer.number });
        }
    }

    /// Raises the floor, and returns whether the offer is past deciding.
    pub(super) fn answer_if_decided(&mut self, from: SiteId, offer: OfferId) -> bool {
        let answers = self.offer_answers.answers.entry(from).or_default();
        let row = &mut self.peers.get(from).row;
        if offer.floor > row.floor {
            row.floor = offer.floor;
            self.out.put(Row::Peer(from, *row));
            for (old, _) in answers.extract_if(..offer.floor, |_, _| true) {
                self.out.delete(RowKey::Answer(from, old));
            }
        }
        let answer = match answers.get(&offer.number) {
            Some(answer) => answer.clone(),
            // An origin ignores this for an offer that it has settled.
            None if offer.number < row.floor || offer.generation != self.own.position.generation => {
                OfferAnswer::Forgotten
            }
            None if answers.len() < limits::OPEN_OFFERS => return false,
            // A refusal that is not recorded could be contradicted later, so there is none to give.
            None => {
                self.out.emit(Effect::Disconnect(from), When::Now);
                return true;
            }
        };
        send_handoff(&mut self.out, from, HandoffMessage::Answer { offer: offer.number, answer });
        true
    }

    pub(super) fn record_answer(&mut self, origin: SiteId, offer: Ticket, answer: OfferAnswer) {
        self.offer_answers.load_answer(origin, offer, answer.clone());
        self.out.put(Row::Answer(origin, offer, answer.clone()));
        send_handoff(&mut self.out, origin, HandoffMessage::Answer { offer, answer });
    }

    /// Queues as many of the offered tasks as there is room for. Returns the ticket below which all were taken.
    fn take_what_fits(&mut self, from: SiteId, offer: &Offer) -> Ticket {
        let mut below = offer.id.number;
        let mut tasks = offer.tasks.iter().enumerate().peekable();
        // Tasks that start make room for more to queue behind them, so look twice.
        for _ in 0..2 {
            let set_aside = self.room_set_aside(from, &offer.spec);
            let mut free_capacity = set_aside.unwrap_or_else(|| self.room_for(self.room(), from));
            while let Some((at, &attempt)) = tasks.next_if(|_| free_capacity.take(offer.task_size)) {
                self.add_guest(from, offer, at);
                self.counters.jobs_received += 1;
                self.peers.get(from).traffic.received += 1;
                below = Ticket(attempt.ticket.0 + 1);
            }
            self.start_queued();
            if tasks.peek().is_none() {
                break;
            }
        }
        below
    }
}

fn is_well_formed(offer: &Offer) -> bool {
    let tickets = || offer.tasks.iter().map(|task| task.ticket);
    offer.spec.can_move()
        && offer.task_size.size == offer.spec.requirements.resources
        && offer.lines.iter().all(|line| line.len() <= limits::LINE_BYTES)
        && offer.tasks.len() <= limits::BATCH
        && tickets().is_sorted_by(|a, b| a < b)
        && tickets().all(|ticket| (offer.id.number..Ticket(u64::MAX)).contains(&ticket))
}
