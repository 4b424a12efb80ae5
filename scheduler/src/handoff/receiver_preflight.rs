//! The receiver's check that a job could run here. The driver makes it, and offers wait for its verdict.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use common::cause::{CauseText, StartDelay, UnfitCause};
use common::message::{BalanceMessage, HandoffMessage, Message, Offer, OfferAnswer};
use common::{FreeCapacity, JobSpec, SiteId, Time, limits, wire};
use uuid::Uuid;

use super::send_handoff;
use crate::outbox::When;
use crate::{Effect, Site};

/// How long a check that a job can run here holds for further offers of it.
const VERDICT_LIFETIME: Duration = Duration::from_secs(5);
/// The most offers from one site that may wait for a verdict, and the most bytes that they may take.
const MAX_WAITING_OFFERS: usize = 4 * limits::BATCH;
const MAX_WAITING_OFFER_BYTES: usize = 4 * limits::FRAME_BYTES;

/// The checks that are under way, and the recent verdicts. None of it is stored.
#[derive(Default)]
pub(crate) struct Preflights {
    verdicts: BTreeMap<(SiteId, Uuid), Result<(), UnfitCause>>,
    /// When each verdict expires, in order.
    expiries: VecDeque<(Time, (SiteId, Uuid))>,
    /// The offers that wait for a verdict, each with its size in bytes.
    waiting_offers: BTreeMap<SiteId, Vec<(Offer, usize)>>,
    /// The jobs whose origins have asked for the verdict alone, before a recall.
    checks: BTreeSet<(SiteId, Uuid)>,
}

impl Preflights {
    pub fn has_waiting_offers(&self, origin: SiteId) -> bool {
        self.waiting_offers.contains_key(&origin)
    }

    fn take_waiting_offers(&mut self, origin: SiteId, job: Uuid) -> Vec<Offer> {
        let Some(waiting) = self.waiting_offers.get_mut(&origin) else { return Vec::new() };
        let taken =
            waiting.extract_if(.., |(offer, _)| offer.spec.uuid == job).map(|(offer, _)| offer).collect();
        if waiting.is_empty() {
            self.waiting_offers.remove(&origin);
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
    /// Whether the job could run here. Returns `None` if that needs a preflight first.
    pub(super) fn verdict_on(&self, from: SiteId, spec: &JobSpec) -> Option<Result<(), UnfitCause>> {
        if let Err(fault) = spec.validate() {
            Some(Err(UnfitCause::InvalidJob { error: CauseText::of(fault) }))
        } else if let Some(shortfall) = self.config.capacity.shortfall(&spec.requirements) {
            Some(Err(UnfitCause::Lacks(shortfall)))
        } else if self.runs.has_job(from, spec.uuid) {
            Some(Ok(()))
        } else {
            self.preflights.verdicts.get(&(from, spec.uuid)).cloned()
        }
    }

    pub(super) fn await_verdict(&mut self, from: SiteId, offer: Offer) {
        let waiting = self.preflights.waiting_offers.entry(from).or_default();
        let bytes = wire::size(&offer);
        if waiting.len() >= MAX_WAITING_OFFERS
            || waiting.iter().map(|(_, bytes)| bytes).sum::<usize>() > MAX_WAITING_OFFER_BYTES
        {
            return self.record_answer(from, offer.id.number, OfferAnswer::Took { below: offer.id.number });
        }
        if waiting.iter().all(|(other, _)| other.spec.uuid != offer.spec.uuid) {
            self.out.emit(Effect::Preflight { origin: from, spec: offer.spec.clone() }, When::Now);
        }
        waiting.push((offer, bytes));
    }

    pub(crate) fn on_preflight_done(&mut self, origin: SiteId, job: Uuid, verdict: Result<(), UnfitCause>) {
        let is_asked = self.preflights.checks.remove(&(origin, job));
        self.preflights.verdicts.insert((origin, job), verdict.clone());
        self.preflights.expiries.push_back((self.now.time + VERDICT_LIFETIME, (origin, job)));
        let ready = self.preflights.take_waiting_offers(origin, job);
        if self.is_peer(origin) {
            for offer in ready {
                self.on_offer(origin, offer);
            }
            if is_asked {
                self.answer_check(origin, job, verdict);
            }
        }
    }

    /// A shortage here has put off the preflight. Takes none of the job's tasks that are on offer, and says why.
    pub(crate) fn on_preflight_deferred(&mut self, origin: SiteId, job: Uuid, cause: StartDelay) {
        self.preflights.checks.remove(&(origin, job));
        for Offer { id, .. } in self.preflights.take_waiting_offers(origin, job) {
            if self.is_peer(origin) && !self.answer_if_decided(origin, id) {
                send_handoff(&mut self.out, origin, HandoffMessage::Short(id.number, cause.clone()));
                self.record_answer(origin, id.number, OfferAnswer::Took { below: id.number });
            }
        }
    }

    /// Another site asks whether this one could run a job, before it recalls a task from a cluster.
    pub(crate) fn on_check(&mut self, from: SiteId, spec: Arc<JobSpec>) {
        if let Some(verdict) = self.verdict_on(from, &spec) {
            self.answer_check(from, spec.uuid, verdict);
        } else if self.preflights.checks.len() < limits::BATCH
            && self.preflights.checks.insert((from, spec.uuid))
        {
            self.out.emit(Effect::Preflight { origin: from, spec }, When::Now);
        }
    }

    fn answer_check(&mut self, origin: SiteId, job: Uuid, verdict: Result<(), UnfitCause>) {
        let verdict = verdict.map(|()| {
            let is_open = !self.preflights.has_waiting_offers(origin)
                && self.room_lender.keep_room_for(origin, self.now.time);
            if is_open { self.room() } else { FreeCapacity::default() }
        });
        self.out.emit(
            Effect::Send(origin, Message::Balance(BalanceMessage::Checked { job, verdict })),
            When::Now,
        );
    }
}
