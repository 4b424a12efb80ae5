//! The receiver's half of the handoff: one answer to each offer, from its own true state.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use common::message::{BalanceMessage, HandoffMessage, Message, Offer, OfferAnswer, OfferId};
use common::{FreeCapacity, JobSpec, SiteId, Ticket, Time, limits, wire};
use uuid::Uuid;

use crate::{Effect, Row, RowKey, Site};

/// How long a check that a job can run here holds for further offers of it.
const VERDICT_LIFE: Duration = Duration::from_secs(5);
/// Offers from one site that may wait for such checks, and their size in all.
const UNVETTED: usize = 4 * limits::BATCH;
const UNVETTED_BYTES: usize = 4 * limits::FRAME_BYTES;
/// A refusal is stored, and may quote what it refuses.
const CAUSE_BYTES: usize = 500;

#[derive(Default)]
pub(crate) struct Inbox {
    /// Answers to offers at or above each origin's floor.
    answers: BTreeMap<SiteId, BTreeMap<Ticket, OfferAnswer>>,
    verdicts: BTreeMap<(SiteId, Uuid), Result<(), String>>,
    /// When each of those runs out, in order.
    expiries: VecDeque<(Time, (SiteId, Uuid))>,
    unvetted: BTreeMap<SiteId, Vec<(Offer, usize)>>,
    /// Jobs whose origins have asked for the verdict alone.
    checks: BTreeSet<(SiteId, Uuid)>,
}

impl Inbox {
    pub fn load_answer(&mut self, origin: SiteId, offer: Ticket, answer: OfferAnswer) {
        self.answers.entry(origin).or_default().insert(offer, answer);
    }

    pub fn is_vetting(&self, origin: SiteId) -> bool {
        self.unvetted.contains_key(&origin)
    }

    fn take_unvetted(&mut self, origin: SiteId, job: Uuid) -> Vec<Offer> {
        let Some(waiting) = self.unvetted.get_mut(&origin) else { return Vec::new() };
        let taken =
            waiting.extract_if(.., |(offer, _)| offer.spec.uuid == job).map(|(offer, _)| offer).collect();
        if waiting.is_empty() {
            self.unvetted.remove(&origin);
        }
        taken
    }

