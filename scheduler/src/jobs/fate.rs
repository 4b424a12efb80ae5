//! What becomes of an attempt: its news, its result, a retry, or its loss.

use common::message::{HandoffMessage, RunUpdate};
use common::{Exit, JobNo, Note, Outcome, Output, SiteId, Ticket, WallTime};

use super::{AttemptFiles, EndState, Landing, MoveReason, StagedFiles, Task, TaskEnd, TaskPhase, TaskStage};
use crate::runs::PATIENCE;
use crate::{Row, Site};

impl Site {
    pub(crate) fn on_news(&mut self, from: SiteId, ticket: Ticket, news: RunUpdate) {
        let holder = self.ledger.holder(from, ticket);
        let current = holder.as_ref().is_some_and(|(_, _, task)| task.placing() == Some((from, ticket)));
        match (news, holder) {
            (RunUpdate::Parked(why), Some((number, index, task)))
                if current && task.stage() == TaskStage::Pending =>
            {
                // It can overtake the answer to its offer.
                self.mark_placed(number, index, task.clone(), None);
                self.on_parked((number, index, task), why);
            }
            (RunUpdate::Parked(_), _) if current => {}
            (RunUpdate::Suspended(at, cause), Some((number, index, task))) if current => {
                self.mark_placed(number, index, task, Some(at));
                self.ledger.set_suspended(&mut self.out, number, index, cause);
            }
            (RunUpdate::Started(at), Some((number, index, task))) if current => {
                self.ledger.set_resumed(&mut self.out, number, index);
                if from != self.me
                    && let Some(inputs) = self.inputs_of(from, ticket)
                {
                    self.peers.get(from).route.stock(self.now.time, inputs);
                }
                self.mark_placed(number, index, task, Some(at))
            }
            // An attempt that was given up is now the task's only hope.
            (
                RunUpdate::Parked(_) | RunUpdate::Started(_) | RunUpdate::Suspended(..),
                Some((.., Task { phase: TaskPhase::Undecided(_), .. })),
            ) => {}
            (RunUpdate::Parked(_) | RunUpdate::Started(_) | RunUpdate::Suspended(..), _) => {
                self.out.promise(from, HandoffMessage::Cancel(ticket))
            }
            (RunUpdate::Ended(_), None) => self.out.promise(from, HandoffMessage::Confirm(ticket)),
            (RunUpdate::Ended(outcome), Some((number, index, task))) => {
                // News can overtake the answer to its offer.
                if current && matches!(task.phase, TaskPhase::Offered { .. }) {
                    self.mark_placed(number, index, task, None);
                }
                self.on_attempt_ended(from, ticket, outcome.within_limits());
            }
        }
    }

    /// Records that the task's site has it, and passes on a cancel that was waiting for that.
    pub(crate) fn mark_placed(&mut self, number: JobNo, index: u32, task: Task, started: Option<WallTime>) {
        let Some((site, ticket)) = task.placing() else { return };
        let cancelling = task.is_cancelling();
        let phase = TaskPhase::Placed { site, ticket, started, cancelling };
        if let TaskPhase::Offered { offer, .. } = task.phase {
            self.counters.jobs_forwarded += 1;
            self.peers.get(site).traffic.sent += 1;
            // Word from an earlier connection does not show that the site still has the task.
            if offer < self.peers.get(site).repeated_below {
                self.out.promise(site, HandoffMessage::Inquire(ticket));
            }
        }
        if phase != task.phase {
            self.ledger.set(&mut self.out, number, index, Task { phase, ..task });
        }
        if cancelling {
            self.out.promise(site, HandoffMessage::Cancel(ticket));
        } else if started.is_none() && self.ledger.get(number).is_some_and(|live| live.progress.held) {
            self.recall(number, Some(index));
        }
    }

