//! The origin's half of the handoff.

use std::sync::Arc;

use common::message::{Attempt, HandoffMessage, Offer, OfferAnswer, OfferId};
use common::{Exit, Outcome, SiteId, Ticket};
use policy::{AllowedSites, MoveEstimate, QueueEntry};

use crate::jobs::LiveJob;
use crate::{AttemptFiles, MoveReason, Site, Task, TaskPhase};

impl Site {
    /// Offers the next tasks of a queue entry to a site that has just said that it has room.
    /// Without figures, it is because the site has reserved it.
    pub(crate) fn offer(
        &mut self,
        site: SiteId,
        generation: u64,
        entry: QueueEntry,
        figures: Option<MoveEstimate>,
    ) {
        let weighed = figures.map(|figures| Arc::new((site, figures)));
        let offer = self.own.next_ticket;
        let why = match self.ledger.get(entry.job).map(LiveJob::class) {
            _ if figures.is_none() => MoveReason::Reserved,
            _ if matches!(entry.allowed_sites, AllowedSites::Only(_)) => MoveReason::Pinned,
            Some(class) if class.suits_home(self.open_capacity()) => MoveReason::HomeBusy,
            Some(class) if class.suits_home(&self.config.capacity) => MoveReason::HomeDraining,
            _ => MoveReason::HomeUnfit,
        };
        for _ in 0..entry.tasks {
            self.place(entry, Some(why), weighed.clone(), |ticket| TaskPhase::Offered {
                site,
                ticket,
                offer,
                generation,
                cancelling: false,
            });
        }
        self.repeat_offer(site, offer);
    }

    /// Takes the next task of a queue entry out of the queue, under a new ticket.
    pub(crate) fn place(
        &mut self,
        entry: QueueEntry,
        moved: Option<MoveReason>,
        weighed: Option<Arc<(SiteId, MoveEstimate)>>,
        phase: impl FnOnce(Ticket) -> TaskPhase,
    ) -> Attempt {
        let ticket = self.own.next_ticket;
        self.own.next_ticket.0 += 1;
        let (index, task) = self.ledger.next_waiting(entry);
        let (number, unstarted) = (task.attempts + 1, task.unstarted);
        let moved =
            moved.or((task.phase == TaskPhase::Waiting { homebound: true }).then_some(MoveReason::Spent));
        self.ledger.set(
            &mut self.out,
            entry.job,
            index,
            Task { phase: phase(ticket), attempts: number, moved, weighed, ..task },
        );
        Attempt { ticket, index, number, unstarted }
    }

    /// Sends an open offer, built from what is on record. One that is no longer wanted is withdrawn.
    pub(crate) fn repeat_offer(&mut self, site: SiteId, number: Ticket) {
        let floor = self.ledger.tickets.offered(site, Ticket(0)).next().map_or(number, |(offer, _)| offer);
        let mut open: Option<Offer> = None;
        let mut wanted = true;
        for ticket in self.tickets_of(site, number) {
            let Some((job, index, task)) = self.ledger.holder(site, ticket) else { continue };
            let (Some(live), &TaskPhase::Offered { generation, cancelling, .. }) =
                (self.ledger.get(job), &task.phase)
            else {
                continue;
            };
            wanted &= !cancelling && !live.progress.quarantined;
            let id = OfferId { number, floor, generation };
            let offer = open.get_or_insert_with(|| Offer {
                id,
                spec: live.job.spec.clone(),
                task_size: self.shape_at(site, live, self.ledger.task_size(live)),
                tasks: Vec::new(),
                may_restart: true,
                lines: Vec::new(),
                // Filled in once the offer is durable.
                position: Default::default(),
            });
            offer.tasks.push(task.attempt(index, ticket));
            offer.may_restart &= task.retries_used < live.job.retries;
            offer.lines.extend(live.job.line(index).cloned());
        }
        if let Some(offer) = open {
            self.out.promise(
                site,
                if wanted { HandoffMessage::Offer(offer) } else { HandoffMessage::Withdraw(offer.id) },
            );
        }
    }

    pub(super) fn on_answer(&mut self, from: SiteId, offer: Ticket, answer: OfferAnswer) {
        let (mut job, mut is_seat_refused) = (None, false);
        for ticket in self.tickets_of(from, offer) {
            let Some((number, index, task)) = self.ledger.holder(from, ticket) else { continue };
            job = Some(number);
            match answer {
                OfferAnswer::Took { below } if ticket < below => self.mark_placed(number, index, task, None),
                OfferAnswer::Took { .. } | OfferAnswer::Unfit(_) => {
                    is_seat_refused |= task.moved == Some(MoveReason::Reserved);
                    self.take_back(number, index, task, false)
                }
                OfferAnswer::Forgotten => {
                    let exit = Exit::Lost("a store went back in time while the task was on offer".into());
                    self.conclude(from, ticket, Outcome::bare(exit), AttemptFiles::None);
                }
            }
        }
        let Some(number) = job else { return };
        self.note_seating(number, from, is_seat_refused);
        match answer {
            OfferAnswer::Took { .. } => {}
            OfferAnswer::Unfit(cause) => self.bar(number, from, cause),
            OfferAnswer::Forgotten => {
                self.bookings.doubt(from);
                self.repeat_bookings(from);
            }
        }
    }

    /// Asks again about everything that `site` has or may have. It may be this site itself.
    pub(crate) fn repeat_to_receiver(&mut self, site: SiteId) {
        if site != self.me {
            self.peers.get(site).repeated_below = self.own.next_ticket;
        }
        let mut offers: Vec<_> =
            self.ledger.tickets.offered(site, Ticket(0)).map(|(offer, _)| offer).collect();
        offers.dedup();
        offers.into_iter().for_each(|offer| self.repeat_offer(site, offer));
        for ticket in self.ledger.tickets.at(site) {
            let question = match self.ledger.holder(site, ticket).map(|(.., task)| task.phase) {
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
            self.out.promise(site, question);
        }
    }

    fn tickets_of(&self, site: SiteId, number: Ticket) -> Vec<Ticket> {
        self.ledger
            .tickets
            .offered(site, number)
            .take_while(|&(offer, _)| offer == number)
            .map(|(_, ticket)| ticket)
            .collect()
    }
}
