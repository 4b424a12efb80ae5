//! The origin makes an offer, repeats it until it is answered, and records the answer.

use std::sync::Arc;

use common::cause::LossCause;
use common::message::{HandoffMessage, Offer, OfferAnswer, OfferId};
use common::{Exit, JobNo, Outcome, SiteId, Ticket};
use policy::{AllowedSites, MoveEstimate, QueueEntry};

use super::{AttemptFiles, send_handoff};
use crate::jobs::{LiveJob, OfferTerms};
use crate::{MoveReason, Site, TaskPhase};

/// Why an offer is made.
#[derive(Clone, Copy)]
pub(crate) enum OfferGrounds {
    /// The other site holds cores for the job's reservation.
    Reservation,
    /// The move was weighed, with this result.
    Estimate(MoveEstimate),
}

/// What an answer to an offer showed, for the parts of the site that make offers.
pub(crate) struct SettledOffer {
    pub site: SiteId,
    pub job: JobNo,
    /// The site refused a task that was offered for a reservation.
    pub refused_reserved_task: bool,
    /// One of the two stores went back in time, so the site may have forgotten other promises too.
    pub was_forgotten: bool,
}

impl Site {
    /// Offers the next tasks of a queue entry to a site that has room for them, and whose store is of `generation`.
    /// This is the one way to begin a handoff, for load balancing, reservations and bids alike.
    pub(crate) fn offer(&mut self, site: SiteId, generation: u64, entry: QueueEntry, grounds: OfferGrounds) {
        let (reason, estimate) = match grounds {
            OfferGrounds::Reservation => (MoveReason::Reserved, None),
            OfferGrounds::Estimate(estimate) => (self.move_reason(entry), Some(Arc::new((site, estimate)))),
        };
        let terms = OfferTerms { site, number: self.own.next_ticket, generation, reason, estimate };
        for _ in 0..entry.tasks {
            let ticket = self.own.take_ticket();
            self.job_table.begin_attempt(&mut self.out, entry, ticket, |task| task.offer(ticket, &terms));
        }
        self.repeat_offer(site, terms.number);
    }

    fn move_reason(&self, entry: QueueEntry) -> MoveReason {
        if matches!(entry.allowed_sites, AllowedSites::Only(_)) {
            return MoveReason::Pinned;
        }
        match self.job_table.get(entry.job).map(LiveJob::class) {
            Some(class) if class.suits_home(self.open_capacity()) => MoveReason::HomeBusy,
            Some(class) if class.suits_home(&self.config.capacity) => MoveReason::HomeDraining,
            _ => MoveReason::HomeUnfit,
        }
    }

    /// Sends an open offer, built from what is on record. One that is no longer wanted is withdrawn.
    pub(super) fn repeat_offer(&mut self, site: SiteId, number: Ticket) {
        let floor = self.job_table.tickets.offered(site, Ticket(0)).next().map_or(number, |(offer, _)| offer);
        let mut open: Option<Offer> = None;
        let mut wanted = true;
        for ticket in self.tickets_of(site, number) {
            let Some((job, index, task)) = self.job_table.holder(site, ticket) else { continue };
            let (Some(live), &TaskPhase::Offered { generation, cancelling, .. }) =
                (self.job_table.get(job), task.phase())
            else {
                continue;
            };
            wanted &= !cancelling && !live.progress.quarantined;
            let id = OfferId { number, floor, generation };
            let offer = open.get_or_insert_with(|| Offer {
                id,
                spec: live.job.spec.clone(),
                task_size: self.task_size_at(site, live, self.job_table.task_size(live)),
                tasks: Vec::new(),
                may_restart: true,
                is_array: live.job.is_array,
                lines: Vec::new(),
                // Filled in once the offer is durable.
                position: Default::default(),
            });
            offer.tasks.push(task.attempt(index, ticket));
            offer.may_restart &= task.retries_used < live.job.retries;
            offer.lines.extend(live.job.line(index).cloned());
        }
        if let Some(offer) = open {
            send_handoff(
                &mut self.out,
                site,
                if wanted { HandoffMessage::Offer(offer) } else { HandoffMessage::Withdraw(offer.id) },
            );
        }
    }

    /// Records the answer. Returns `None` if the offer was settled already.
    pub(super) fn on_answer(
        &mut self,
        from: SiteId,
        offer: Ticket,
        answer: OfferAnswer,
    ) -> Option<SettledOffer> {
        let mut job = None;
        let mut refused_reserved_task = false;
        for ticket in self.tickets_of(from, offer) {
            let Some((number, index, mut task)) = self.job_table.holder(from, ticket) else { continue };
            job = Some(number);
            match answer {
                OfferAnswer::Took { below } if ticket < below => self.mark_placed(number, index, task, None),
                OfferAnswer::Took { .. } | OfferAnswer::Unfit(_) => {
                    refused_reserved_task |= task.moved == Some(MoveReason::Reserved);
                    task.take_back(false);
                    self.job_table.set(&mut self.out, number, index, task);
                }
                OfferAnswer::Forgotten => {
                    let exit = Exit::lost(LossCause::RolledBackOnOffer);
                    self.conclude(from, ticket, Outcome::bare(exit), AttemptFiles::None);
                }
            }
        }
        let job = job?;
        let was_forgotten = answer == OfferAnswer::Forgotten;
        if let OfferAnswer::Unfit(cause) = answer {
            self.bar(job, from, cause);
        }
        Some(SettledOffer { site: from, job, refused_reserved_task, was_forgotten })
    }

    /// Asks again about everything that `site` has or may have. It may be this site itself.
    pub(crate) fn repeat_to_receiver(&mut self, site: SiteId) {
        if site != self.me {
            self.peers.get(site).repeated_below = self.own.next_ticket;
        }
        let mut offers: Vec<_> =
            self.job_table.tickets.offered(site, Ticket(0)).map(|(offer, _)| offer).collect();
        offers.dedup();
        for offer in offers {
            self.repeat_offer(site, offer);
        }
        for ticket in self.job_table.tickets.at(site) {
            let question = match self.job_table.holder(site, ticket).map(|(.., task)| task.phase().clone()) {
                Some(TaskPhase::Placed { ticket: current, cancelling, .. }) if current == ticket => {
                    if cancelling {
                        HandoffMessage::Cancel(ticket)
                    } else {
                        HandoffMessage::Inquire(ticket)
                    }
                }
                Some(TaskPhase::Undecided(_)) => HandoffMessage::Inquire(ticket),
                _ => continue,
            };
            send_handoff(&mut self.out, site, question);
        }
    }

    fn tickets_of(&self, site: SiteId, number: Ticket) -> Vec<Ticket> {
        self.job_table
            .tickets
            .offered(site, number)
            .take_while(|&(offer, _)| offer == number)
            .map(|(_, ticket)| ticket)
            .collect()
    }
}