    /// The attempt never began, on its site's own word, so it does not count.
    pub(crate) fn take_back(&mut self, number: JobNo, index: u32, task: Task, homebound: bool) {
        let phase = if task.is_cancelling() {
            TaskPhase::Ended(TaskEnd::new(Exit::Cancelled))
        } else {
            TaskPhase::Waiting { homebound }
        };
        self.ledger.set(&mut self.out, number, index, Task { phase, attempts: task.attempts - 1, ..task });
    }

    /// Ends an attempt, and then its task unless another attempt may yet succeed.
    pub(crate) fn conclude(&mut self, site: SiteId, ticket: Ticket, outcome: Outcome, files: AttemptFiles) {
        if let Some((number, index, task)) = self.ledger.holder(site, ticket) {
            self.record_outcome((number, index, task), (site, ticket), outcome, files);
        }
        self.out.promise_in_time(site, HandoffMessage::Confirm(ticket));
    }

    fn record_outcome(
        &mut self,
        (number, index, mut task): (JobNo, u32, Task),
        (site, ticket): (SiteId, Ticket),
        Outcome { exit, started, usage, output, denied, notes }: Outcome,
        files: AttemptFiles,
    ) {
        let attempt = task.attempt_under(index, ticket).number;
        let (results, staged) = match files {
            AttemptFiles::None => (None, None),
            AttemptFiles::SetAside(dir) => (Some(dir), None),
            AttemptFiles::Staged(staged) => (None, Some(staged)),
        };
        let mut end = TaskEnd {
            attempt: Some((attempt, site)),
            started,
            usage,
            denied,
            notes,
            results,
            ..TaskEnd::new(exit)
        };
        if output != Output::default() {
            self.out.put(Row::Output { job: number, index, attempt, output });
        }
        if task.placing() != Some((site, ticket)) {
            task.stale.retain(|(_, stale)| stale.ticket != ticket);
            if end.ending != EndState::Succeeded {
                if let TaskPhase::Undecided(failure) = task.phase.clone()
                    && task.stale.is_empty()
                {
                    return self.finish(number, index, task, *failure, None);
                }
                return self.ledger.set(&mut self.out, number, index, task);
            }
            // The first success stands, so the latest attempt is one of those that lose.
            if let Some((site, ticket)) = task.placing() {
                task.stale.push((site, task.attempt(index, ticket)));
            }
        } else if end.exit == Exit::Returned {
            if self.backend_at(site).can_claim_ahead {
                self.ledger.edit(&mut self.out, number, |live| live.typical.overrun(PATIENCE));
            }
            let departure = self.ledger.parking.take_departure(number, index);
            // An attempt that has had its move is over, and the next costs no retry. One at home never counted.
            let spent = u32::from(site != self.me);
            let (attempts, unstarted) = (task.attempts + spent, task.unstarted + spent);
            let homebound = task.moved == Some(MoveReason::Spent);
            self.take_back(number, index, Task { attempts, unstarted, ..task }, homebound);
            return departure.into_iter().for_each(|departure| self.complete_departure(number, departure));
        } else if let Exit::NotStarted(cause) = &end.exit
            && site != self.me
            && self.could_run_at_home(number)
        {
            self.take_back(number, index, task, true);
            return self.bar(number, site, cause.clone());
        }
        if matches!(end.exit, Exit::Code(_)) {
            let took = self.outlook_at(site).speed.convert(usage.elapsed, self.config.speed);
            self.ledger.learn(&mut self.out, number, took, end.ending == EndState::Succeeded);
            if let Some(disk) = self.config.disk.filter(|_| end.ending == EndState::Succeeded) {
                self.ledger.edit(&mut self.out, number, |live| {
                    _ = live.progress.class.get_or_insert(disk.class_of(usage))
                });
            }
        }
        task.unstarted += u32::from(end.exit == Exit::Cancelled && started.is_none());
        let (ending, is_to_blame) = (end.ending, end.exit != Exit::Preempted);
        if staged.is_some() || self.is_last_word(number, &task, ending) {
            if ending == EndState::Succeeded && !self.ledger.live(number).job.spec.is_fresh() {
                for &(other, _) in &task.stale {
                    end.add_note(Note::Overlapped { site: self.name_of(other) });
                }
            }
            self.finish(number, index, task, end, staged);
        } else if self.will_retry(number, &task, ending) {
            (task.phase, task.retries_used) =
                (TaskPhase::Waiting { homebound: false }, task.retries_used + 1);
            self.ledger.set(&mut self.out, number, index, task);
        } else {
            for &(site, stale) in &task.stale {
                self.out.promise(site, HandoffMessage::Inquire(stale.ticket));
            }
            self.ledger.set(
                &mut self.out,
                number,
                index,
                Task { phase: TaskPhase::Undecided(end.into()), ..task },
            );
        }
        if is_to_blame {
            self.judge(number, site, ending);
        }
        if !self.config.rule.remembers_requests() {
            // Nobody will say that there is room again.
            self.asking.stir();
        }
    }