    pub fn expire_verdicts(&mut self, now: Time) {
        while let Some((_, job)) = self.expiries.pop_front_if(|(until, _)| now >= *until) {
            self.verdicts.remove(&job);
        }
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
            Err(cause) => OfferAnswer::Unfit(shorten(cause)),
        };
        self.record_answer(from, offer.id.number, answer);
    }

    pub(crate) fn on_check(&mut self, from: SiteId, spec: Arc<JobSpec>) {
        if let Some(verdict) = self.verdict_on(from, &spec) {
            self.answer_check(from, spec.uuid, verdict);
        } else if self.inbox.checks.len() < limits::BATCH && self.inbox.checks.insert((from, spec.uuid)) {
            self.out.at_once(Effect::Preflight { origin: from, spec });
        }
    }

    fn answer_check(&mut self, origin: SiteId, job: Uuid, verdict: Result<(), String>) {
        let verdict = verdict.map_err(shorten).map(|()| {
            let is_open = !self.inbox.is_vetting(origin) && self.lending.keep_room_for(origin, self.now.time);
            if is_open { self.room() } else { FreeCapacity::default() }
        });
        self.out.send(origin, Message::Balance(BalanceMessage::Checked { job, verdict }));
    }

    /// Whether the job could run here. `None` if it must be vetted first.
    fn verdict_on(&self, from: SiteId, spec: &JobSpec) -> Option<Result<(), String>> {
        if let Err(fault) = spec.validate() {
            Some(Err(fault.to_string()))
        } else if let Some(shortfall) = self.config.capacity.shortfall(&spec.requirements) {
            Some(Err(format!("it {shortfall}")))
        } else if self.runs.has_job(from, spec.uuid) {
            Some(Ok(()))
        } else {
            self.inbox.verdicts.get(&(from, spec.uuid)).cloned()
        }
    }

    fn check_offer(&self, offer: &Offer) -> Result<(), String> {
        match self.config.longest {
            _ if !is_well_formed(offer) => Err("the offer is malformed".into()),
            Some(longest) if offer.task_size.expected > Some(longest) && offer.spec.time_limit.is_none() => {
                Err(format!("it ends a job without --time after {} minutes", longest.as_secs() / 60))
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

    pub(crate) fn vetted(&mut self, origin: SiteId, job: Uuid, verdict: Result<(), String>) {
        let is_asked = self.inbox.checks.remove(&(origin, job));
        self.inbox.verdicts.insert((origin, job), verdict.clone());
        self.inbox.expiries.push_back((self.now.time + VERDICT_LIFE, (origin, job)));
        let ready = self.inbox.take_unvetted(origin, job);
        if self.is_peer(origin) {
            ready.into_iter().for_each(|offer| self.on_offer(origin, offer));
            if is_asked {
                self.answer_check(origin, job, verdict);
            }
        }
    }

    /// Takes none of the job's tasks that are on offer, and says why.
    pub(crate) fn vet_put_off(&mut self, origin: SiteId, job: Uuid, cause: String) {
        self.inbox.checks.remove(&(origin, job));
        for Offer { id, .. } in self.inbox.take_unvetted(origin, job) {
            if self.is_peer(origin) && !self.answer_if_decided(origin, id) {
                self.out.promise(origin, HandoffMessage::Short(id.number, cause.clone()));
                self.record_answer(origin, id.number, OfferAnswer::Took { below: id.number });
            }
        }
    }

    fn await_verdict(&mut self, from: SiteId, offer: Offer) {
        let waiting = self.inbox.unvetted.entry(from).or_default();
        let bytes = wire::size(&offer);
        if waiting.len() >= UNVETTED || waiting.iter().map(|(_, bytes)| bytes).sum::<usize>() > UNVETTED_BYTES
        {
            return self.record_answer(from, offer.id.number, OfferAnswer::Took { below: offer.id.number });
        }
        if waiting.iter().all(|(other, _)| other.spec.uuid != offer.spec.uuid) {
            self.out.at_once(Effect::Preflight { origin: from, spec: offer.spec.clone() });
        }
        waiting.push((offer, bytes));
    }

    /// Raises the floor, and returns whether the offer is past deciding.
    fn answer_if_decided(&mut self, from: SiteId, offer: OfferId) -> bool {
        let answers = self.inbox.answers.entry(from).or_default();
        let row = &mut self.peers.get(from).row;
        if offer.floor > row.floor {
            row.floor = offer.floor;
            self.out.put(Row::Peer(from, *row));
            answers
                .extract_if(..offer.floor, |_, _| true)
                .for_each(|(old, _)| self.out.delete(RowKey::Answer(from, old)));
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
                self.out.at_once(Effect::Disconnect(from));
                return true;
            }
        };
        self.out.promise(from, HandoffMessage::Answer { offer: offer.number, answer });
        true
    }

    fn record_answer(&mut self, origin: SiteId, offer: Ticket, answer: OfferAnswer) {
        self.inbox.load_answer(origin, offer, answer.clone());
        self.out.put(Row::Answer(origin, offer, answer.clone()));
        self.out.promise(origin, HandoffMessage::Answer { offer, answer });
    }

    /// Returns the ticket below which all were taken.
    fn take_what_fits(&mut self, from: SiteId, offer: &Offer) -> Ticket {
        let mut below = offer.id.number;
        let mut tasks = offer.tasks.iter().enumerate().peekable();
        // Tasks that start make room for more to queue behind them, so look twice.
        for _ in 0..2 {
            let set_aside = self.room_set_aside(from, &offer.spec);
            let mut free_capacity = set_aside.unwrap_or_else(|| self.room_for(self.room(), from));
            while let Some((at, &attempt)) = tasks.next_if(|_| free_capacity.take(offer.task_size)) {
                self.add_run(
                    from,
                    &offer.spec,
                    attempt,
                    offer.task_size,
                    offer.lines.get(at),
                    offer.may_restart,
                );
                self.teller.use_win(from, offer.spec.number);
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

pub(crate) fn shorten(mut cause: String) -> String {
    cause.truncate(cause.floor_char_boundary(CAUSE_BYTES));
    cause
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
