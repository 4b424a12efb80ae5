//! Follows each run from `sbatch` to its outcome, on a thread of its own, with one call to Slurm at a time.

mod calls;
mod progress;
mod recovery;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use common::cause::{StartDelay, StartFailure};
use common::{Exit, Outcome, RunId, WallTime};
use slurm_dialect::replies::squeue::SqueueJob;
use tokio::runtime::Handle;

use super::spool::RunSpool;
use super::{SlurmCluster, SlurmError};
use crate::{KeeperEvent, Launch, keeper};

/// An order from the agent, or the reply to the tracker's own call to Slurm.
pub(super) enum TrackerInput {
    Start(Box<Launch>),
    Cancel(RunId),
    Withdraw(RunId),
    Forget(RunId),
    /// `sbatch` has returned, with the batch job's id.
    Submitted(RunId, Result<u64, SlurmError>),
    /// `squeue`, which was called at that time, has returned this site's batch jobs by their runs' names.
    Listed(Instant, Result<BTreeMap<String, SqueueJob>, SlurmError>),
    /// `scancel` has returned.
    Cancelled,
}

/// How far a run has come.
enum RunStage {
    /// It is only in memory. The next agent's snapshot would lack it, which promises that it will not start.
    Unsent(Box<Launch>),
    /// Its launch is in the spool, and `sbatch` has not yet returned.
    Sending(Box<Launch>),
    /// Slurm has it, or may have.
    Sent,
    /// A node took it at that time.
    Taken(WallTime),
    Ended,
}

/// What the tracker knows about one run.
struct TrackedRun {
    stage: RunStage,
    /// When it came to that stage.
    since: Instant,
    /// Slurm's id for its batch job.
    job: Option<u64>,
    is_cancelled: bool,
    /// The last reason for which it was reported as parked.
    parked_reason: Option<StartDelay>,
    /// The name of its launch file, after the dot, as last seen.
    launch_suffix: Option<String>,
    /// When its batch job was first seen to have ended.
    job_ended_at: Option<Instant>,
}

impl TrackedRun {
    fn new(stage: RunStage) -> Self {
        Self {
            stage,
            since: Instant::now(),
            job: None,
            is_cancelled: false,
            parked_reason: None,
            launch_suffix: None,
            job_ended_at: None,
        }
    }

    /// Returns the stage that the run leaves.
    fn enter(&mut self, stage: RunStage) -> RunStage {
        self.since = Instant::now();
        std::mem::replace(&mut self.stage, stage)
    }

    /// Whether Slurm has, or may have, a batch job for it.
    fn is_with_slurm(&self) -> bool {
        matches!(self.stage, RunStage::Sent | RunStage::Taken(_))
    }
}

/// Submits and cancels batch jobs, and reports their runs' starts and ends as a keeper would.
pub(super) struct BatchJobTracker {
    slurm: Arc<SlurmCluster>,
    spool: RunSpool,
    /// The batch script and its arguments, but for the run's name.
    batch_command: Vec<PathBuf>,
    runs: BTreeMap<RunId, TrackedRun>,
    /// The runs to submit, in order.
    unsent: VecDeque<RunId>,
    /// Batch jobs to cancel. If `scancel` fails, the next listing finds them again.
    to_cancel: BTreeSet<u64>,
    /// Set when a call fails. Nothing is then submitted until a listing works again.
    is_submit_paused: bool,
    /// How many more batch jobs may fail at launch before their runs do. One broken node must not fail them.
    launch_failures_left: u32,
    /// Whether Slurm's queue may hold a batch job of this site's whose run has ended or is unknown.
    may_have_strays: bool,
    /// Whether a call to Slurm is under way.
    is_calling: bool,
    next_poll: Instant,
    next_submit: Instant,
    next_spool_scan: Instant,
    /// When a submit last returned or an event was last reported.
    last_activity: Instant,
    /// Events that are yet to be sent to the agent.
    events: Vec<KeeperEvent>,
    /// Leads to the tracker's own inbox, for the replies to its calls.
    replies: mpsc::Sender<TrackerInput>,
    runtime: Handle,
}

impl BatchJobTracker {
    /// The loop of the tracker's thread. It ends once the agent no longer listens.
    pub fn run(
        mut self,
        inbox: &mpsc::Receiver<TrackerInput>,
        outbox: &tokio::sync::mpsc::UnboundedSender<Vec<KeeperEvent>>,
    ) {
        while !outbox.is_closed() {
            let is_watching = self.runs.values().any(TrackedRun::is_with_slurm);
            if is_watching && Instant::now() >= self.next_spool_scan {
                self.scan_spool();
            }
            let next_call = self.call_if_due(is_watching);
            let next_scan = is_watching.then_some(self.next_spool_scan);
            if !self.events.is_empty() {
                self.last_activity = Instant::now();
                let _ = outbox.send(std::mem::take(&mut self.events));
            }
            let first = match next_call.into_iter().chain(next_scan).min() {
                Some(due) => inbox.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
                None => inbox.recv().ok(),
            };
            for input in first.into_iter().chain(inbox.try_iter()) {
                self.handle(input);
            }
        }
    }

