//! Learns how far each submitted run has come.
//!
//! Starts and ordinary ends show in the papers, and cost Slurm nothing. One `squeue` for all runs finds the rest.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use common::{Exit, Outcome, RunId, WallTime};

use super::calls::ListedJob;
use super::{BatchJobTracker, RunStage};
use crate::slurm::exit_cause;
use crate::{KeeperEvent, keeper};

/// The least time between two listings of the papers, and what each run adds to it.
const SCAN_INTERVAL: Duration = Duration::from_millis(100);
const SCAN_INTERVAL_PER_RUN: Duration = Duration::from_millis(2);
/// While no job can be about to start or end soon, listings slow down to this.
const IDLE_SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// How long a submit whose reply was lost may take to show in the queue.
const LOST_SUBMIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an outcome may take to show on a shared file system, once its job has ended.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(3);
/// A job that Slurm has not looked at for so long counts as held up.
const NO_REASON_TIMEOUT: Duration = Duration::from_secs(5);
/// Failed launches in a row that are put down to a node, once a launch has worked.
const TOLERATED_LAUNCH_FAILURES: u32 = 100;

impl BatchJobTracker {
    /// Finds the runs that nodes have taken, and those that have ended in a way that needs no word from Slurm.
    pub(super) fn scan_spool(&mut self) {
        let mut all = self.spool.list().unwrap_or_default();
        // After the listing, so that what a node wrote before its outcome shows too.
        self.spool.refresh_output_dir();
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let Some(found) = all.remove(&id.to_string()) else { continue };
            let Some((at, run)) = found.taken.zip(self.runs.get_mut(&id)) else { continue };
            if matches!(run.stage, RunStage::Sent) {
                run.enter(RunStage::Taken(at));
                (run.launch, self.launch_failures_left) = (found.launch, TOLERATED_LAUNCH_FAILURES);
                self.events.push(KeeperEvent::Started(id, at));
            }
            let outcome =
                (found.has_exit && matches!(run.stage, RunStage::Taken(_))).then(|| self.spool.outcome(id));
            match outcome.and_then(Result::ok).flatten() {
                Some(outcome) if !exit_cause::may_be_slurms_doing(&outcome.exit) => self.end(id, outcome),
                Some(outcome) if run.is_cancelled => {
                    self.end(id, Outcome { exit: Exit::Cancelled, ..outcome })
                }
                _ => {}
            }
        }
        let pause = (self.last_activity.elapsed() / 10).clamp(SCAN_INTERVAL, IDLE_SCAN_INTERVAL);
        self.next_spool_scan = Instant::now() + pause.max(SCAN_INTERVAL_PER_RUN * self.runs.len() as u32);
    }

    pub(super) fn reconcile(&mut self, asked: Instant, mut jobs: BTreeMap<String, ListedJob>) {
        self.is_submit_paused = false;
        self.scan_spool();
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let Some(run) = self.runs.get_mut(&id).filter(|run| !matches!(run.stage, RunStage::Ended)) else {
                continue;
            };
            let listed = jobs.remove(&id.to_string());
            // The answer may be older than the run's submit, or its start.
            if run.since >= asked || !matches!(run.stage, RunStage::Sent | RunStage::Taken(_)) {
                continue;
            }
            run.job = run.job.or(listed.as_ref().map(|listed| listed.job));
            let ListedJob { job, state, reason } = listed.unwrap_or_default();
            let is_over = state.is_empty() || exit_cause::is_final(&state);
            self.to_cancel.extend((run.is_cancelled && !is_over).then_some(job));
            match run.stage {
                RunStage::Sent if run.job.is_none() && asked - run.since < LOST_SUBMIT_TIMEOUT => {}
                RunStage::Sent if is_over => {
                    // Its id may be another job's by now.
                    run.job = None;
                    match exit_cause::before_start(&state, &self.spool.log(id)) {
                        Exit::NotStarted(_) if self.launch_failures_left > 0 => {
                            self.launch_failures_left -= 1;
                            self.end_unstarted_run(id, Exit::Returned);
                        }
                        exit => self.end_unstarted_run(id, exit),
                    }
                }
                RunStage::Sent
                    if state == "PENDING" && (reason != "None" || asked - run.since > NO_REASON_TIMEOUT) =>
                {
                    self.park(id, format!("Slurm has it as job {job} ({reason})"));
                }
                // One that Slurm has requeued would find its launch gone.
                RunStage::Taken(at) if is_over || state == "PENDING" => self.end_started_run(id, at, &state),
                _ => {}
            }
        }
        // One that runs finds nothing to take, and ends by itself.
        let strays: Vec<_> =
            jobs.values().filter(|listed| listed.state == "PENDING").map(|listed| listed.job).collect();
        self.may_have_strays |= !strays.is_empty();
        self.to_cancel.extend(strays);
    }

    /// The batch job of a run that had started is over.
    fn end_started_run(&mut self, id: RunId, started: WallTime, state: &str) {
        let (Some(run), Ok(seen)) = (self.runs.get_mut(&id), self.spool.outcome(id)) else { return };
        self.spool.refresh_output_dir();
        if seen.is_none() && run.job_ended_at.get_or_insert_with(Instant::now).elapsed() < OUTCOME_TIMEOUT {
            return;
        }
        let exit = match seen.as_ref().map(|outcome| outcome.exit.clone()) {
            Some(exit) if !exit_cause::may_be_slurms_doing(&exit) => exit,
            _ if run.is_cancelled => Exit::Cancelled,
            exit => exit_cause::after_start(state, &self.spool.log(id), exit),
        };
        self.may_have_strays |= state == "PENDING";
        let outcome = match seen {
            Some(outcome) => Outcome { exit, ..outcome },
            None => keeper::salvage(&self.spool.dirs, id, started, exit),
        };
        self.end(id, outcome);
    }
}
