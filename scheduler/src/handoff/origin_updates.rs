//! The origin hears what has become of an attempt at its site.

use common::cause::StartDelay;
use common::message::{HandoffMessage, RunUpdate};
use common::{Digest, JobNo, SiteId, Ticket, WallTime};

use super::send_handoff;
use crate::{Site, Task, TaskPhase, TaskStage};

impl Site {
    pub(super) fn on_run_update(&mut self, from: SiteId, ticket: Ticket, update: RunUpdate) {
        let Some((number, index, task)) = self.job_table.holder(from, ticket) else {
            // No task wants this run any more.
            let reply = match update {
                RunUpdate::Ended(_) => HandoffMessage::Confirm(ticket),
                _ => HandoffMessage::Cancel(ticket),
            };
            return send_handoff(&mut self.out, from, reply);
        };
        let is_current = task.placement() == Some((from, ticket));
        // Any update can overtake the answer to its offer, so each one also shows that the site has the task.
        match update {
            RunUpdate::Ended(outcome) => {
                if is_current && matches!(task.phase(), TaskPhase::Offered { .. }) {
                    self.mark_placed(number, index, task, None);
                }
                self.on_attempt_ended(from, ticket, outcome.within_limits());
            }
            // An abandoned attempt is stopped, unless it is now the task's only hope.
            _ if !is_current => {
                if !matches!(task.phase(), TaskPhase::Undecided(_)) {
                    send_handoff(&mut self.out, from, HandoffMessage::Cancel(ticket));
                }
            }
            RunUpdate::Parked(why) => {
                if task.stage() == TaskStage::Pending {
                    self.mark_placed(number, index, task.clone(), None);
                    self.on_parked((number, index, task), why);
                }
            }
            RunUpdate::Suspended(at, cause) => {
                self.mark_placed(number, index, task, Some(at));
                self.job_table.set_suspended(&mut self.out, number, index, cause);
            }
            RunUpdate::Started(at) => {
                self.job_table.set_resumed(&mut self.out, number, index);
                if from != self.me
                    && let Some(inputs) = self.inputs_of(from, ticket)
                {
                    self.peers.get(from).route.note_cached_inputs(self.now.time, inputs);
                }
                self.mark_placed(number, index, task, Some(at));
            }
        }
    }

    /// The task is coming back because its site is short of something, so offers to that site pause.
    pub(super) fn on_shortage(&mut self, from: SiteId, ticket: Ticket, cause: StartDelay) {
        let Some((job, _, task)) = self.job_table.holder(from, ticket) else { return };
        match cause {
            StartDelay::Evicted(cause) => self.pause_after_eviction(job, &task, from, cause),
            cause => self.shortages.record(self.now.time, from, job, cause),
        }
    }

    /// Records that the task's site has it, and passes on a cancel that was waiting for that.
    pub(super) fn mark_placed(
        &mut self,
        number: JobNo,
        index: u32,
        mut task: Task,
        started: Option<WallTime>,
    ) {
        let Some((site, ticket)) = task.placement() else { return };
        let cancelling = task.is_cancelling();
        if let TaskPhase::Offered { offer, .. } = *task.phase() {
            self.counters.jobs_forwarded += 1;
            self.peers.get(site).traffic.sent += 1;
            // Word from an earlier connection does not show that the site still has the task.
            if offer < self.peers.get(site).repeated_below {
                send_handoff(&mut self.out, site, HandoffMessage::Inquire(ticket));
            }
        }
        if task.confirm_placed(started) {
            self.job_table.set(&mut self.out, number, index, task);
        }
        if cancelling {
            send_handoff(&mut self.out, site, HandoffMessage::Cancel(ticket));
        } else if started.is_none() && self.job_table.get(number).is_some_and(|live| live.progress.held) {
            self.recall(number, Some(index));
        }
    }

    /// The inputs of the task that a site holds under this ticket.
    pub fn inputs_of(&self, site: SiteId, ticket: Ticket) -> Option<Digest> {
        self.job_table.get(self.job_table.holder(site, ticket)?.0)?.job.spec.inputs
    }
}
