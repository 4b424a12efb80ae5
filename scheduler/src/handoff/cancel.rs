//! Cancelling a task, at both ends. Only the site that has an attempt can say how it ended.

use common::message::HandoffMessage;
use common::{Exit, JobNo, Outcome, RunId, SiteId};

use super::send_handoff;
use crate::outbox::When;
use crate::runs::RunPhase;
use crate::{Effect, Site, Task, TaskEnd, TaskPhase};

impl Site {
    /// At the origin: cancels an unfinished task. Returns `false` if its end was settled already.
    pub(crate) fn cancel_task(&mut self, number: JobNo, index: u32, mut task: Task) -> bool {
        match task.phase() {
            TaskPhase::Landing(_) => return false,
            // Its owner will wait no longer for a better end.
            TaskPhase::Undecided(failure) => {
                let failure = TaskEnd::clone(failure);
                self.finish(number, index, task, failure, None);
                return true;
            }
            _ => task.cancel(),
        }
        self.job_table.set(&mut self.out, number, index, task.clone());
        match *task.phase() {
            // The repeat is a withdrawal, now that the task is not wanted.
            TaskPhase::Offered { site, offer, .. } => self.repeat_offer(site, offer),
            TaskPhase::Placed { site, ticket, .. } => {
                send_handoff(&mut self.out, site, HandoffMessage::Cancel(ticket))
            }
            _ => {}
        }
        true
    }

    /// At the receiver: ends a queued run, or has the keeper stop a claimed one.
    pub(super) fn cancel_run(&mut self, id: RunId) {
        match self.runs.phase(id) {
            None => self.on_inquire(id),
            Some(RunPhase::Queued) => self.end_run(id, Outcome::bare(Exit::Cancelled)),
            Some(RunPhase::Claimed { .. }) => {
                if self.runs.mark_cancelling(id) {
                    // A started run may be what is filling the disk, so its stop waits for no write.
                    let when = if self.runs.has_started(id) { When::Now } else { When::Durable };
                    self.out.emit(Effect::Stop(id), when);
                }
            }
            Some(RunPhase::Ended(_)) => {}
        }
    }

    pub(crate) fn cancel_guests_of(&mut self, origin: SiteId) {
        for id in self.runs.of(origin) {
            self.cancel_run(id);
            self.forget_run(id);
        }
    }
}
