//! Evicting a guest, at both ends. The receiver needs no word from the origin, which learns of it from the outcome.

use common::cause::{EvictionCause, StartDelay};
use common::message::HandoffMessage;
use common::{Exit, JobNo, Note, Now, Outcome, RunId, SiteId, limits};

use super::send_handoff;
use crate::outbox::When;
use crate::runs::RunPhase;
use crate::{Effect, Site, Task};

/// Some of a site's guests. A field that is `None` leaves none out.
#[derive(Clone, Copy, Debug, Default)]
pub struct GuestSelection {
    pub origin: Option<SiteId>,
    pub job: Option<JobNo>,
    pub task: Option<u32>,
}

impl Site {
    /// Ends these guests on the owner's word, and returns those that had not ended yet.
    pub fn evict_guests(&mut self, now: Now, selection: GuestSelection) -> Vec<RunId> {
        self.advance(now);
        let mut chosen: Vec<_> = self.guests(selection).map(|guest| guest.run).collect();
        chosen.retain(|&id| !matches!(self.runs.phase(id), Some(RunPhase::Ended(_))));
        for &id in &chosen {
            if !self.runs.has_started(id) {
                // It will be given back, and must not be offered here again at once.
                let cause = StartDelay::Evicted(EvictionCause::Owner);
                send_handoff(&mut self.out, id.origin, HandoffMessage::Short(id.ticket, cause));
            }
            self.evict(id, EvictionCause::Owner);
        }
        self.settle();
        chosen
    }

    /// Stops evicted runs without waiting for the write, which a full disk holds up. If the agent dies before that
    /// write, their origins take them for cancelled.
    pub fn hurry_evictions(&mut self) {
        for id in self.runs.unfinished_guests(self.me) {
            if self.runs.is_evicted(id) && self.runs.has_started(id) {
                self.out.emit(Effect::Stop(id), When::Now);
            }
        }
    }

    /// Deletes the output and files of those of these guests that have ended, and of those that are being evicted as
    /// soon as they end. Returns them all.
    pub fn clear_guests(&mut self, now: Now, selection: GuestSelection) -> Vec<RunId> {
        self.advance(now);
        let mut chosen: Vec<_> = self.guests(selection).map(|guest| guest.run).collect();
        chosen.retain(|&id| self.runs.mark_cleared(&mut self.out, id));
        for &id in &chosen {
            if let Some(RunPhase::Ended(outcome)) = self.runs.phase(id) {
                self.end_run(id, outcome.clone());
            }
        }
        self.settle();
        chosen
    }

    /// A site that was drained at once takes no guests, so this finds any only when it first hears of that.
    pub(crate) fn evict_if_drained(&mut self) {
        if self.roster.get(self.me).is_some_and(|member| member.evicting) {
            for id in self.runs.unfinished_guests(self.me) {
                self.evict(id, EvictionCause::Drained);
            }
        }
    }

    /// The stop waits for the write, since the keeper's outcome does not say why a run was stopped.
    fn evict(&mut self, id: RunId, cause: EvictionCause) {
        if !self.runs.mark_evicted(&mut self.out, id, cause) {
            return;
        }
        match self.runs.phase(id) {
            Some(RunPhase::Claimed { .. }) => self.out.emit(Effect::Stop(id), When::Durable),
            // Until then, the store may prove to be an old copy, and the run to have started. It is given back later.
            Some(RunPhase::Queued) if self.may_place() => self.end_run(id, Outcome::bare(Exit::Returned)),
            _ => {}
        }
    }

    /// At the origin: says that the task has had to run again after an eviction, if it has.
    pub fn eviction_note(&self, task: &Task) -> Option<Note> {
        let last = task.evictions.as_ref()?;
        Some(Note::EvictedEarlier { site: self.name_of(last.site), cause: last.cause })
    }

    /// At the origin: keeps the job away from a site that has evicted this task of it. A drained site needs no pause,
    /// as it takes nothing until it is resumed.
    pub(super) fn pause_after_eviction(
        &mut self,
        job: JobNo,
        task: &Task,
        site: SiteId,
        cause: EvictionCause,
    ) {
        if cause != EvictionCause::Drained {
            self.shortages.record_eviction(self.now.time, site, job, cause, task.eviction_count());
        }
    }
}

/// Whether the task may run again after this eviction without using a retry. The limits keep it from running for
/// ever, and a task that fills a disk would most likely do so again.
pub(super) fn is_free(task: &Task, cause: EvictionCause) -> bool {
    let most = if cause == EvictionCause::DiskShare { 1 } else { limits::FREE_EVICTIONS };
    task.eviction_count() < most
}
