//! What becomes of an attempt: its news, its result, a retry, or its loss.

use std::path::PathBuf;

use common::message::{Attempt, Handoff, News};
use common::{Exit, JobNo, Outcome, Output, SiteId, Ticket, Wall};
use policy::Reach;

use super::{End, Ending, Move, Phase, Stage, Task};
use crate::runs::PATIENCE;
use crate::{Collect, Effect, Row, Site};

impl Site {
    pub(crate) fn on_news(&mut self, from: SiteId, ticket: Ticket, news: News) {
        let holder = self.ledger.holder(from, ticket);
        let current = holder.as_ref().is_some_and(|(_, _, task)| task.placing() == Some((from, ticket)));
        match (news, holder) {
            (News::Parked(why), Some((number, index, task))) if current && task.stage() == Stage::Pending => {
                // It can overtake the answer to its offer.
                self.mark_placed(number, index, task.clone(), None);
                self.on_parked((number, index, task), why);
            }
            (News::Parked(_), _) if current => {}
            (News::Suspended(at), Some((number, index, task))) if current => {
                self.mark_placed(number, index, task, Some(at));
                self.ledger.set_suspended(&mut self.out, number, index, true);
            }
            (News::Started(at), Some((number, index, task))) if current => {
                self.ledger.set_suspended(&mut self.out, number, index, false);
                if from != self.me
                    && let Some(inputs) = self.inputs_of(from, ticket)
                {
                    self.peers.get(from).route.stock(self.now.time, inputs);
                }
                self.mark_placed(number, index, task, Some(at))
            }
            (News::Parked(_) | News::Started(_) | News::Suspended(_), _) => {
                self.out.promise(from, Handoff::Cancel(ticket))
            }
            (News::Ended(_), None) => self.out.promise(from, Handoff::Confirm(ticket)),
            (News::Ended(outcome), Some((number, index, task))) => {
                // News can overtake the answer to its offer.
                if current && matches!(task.phase, Phase::Offered { .. }) {
                    self.mark_placed(number, index, task.clone(), None);
                }
                let counts = current || outcome.exit == Exit::Code(0);
                let (Output::Spooled { files }, true, Some(live)) =
                    (&outcome.output, counts, self.ledger.get(number))
                else {
                    return self.conclude(from, ticket, outcome, None);
                };
                let attempt = attempt_of(&task, index, ticket);
                let superseded = self.will_retry(number, &task, End::new(outcome.exit.clone()).ending);
                let collect =
                    Collect { site: from, job: live.job.clone(), attempt, files: *files, superseded };
                if self.ledger.collecting.insert((from, ticket), outcome).is_none() {
                    self.out.at_once(Effect::Collect(collect));
                }
            }
        }
    }

    pub(crate) fn collected(
        &mut self,
        site: SiteId,
        ticket: Ticket,
        results: Result<Option<PathBuf>, String>,
    ) {
        let Some(outcome) = self.ledger.collecting.remove(&(site, ticket)) else { return };
        match results {
            Ok(results) => self.conclude(site, ticket, outcome, results),
            Err(cause) => {
                let exit = Exit::Lost(format!("it ended, but what it left cannot be brought home: {cause}"));
                self.conclude(site, ticket, Outcome { exit, output: Output::default(), ..outcome }, None);
            }
        }
    }

    /// Lets go of results on their way home whose task has meanwhile ended some other way.
    pub(crate) fn drop_unwanted_results(&mut self) {
        let unwanted = self.ledger.collecting.keys().filter(|&&(site, ticket)| !self.awaits(site, ticket));
        for (site, ticket) in unwanted.copied().collect::<Vec<_>>() {
            self.collected(site, ticket, Ok(None));
        }
    }

    /// Records that the task's site has it, and passes on a cancel that was waiting for that.
    pub(crate) fn mark_placed(&mut self, number: JobNo, index: u32, task: Task, started: Option<Wall>) {
        let Some((site, ticket)) = task.placing() else { return };
        let cancelling = task.is_cancelling();
        let phase = Phase::Placed { site, ticket, started, cancelling };
        if let Phase::Offered { offer, .. } = task.phase {
            self.counters.jobs_forwarded += 1;
            self.peers.get(site).traffic.sent += 1;
            // Word from an earlier connection does not show that the site still has the task.
            if offer < self.peers.get(site).repeated_below {
                self.out.promise(site, Handoff::Inquire(ticket));
            }
        }
        if phase != task.phase {
            self.ledger.set(&mut self.out, number, index, Task { phase, ..task });
        }
        if cancelling {
            self.out.promise(site, Handoff::Cancel(ticket));
        } else if started.is_none() && self.ledger.get(number).is_some_and(|live| live.progress.paused) {
            self.recall(number, Some(index));
        }
    }

    /// The attempt never began, on its site's own word, so it does not count.
    pub(crate) fn take_back(&mut self, number: JobNo, index: u32, task: Task, homebound: bool) {
        let phase = if task.is_cancelling() {
            Phase::Ended(End::new(Exit::Cancelled))
        } else {
            Phase::Waiting { homebound }
        };
        self.ledger.set(&mut self.out, number, index, Task { phase, attempts: task.attempts - 1, ..task });
    }