    fn handle(&mut self, input: TrackerInput) {
        match input {
            TrackerInput::Start(launch) => self.enqueue(launch),
            TrackerInput::Cancel(id) => self.cancel(id),
            TrackerInput::Withdraw(id) => self.end_unstarted_run(id, Exit::Returned),
            TrackerInput::Forget(id) => {
                if let Some(run) = self.runs.remove(&id) {
                    self.spool.remove(&id.to_string(), run.launch_suffix.as_deref());
                    keeper::discard(&self.spool.dirs, id);
                }
            }
            TrackerInput::Submitted(id, reply) => {
                self.is_calling = false;
                self.handle_submit_reply(id, reply);
            }
            TrackerInput::Listed(asked, reply) => {
                self.is_calling = false;
                // The interval starts at the reply, so that a slow controller is asked less often.
                self.next_poll = Instant::now() + self.slurm.options.poll;
                match reply {
                    Ok(jobs) => self.reconcile(asked, jobs),
                    Err(error) => self.pause_submits(error),
                }
            }
            TrackerInput::Cancelled => self.is_calling = false,
        }
    }

    fn enqueue(&mut self, launch: Box<Launch>) {
        let id = launch.run;
        if self.runs.contains_key(&id) {
            return;
        }
        let verdict = self.slurm.check_job(&launch.spec, launch.confinement.is_some());
        self.runs.insert(id, TrackedRun::new(RunStage::Unsent(launch)));
        match verdict {
            Ok(()) => self.unsent.push_back(id),
            Err(cause) => self.end_unstarted_run(id, Exit::not_started(cause)),
        }
    }

    fn cancel(&mut self, id: RunId) {
        self.end_unstarted_run(id, Exit::Cancelled);
        if let Some(run) = self.runs.get_mut(&id).filter(|run| !matches!(run.stage, RunStage::Ended)) {
            run.is_cancelled = true;
            self.to_cancel.extend(run.job);
        }
    }

    fn handle_submit_reply(&mut self, id: RunId, reply: Result<u64, SlurmError>) {
        let Some(run) = self.runs.get_mut(&id).filter(|run| matches!(run.stage, RunStage::Sending(_))) else {
            // The run ended while `sbatch` ran.
            if let Ok(job) = reply {
                self.to_cancel.insert(job);
            }
            return;
        };
        self.last_activity = Instant::now();
        match (run.enter(RunStage::Sent), reply) {
            (_, Ok(job)) => {
                run.job = Some(job);
                if run.is_cancelled {
                    self.to_cancel.insert(job);
                }
            }
            (_, Err(SlurmError::Refused(error))) => {
                self.end_unstarted_run(id, Exit::not_started(StartFailure::SlurmRefused { error }))
            }
            // Slurm does not have the job, so the run goes back to the front of the queue.
            (
                RunStage::Sending(launch),
                Err(error @ (SlurmError::Unreachable(_) | SlurmError::TemporarilyRefused(_))),
            ) if self.spool.withdraw(id).unwrap_or(false) => {
                run.enter(RunStage::Unsent(launch));
                self.spool.remove(&id.to_string(), None);
                self.unsent.push_front(id);
                self.pause_submits(error);
            }
            // Slurm may have the job, so the run is never sent again. A listing will show whether it has.
            (_, Err(error)) => self.pause_submits(error),
        }
    }

    /// Stops submitting until a listing works, and parks the runs that Slurm is not known to have.
    fn pause_submits(&mut self, error: SlurmError) {
        let is_stuck =
            |run: &TrackedRun| matches!(run.stage, RunStage::Unsent(_) | RunStage::Sent) && run.job.is_none();
        let stuck: Vec<_> = self.runs.iter().filter(|(_, run)| is_stuck(run)).map(|(&id, _)| id).collect();
        let delay = match error {
            SlurmError::Unreachable(error) | SlurmError::OutcomeUnknown(error) => {
                StartDelay::SlurmUnreachable { error: error.into() }
            }
            SlurmError::TemporarilyRefused(error) => StartDelay::SlurmTakesNoJobs { error: error.into() },
            SlurmError::Refused(error) => StartDelay::SlurmQueryFailed { error: error.into() },
        };
        for id in stuck {
            self.park(id, delay.clone());
        }
        self.is_submit_paused = true;
    }

    /// Ends a run, provided that it has not started and now never can.
    fn end_unstarted_run(&mut self, id: RunId, exit: Exit) {
        let Some(run) = self.runs.get(&id) else { return };
        let will_never_start = match run.stage {
            RunStage::Unsent(_) => true,
            RunStage::Sending(_) | RunStage::Sent => self.spool.withdraw(id).unwrap_or(false),
            RunStage::Taken(_) | RunStage::Ended => false,
        };
        if will_never_start {
            self.may_have_strays = true;
            self.to_cancel.extend(run.job);
            self.end(id, Outcome::bare(exit));
        }
    }

    /// Tells the agent why a run has not started, unless the reason is the same as last time.
    fn park(&mut self, id: RunId, reason: StartDelay) {
        if let Some(run) = self.runs.get_mut(&id).filter(|run| run.parked_reason.as_ref() != Some(&reason)) {
            run.parked_reason = Some(reason.clone());
            self.events.push(KeeperEvent::Parked(id, reason));
        }
    }

    fn end(&mut self, id: RunId, outcome: Outcome) {
        if let Some(run) = self.runs.get_mut(&id) {
            run.enter(RunStage::Ended);
        }
        self.events.push(KeeperEvent::Ended(id, outcome));
    }
}