    /// Settles how a task ends, and stops the attempts that were given up.
    pub(super) fn finish(
        &mut self,
        number: JobNo,
        index: u32,
        mut task: Task,
        end: TaskEnd,
        staged: Option<StagedFiles>,
    ) {
        let mut losers = Vec::new();
        for (site, attempt) in std::mem::take(&mut task.stale) {
            // One that is only offered is stopped when it reports.
            self.out.promise(site, HandoffMessage::Cancel(attempt.ticket));
            losers.push(attempt);
        }
        // A transfer that a crash cut short leaves a hidden folder, which only a repeat of that transfer replaces.
        let may_have_litter = task.attempts > task.unstarted + 1 || end.ending == EndState::Lost;
        task.phase = if staged.is_some() || !losers.is_empty() || may_have_litter {
            TaskPhase::Landing(Landing { end, staged, losers }.into())
        } else {
            TaskPhase::Ended(end)
        };
        self.ledger.set(&mut self.out, number, index, task);
    }

    /// Whether an attempt that ends like this ends its task.
    pub(super) fn is_last_word(&self, number: JobNo, task: &Task, ending: EndState) -> bool {
        let may_be_outdone = !task.stale.is_empty() || self.will_retry(number, task, ending);
        !may_be_outdone || task.is_cancelling() || matches!(ending, EndState::Succeeded | EndState::Cancelled)
    }

    fn will_retry(&self, number: JobNo, task: &Task, ending: EndState) -> bool {
        let left = self.ledger.get(number).is_some_and(|live| task.retries_used < live.job.retries);
        left && !task.is_cancelling() && matches!(ending, EndState::Failed | EndState::Lost)
    }

    /// Makes a task wait for a new attempt. The old one may still succeed first.
    pub(crate) fn give_up_on(&mut self, number: JobNo, index: u32, mut task: Task) {
        if let Some((site, ticket)) = task.placing() {
            task.stale.push((site, task.attempt(index, ticket)));
        }
        task.phase = TaskPhase::Waiting { homebound: false };
        self.ledger.set(&mut self.out, number, index, task);
    }

    pub(crate) fn give_up_on_silent_sites(&mut self) {
        let (now, patience) = (self.now.time, self.config.lost_after);
        let silent =
            |&site: &SiteId| self.peers.is_silent(now, site) && self.peers.silence(now, site) > patience;
        for site in
            self.ledger.tickets.sites().filter(|&site| site != self.me).filter(silent).collect::<Vec<_>>()
        {
            for ticket in self.ledger.tickets.at(site) {
                if let Some((number, index, task)) = self.ledger.holder(site, ticket)
                    && task.placing() == Some((site, ticket))
                    && self.will_retry(number, &task, EndState::Lost)
                {
                    self.give_up_on(number, index, Task { retries_used: task.retries_used + 1, ..task });
                }
            }
        }
    }

    pub(crate) fn lose_tasks_at(&mut self, site: SiteId) {
        let exit = Exit::Lost(format!("{} and this site are no longer in one grid", self.name_of(site)));
        for ticket in self.ledger.tickets.at(site) {
            self.conclude(site, ticket, Outcome::bare(exit.clone()), AttemptFiles::None);
        }
    }
}
