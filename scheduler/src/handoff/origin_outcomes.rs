//! The origin records how an attempt ended, and decides whether its task ends, is retried or waits for another
//! attempt.

use common::message::HandoffMessage;
use common::{Exit, JobNo, Note, Outcome, Output, SiteId, Ticket};

use super::{AttemptFiles, eviction, send_handoff, send_handoff_when};
use crate::outbox::When;
use crate::runs::CLAIM_AHEAD_TIMEOUT;
use crate::{EndState, Row, Site, StagedFiles, Task, TaskEnd, TaskPhase};

impl Site {
    /// Records an attempt's outcome, and then tells its site that it may forget the run.
    pub(super) fn conclude(&mut self, site: SiteId, ticket: Ticket, outcome: Outcome, files: AttemptFiles) {
        self.record_outcome(site, ticket, outcome, files);
        send_handoff_when(&mut self.out, site, HandoffMessage::Confirm(ticket), When::DurableUnhurried);
    }

    fn record_outcome(&mut self, site: SiteId, ticket: Ticket, mut outcome: Outcome, files: AttemptFiles) {
        let Some((number, index, mut task)) = self.job_table.holder(site, ticket) else { return };
        let attempt = task.attempt_under(index, ticket).number;
        let output = std::mem::take(&mut outcome.output);
        if output != Output::default() {
            self.out.put(Row::Output { job: number, index, attempt, output });
        }
        let (end, staged) = end_of_attempt(attempt, site, outcome, files);
        if task.placement() != Some((site, ticket)) {
            task.abandoned.retain(|(_, abandoned)| abandoned.ticket != ticket);
            if end.ending != EndState::Succeeded {
                return self.on_abandoned_attempt_failed(number, index, task);
            }
            // The first success stands, so the latest attempt is one of those that lose.
            task.list_attempt_as_abandoned(index);
        } else if end.exit == Exit::Returned {
            return self.on_attempt_returned(number, index, task, site);
        } else if let Exit::NotStarted(cause) = &end.exit
            && site != self.me
            && self.could_run_at_home(number)
        {
            // The attempt has had its move, so it now waits for this site alone.
            task.take_back(true);
            self.job_table.set(&mut self.out, number, index, task);
            return self.job_table.bar(number, site, cause.clone());
        }
        self.learn_from_attempt(number, site, &end);
        let ending = end.ending;
        let was_preempted = matches!(end.exit, Exit::Preempted | Exit::Evicted(_));
        if let Exit::Evicted(cause) = end.exit {
            self.pause_after_eviction(number, &task, site, cause);
        }
        self.end_or_retry(number, index, task, end, staged);
        if !was_preempted {
            self.update_site_record(number, site, ending);
        }
        self.config.rule.strategy().after_attempt(&mut self.room_requests);
    }

    /// If the task was waiting only for this attempt, the failure of its latest one now stands.
    fn on_abandoned_attempt_failed(&mut self, number: JobNo, index: u32, task: Task) {
        match task.phase() {
            TaskPhase::Undecided(failure) if task.abandoned.is_empty() => {
                let failure = TaskEnd::clone(failure);
                self.finish(number, index, task, failure, None);
            }
            _ => self.job_table.set(&mut self.out, number, index, task),
        }
    }

    /// `site` has given the attempt back unstarted: it was recalled, or it waited too long for a core.
    fn on_attempt_returned(&mut self, number: JobNo, index: u32, mut task: Task, site: SiteId) {
        if self.backend_at(site).can_claim_ahead {
            self.job_table.edit(&mut self.out, number, |live| live.typical.overrun(CLAIM_AHEAD_TIMEOUT));
        }
        let recall = self.job_table.parked_tasks.take_recall(number, index);
        task.take_back_returned(site != self.me);
        self.job_table.set(&mut self.out, number, index, task);
        if let Some(recall) = recall {
            self.complete_recall(number, recall);
        }
    }

