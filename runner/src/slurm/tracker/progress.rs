//! Learns how far each submitted run has come.
//!
//! Starts and ordinary ends show in the spool, and cost Slurm nothing. One `squeue` for all runs finds the rest.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use common::cause::StartDelay;
use common::{Exit, Outcome, RunId, WallTime};
use slurm_dialect::replies::squeue::SqueueJob;

use super::{BatchJobTracker, RunStage};
use crate::slurm::exit_cause;
use crate::slurm::spool::SpooledRun;
use crate::{KeeperEvent, keeper};

/// The least time between two scans of the spool.
const SCAN_INTERVAL: Duration = Duration::from_millis(100);
/// With many runs, the time between two scans is at least this much for each.
const SCAN_INTERVAL_PER_RUN: Duration = Duration::from_millis(2);
/// While nothing happens, scans slow down to this interval.
const IDLE_SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// How long a submit whose reply was lost may take to show in the queue.
const LOST_SUBMIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an outcome may take to show on a shared file system, once its job has ended.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(3);
/// A job that has been pending for this long is reported as parked, even if Slurm gives no reason.
const NO_REASON_TIMEOUT: Duration = Duration::from_secs(5);
/// Once a launch has worked, this many failures in a row are blamed on a node and not on their runs.
const TOLERATED_LAUNCH_FAILURES: u32 = 100;

impl BatchJobTracker {
    /// Finds the runs that nodes have taken, and those that have ended in a way that needs no word from Slurm.
    pub(super) fn scan_spool(&mut self) {
        let mut all = self.spool.list().unwrap_or_default();
        // This comes after the listing, so that the output that a node wrote before its outcome shows too.
        self.spool.refresh_output_dir();
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            if let Some(found) = all.remove(&id.to_string()) {
                self.update_from_spool(id, found);
            }
        }
        let pause = (self.last_activity.elapsed() / 10).clamp(SCAN_INTERVAL, IDLE_SCAN_INTERVAL);
        self.next_spool_scan = Instant::now() + pause.max(SCAN_INTERVAL_PER_RUN * self.runs.len() as u32);
    }

    /// Brings every run up to date with the batch jobs that `squeue` listed when it was `asked`.
    pub(super) fn reconcile(&mut self, asked: Instant, mut jobs: BTreeMap<String, SqueueJob>) {
        self.is_submit_paused = false;
        self.scan_spool();
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            if self.runs.get(&id).is_some_and(|run| !matches!(run.stage, RunStage::Ended)) {
                self.update_from_queue(id, asked, jobs.remove(&id.to_string()));
            }
        }
        // The jobs that are left have no run. One that has started finds nothing to take, and ends by itself.
        for stray in jobs.values().filter(|job| job.is_pending()) {
            self.may_have_strays = true;
            self.to_cancel.insert(stray.id);
        }
    }

    fn update_from_spool(&mut self, id: RunId, found: SpooledRun) {
        let (Some(at), Some(run)) = (found.taken, self.runs.get_mut(&id)) else { return };
        if matches!(run.stage, RunStage::Sent) {
            run.enter(RunStage::Taken(at));
            run.launch_suffix = found.launch_suffix;
            self.launch_failures_left = TOLERATED_LAUNCH_FAILURES;
            self.events.push(KeeperEvent::Started(id, at));
        }
        if !found.has_exit || !matches!(run.stage, RunStage::Taken(_)) {
            return;
        }
        let Ok(Some(outcome)) = self.spool.outcome(id) else { return };
        if !exit_cause::may_be_slurms_doing(&outcome.exit) {
            self.end(id, outcome);
        } else if run.is_cancelled {
            self.end(id, Outcome { exit: Exit::Cancelled, ..outcome });
        }
    }

    fn update_from_queue(&mut self, id: RunId, asked: Instant, listed: Option<SqueueJob>) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        // The listing may be older than the run's submit, or than its start.
        if run.since >= asked || !run.is_with_slurm() {
            return;
        }
        run.job = run.job.or(listed.as_ref().map(|job| job.id));
        let job = listed.unwrap_or_default();
        if run.is_cancelled && !job.has_ended() {
            self.to_cancel.insert(job.id);
        }
        let waited = asked - run.since;
        match run.stage {
            RunStage::Sent if run.job.is_none() && waited < LOST_SUBMIT_TIMEOUT => {}
            RunStage::Sent if job.has_ended() => {
                // Its id may be another job's by now.
                run.job = None;
                match exit_cause::before_start(&job.state, &self.spool.log(id)) {
                    Exit::NotStarted(_) if self.launch_failures_left > 0 => {
                        self.launch_failures_left -= 1;
                        self.end_unstarted_run(id, Exit::Returned);
                    }
                    exit => self.end_unstarted_run(id, exit),
                }
            }
            RunStage::Sent if job.is_pending() && (job.has_reason() || waited > NO_REASON_TIMEOUT) => {
                self.park(id, StartDelay::SlurmQueue { job: job.id, reason: job.reason.into() });
            }
            // A job that is pending again has been requeued, and would find its launch gone.
            RunStage::Taken(at) if job.has_ended() || job.is_pending() => self.end_started_run(id, at, &job),
            _ => {}
        }
    }

    /// Ends a run that had started, and whose batch job has stopped.
    fn end_started_run(&mut self, id: RunId, started: WallTime, job: &SqueueJob) {
        let (Some(run), Ok(recorded)) = (self.runs.get_mut(&id), self.spool.outcome(id)) else { return };
        self.spool.refresh_output_dir();
        if recorded.is_none() && run.job_ended_at.get_or_insert_with(Instant::now).elapsed() < OUTCOME_TIMEOUT
        {
            return;
        }
        let exit = match recorded.as_ref().map(|outcome| outcome.exit.clone()) {
            Some(exit) if !exit_cause::may_be_slurms_doing(&exit) => exit,
            _ if run.is_cancelled => Exit::Cancelled,
            exit => exit_cause::after_start(&job.state, &self.spool.log(id), exit),
        };
        self.may_have_strays |= job.is_pending();
        let outcome = match recorded {
            Some(outcome) => Outcome { exit, ..outcome },
            None => keeper::salvage(&self.spool.dirs, id, started, exit),
        };
        self.end(id, outcome);
    }
}