    /// Ends an attempt, and then its task unless a retry is left.
    pub(crate) fn conclude(
        &mut self,
        site: SiteId,
        ticket: Ticket,
        outcome: Outcome,
        results: Option<PathBuf>,
    ) {
        if let Some((number, index, task)) = self.ledger.holder(site, ticket) {
            self.record_outcome((number, index, task), (site, ticket), outcome, results);
        }
        self.out.promise_in_time(site, Handoff::Confirm(ticket));
    }

    fn record_outcome(
        &mut self,
        (number, index, mut task): (JobNo, u32, Task),
        (site, ticket): (SiteId, Ticket),
        Outcome { exit, started, usage, output, denied, notes }: Outcome,
        results: Option<PathBuf>,
    ) {
        let attempt = attempt_of(&task, index, ticket).number;
        let end =
            End { attempt: Some((attempt, site)), started, usage, denied, notes, results, ..End::new(exit) };
        if task.placing() != Some((site, ticket)) {
            if end.ending != Ending::Succeeded {
                task.stale.retain(|(_, stale)| stale.ticket != ticket);
                return self.ledger.set(&mut self.out, number, index, task);
            }
            // The first result stands. An attempt that is only offered is stopped when it reports.
            if let Phase::Placed { site, ticket, .. } = task.phase {
                self.out.promise(site, Handoff::Cancel(ticket));
            }
        } else if end.exit == Exit::Returned {
            if !self.is_cluster(site) {
                self.ledger.edit(&mut self.out, number, |live| live.typical.overrun(PATIENCE));
            }
            let departure = self.ledger.parking.take_departure(number, index);
            // An attempt that has had its move is over, and the next costs no retry. One at home never counted.
            let spent = u32::from(site != self.me);
            let (attempts, unstarted) = (task.attempts + spent, task.unstarted + spent);
            let homebound = task.moved == Some(Move::Spent);
            self.take_back(number, index, Task { attempts, unstarted, ..task }, homebound);
            return departure.into_iter().for_each(|departure| self.complete_departure(number, departure));
        } else if let Exit::NotStarted(cause) = &end.exit
            && site != self.me
            && self.could_run_at_home(number)
        {
            self.take_back(number, index, task, true);
            return self.bar(number, site, cause.clone());
        }
        if output != Output::default() {
            self.out.put(Row::Output { job: number, index, attempt, output });
        }
        if matches!(end.exit, Exit::Code(_)) {
            let took = self.outlook_at(site).speed.convert(usage.elapsed, self.config.speed);
            self.ledger.learn(&mut self.out, number, took, end.ending == Ending::Succeeded);
            if let Some(disk) = self.config.disk.filter(|_| end.ending == Ending::Succeeded) {
                self.ledger.edit(&mut self.out, number, |live| {
                    _ = live.progress.class.get_or_insert(disk.class_of(usage))
                });
            }
        }
        task.unstarted += u32::from(end.exit == Exit::Cancelled && started.is_none());
        let (ending, is_to_blame) = (end.ending, end.exit != Exit::Preempted);
        if self.will_retry(number, &task, ending) {
            (task.phase, task.retries_used) = (Phase::Waiting { homebound: false }, task.retries_used + 1);
        } else {
            task.phase = Phase::Ended(end);
        }
        self.ledger.set(&mut self.out, number, index, task);
        if is_to_blame {
            self.judge(number, site, ending);
        }
        if !self.config.rule.remembers_requests() {
            // Nobody will say that there is room again.
            self.asking.stir();
        }
    }

    fn will_retry(&self, number: JobNo, task: &Task, ending: Ending) -> bool {
        let left = self.ledger.get(number).is_some_and(|live| task.retries_used < live.job.retries);
        left && !task.is_cancelling() && matches!(ending, Ending::Failed | Ending::Lost)
    }

    /// Makes a task wait for a new attempt. The old one may still succeed first.
    pub(crate) fn give_up_on(&mut self, number: JobNo, index: u32, mut task: Task) {
        if let Some((site, ticket)) = task.placing() {
            task.stale.push((site, attempt_of(&task, index, ticket)));
            task.phase = Phase::Waiting { homebound: false };
            self.ledger.set(&mut self.out, number, index, task);
        }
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
                    && self.will_retry(number, &task, Ending::Lost)
                {
                    self.give_up_on(number, index, Task { retries_used: task.retries_used + 1, ..task });
                }
            }
        }
    }

    pub(crate) fn lose_tasks_at(&mut self, site: SiteId) {
        let exit = Exit::Lost(format!("{} and this site are no longer in one grid", self.name_of(site)));
        for ticket in self.ledger.tickets.at(site) {
            self.conclude(site, ticket, Outcome::bare(exit.clone()), None);
        }
    }

    pub(crate) fn fail_jobs_bound_to_former_members(&mut self) {
        let bound = self
            .ledger
            .queue()
            .in_order(|class| matches!(class.reach, Reach::Only(site) if !self.is_peer(site)));
        for job in bound.collect::<Vec<_>>() {
            let end = End::new(Exit::NotStarted("its --site and this site are no longer in one grid".into()));
            self.ledger.end_waiting(&mut self.out, job.job, end);
        }
    }
}

fn attempt_of(task: &Task, index: u32, ticket: Ticket) -> Attempt {
    let stale = task.stale.iter().map(|&(_, attempt)| attempt).find(|attempt| attempt.ticket == ticket);
    stale.unwrap_or(task.attempt(index, ticket))
}