    /// Learns the job's run time from a command that exited by itself, and its class from the first success.
    fn learn_from_attempt(&mut self, number: JobNo, site: SiteId, end: &TaskEnd) {
        if !matches!(end.exit, Exit::Code(_)) {
            return;
        }
        let has_succeeded = end.ending == EndState::Succeeded;
        let took = self.forecast_at(site).speed.convert(end.usage.elapsed, self.config.speed);
        self.job_table.learn(&mut self.out, number, took, has_succeeded);
        if has_succeeded && let Some(disk) = self.config.disk {
            self.job_table.edit(&mut self.out, number, |live| {
                live.progress.class.get_or_insert(disk.class_of(end.usage));
            });
        }
    }

    /// Ends the task, unless it has a retry left or an abandoned attempt may still succeed.
    fn end_or_retry(
        &mut self,
        number: JobNo,
        index: u32,
        mut task: Task,
        mut end: TaskEnd,
        staged: Option<StagedFiles>,
    ) {
        if end.exit == Exit::Cancelled && end.started.is_none() {
            task.unstarted += 1;
        }
        if staged.is_some() || self.ends_task(number, &task, end.ending) {
            if end.ending == EndState::Succeeded && !self.job_table.live(number).job.spec.is_fresh() {
                for &(other, _) in &task.abandoned {
                    end.add_note(Note::Overlapped { site: self.name_of(other) });
                }
            }
            return self.finish(number, index, task, end, staged);
        }
        if self.will_retry(number, &task, end.ending) {
            match (end.exit, end.attempt) {
                (Exit::Evicted(cause), Some((_, site))) => {
                    task.rerun_after_eviction(site, cause, eviction::is_free(&task, cause));
                }
                _ => task.retry(),
            }
        } else {
            for &(site, abandoned) in &task.abandoned {
                send_handoff(&mut self.out, site, HandoffMessage::Inquire(abandoned.ticket));
            }
            task.await_abandoned_attempts(end);
        }
        self.job_table.set(&mut self.out, number, index, task);
    }

    /// Settles how a task ends, and stops its abandoned attempts.
    pub(super) fn finish(
        &mut self,
        number: JobNo,
        index: u32,
        mut task: Task,
        mut end: TaskEnd,
        staged: Option<StagedFiles>,
    ) {
        if let Some(note) = self.eviction_note(&task) {
            end.add_note(note);
        }
        for &(site, attempt) in &task.abandoned {
            // An attempt that is still on offer is stopped when its site reports on it.
            send_handoff(&mut self.out, site, HandoffMessage::Cancel(attempt.ticket));
        }
        task.decide_end(end, staged);
        self.job_table.set(&mut self.out, number, index, task);
    }

    /// Whether an attempt that ends like this ends its task.
    pub(super) fn ends_task(&self, number: JobNo, task: &Task, ending: EndState) -> bool {
        let may_be_outdone = !task.abandoned.is_empty() || self.will_retry(number, task, ending);
        !may_be_outdone || task.is_cancelling() || matches!(ending, EndState::Succeeded | EndState::Cancelled)
    }

    pub(super) fn will_retry(&self, number: JobNo, task: &Task, ending: EndState) -> bool {
        let left = self.job_table.get(number).is_some_and(|live| task.retries_used < live.job.retries);
        left && !task.is_cancelling() && matches!(ending, EndState::Failed | EndState::Lost)
    }
}

/// The end that the task has if this attempt stands, and the files that must then be moved into place.
fn end_of_attempt(
    attempt: u32,
    site: SiteId,
    outcome: Outcome,
    files: AttemptFiles,
) -> (TaskEnd, Option<StagedFiles>) {
    let (results, staged) = match files {
        AttemptFiles::None => (None, None),
        AttemptFiles::SetAside(dir) => (Some(dir), None),
        AttemptFiles::Staged(staged) => (None, Some(staged)),
    };
    let Outcome { exit, started, usage, denied, notes, output: _ } = outcome;
    let end = TaskEnd {
        attempt: Some((attempt, site)),
        started,
        usage,
        denied,
        notes,
        results,
        ..TaskEnd::new(exit)
    };
    (end, staged)
}
