//! Taking a task back out of a cluster's queue, for a site that can start it now.
//!
//! The task would lose its place there, so the other site is first asked whether it could run the job. All of this
//! is advice and none of it is stored: only the cluster's word that the task will never start there frees it.

use std::time::Duration;

use common::cause::{StartDelay, UnfitCause};
use common::message::{BalanceMessage, HandoffMessage, Message};
use common::{Exit, FreeCapacity, JobNo, Outcome, RunId, SiteId};
use policy::{AllowedSites, MoveEstimate, QueueEntry};
use uuid::Uuid;

use super::origin_offers::OfferGrounds;
use super::send_handoff;
use crate::jobs::{ParkedTask, PendingRecall};
use crate::outbox::When;
use crate::prediction::MoveEstimator;
use crate::runs::RunPhase;
use crate::{Effect, MoveReason, Site, Task, TaskPhase};

/// A recall that has come to nothing after this long is forgotten.
const RECALL_TIMEOUT: Duration = Duration::from_secs(5);

impl Site {
    /// Records that a cluster or a shortage keeps a task from starting at its site.
    pub(super) fn on_parked(&mut self, (number, index, task): (JobNo, u32, Task), why: StartDelay) {
        let (Some((site, _)), Some(live)) = (task.placement(), self.job_table.get(number)) else { return };
        let may_move = live.allowed_sites == AllowedSites::Anywhere && task.moved != Some(MoveReason::Spent);

        let since = self
            .job_table
            .parked_tasks
            .of(number, Some(index))
            .next()
            .map_or(self.now.time, |(_, old)| old.since);
        self.job_table.park(
            number,
            index,
            ParkedTask { site, since, why, may_move, was_returned: task.unstarted > 0 },
        );
    }

    /// Recalls parked tasks for the idle cores here, which no waiting task wants.
    pub(crate) fn recall_to_home(&mut self) {
        if !self.job_table.parked_tasks.has_any_but_at(self.me) || !self.may_place() {
            return;
        }
        let mut free_capacity = self.room();
        let capacity = self.open_capacity();
        let mut estimator = MoveEstimator::new(self);
        let walk = self.job_table.queue().in_order(|class| {
            class.allowed_sites == AllowedSites::OutsideCluster && capacity.covers(&class.requirements)
        });
        let terms = |entry| estimator.offer_for(entry, self.me).map(|(entry, _)| entry);
        for entry in policy::fill(&mut free_capacity, walk.within(capacity.largest()), terms) {
            self.recall_for(self.me, 0, entry, MoveEstimate::default());
        }
    }

    /// Like [`Self::offer`], for an entry of parked tasks.
    pub(crate) fn recall_for(
        &mut self,
        to: SiteId,
        generation: u64,
        entry: QueueEntry,
        estimate: MoveEstimate,
    ) {
        let Some(spec) = self.job_table.get(entry.job).map(|live| live.job.spec.clone()) else { return };
        let tasks: Vec<_> =
            self.recallable(entry.job, to).take(entry.tasks as usize).map(|(index, _)| index).collect();
        let recall = PendingRecall {
            to,
            job: spec.uuid,
            task_size: entry.task_size,
            generation,
            estimate,
            until: self.now.time + RECALL_TIMEOUT,
        };
        for index in tasks {
            self.job_table.parked_tasks.begin_recall(entry.job, index, recall);
        }
        if to == self.me {
            self.on_checked(to, spec.uuid, Ok(self.room()));
        } else {
            self.out.emit(Effect::Send(to, Message::Balance(BalanceMessage::Check(spec))), When::AfterHeld);
        }
    }

    /// The other site has said whether it could run the job, and what room it has. Recalls the tasks that fit.
    pub(crate) fn on_checked(
        &mut self,
        from: SiteId,
        job: Uuid,
        mut verdict: Result<FreeCapacity, UnfitCause>,
    ) {
        for (number, index, task_size) in self.job_table.parked_tasks.recalls_for(from, job) {
            if verdict.as_mut().is_ok_and(|room| room.take(task_size)) {
                self.recall(number, Some(index));
                continue;
            }
            self.job_table.parked_tasks.take_recall(number, index);
            if let Err(cause) = &verdict {
                self.bar(number, from, cause.clone());
            }
        }
    }

    /// Asks for a job's tasks back that clusters or a shortage keep from starting, or `only` one.
    pub(crate) fn recall(&mut self, job: JobNo, only: Option<u32>) {
        let tasks = self
            .job_table
            .get(job)
            .into_iter()
            .flat_map(|live| live.tasks.range(only.unwrap_or(0)..=only.unwrap_or(u32::MAX)));
        for (&index, task) in tasks {
            if let TaskPhase::Placed { site, ticket, started: None, .. } = *task.phase()
                && (self.backend_at(site).has_own_queue
                    || self.job_table.parked_tasks.of(job, Some(index)).next().is_some())
            {
                send_handoff(&mut self.out, site, HandoffMessage::Recall(ticket));
            }
        }
    }

    /// At the receiver: gives a run back, unless it has started.
    pub(crate) fn withdraw_run(&mut self, id: RunId) {
        if self.runs.has_started(id) {
            return;
        }
        match self.runs.phase(id) {
            Some(RunPhase::Queued) => self.end_run(id, Outcome::bare(Exit::Returned)),
            // This must follow the run's start, which may still be waiting for its write.
            Some(RunPhase::Claimed { .. }) => self.out.emit(Effect::Withdraw(id), When::Durable),
            Some(RunPhase::Ended(_)) | None => {}
        }
    }

    /// Offers a recalled task, which is back in the queue, before a cluster here can take it again.
    pub(super) fn complete_recall(
        &mut self,
        job: JobNo,
        PendingRecall { to, generation, estimate, .. }: PendingRecall,
    ) {
        let can_go = to != self.me && self.may_place() && self.out.is_greeted(to);
        if can_go
            && let Some(entry) = self.job_table.movable_entry(job)
            && self.is_allowed_at(&entry, to)
        {
            self.offer(to, generation, QueueEntry { tasks: 1, ..entry }, OfferGrounds::Estimate(estimate));
        }
    }
}
