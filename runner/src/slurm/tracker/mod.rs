//! Takes each run from `sbatch` to its outcome, on a thread of its own, with one call to Slurm at a time.

mod calls;
mod progress;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use common::{Exit, Outcome, RunId, WallTime};
use tokio::runtime::Handle;

use self::calls::ListedJob;
use super::spool::RunSpool;
use super::{SlurmCluster, SlurmError};
use crate::{KeeperEvent, KeeperSnapshot, Launch, keeper};

pub(super) enum TrackerInput {
    Start(Box<Launch>),
    Cancel(RunId),
    Withdraw(RunId),
    Forget(RunId),
    Submitted(RunId, Result<u64, SlurmError>),
    /// With the time at which the question was put.
    Listed(Instant, Result<BTreeMap<String, ListedJob>, SlurmError>),
    Cancelled,
}

enum RunStage {
    /// Only in memory: the next agent's snapshot lacks it, and so promises that it will not start.
    Unsent(Box<Launch>),
    Sending(Box<Launch>),
    /// Slurm has it, or may have.
    Sent,
    Taken(WallTime),
    Ended,
}

struct TrackedRun {
    stage: RunStage,
    /// When it came to that stage.
    since: Instant,
    job: Option<u64>,
    is_cancelled: bool,
    /// The last reason for which it was reported as parked.
    parked_reason: String,
    /// The name that its launch has now.
    launch: Option<String>,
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
            parked_reason: String::new(),
            launch: None,
            job_ended_at: None,
        }
    }

    fn enter(&mut self, stage: RunStage) -> RunStage {
        self.since = Instant::now();
        std::mem::replace(&mut self.stage, stage)
    }
}

pub(super) struct BatchJobTracker {
    slurm: Arc<SlurmCluster>,
    spool: RunSpool,
    command: Vec<PathBuf>,
    runs: BTreeMap<RunId, TrackedRun>,
    unsent: VecDeque<RunId>,
    /// Batch jobs to cancel. The next listing makes up for a call that fails.
    to_cancel: BTreeSet<u64>,
    /// Until a listing works again, nothing is submitted.
    is_submit_paused: bool,
    /// How many more batch jobs may fail at launch before their runs do. One sick node must not fail them.
    launch_failures_left: u32,
    /// A batch job that is no run's may be in the queue.
    may_have_strays: bool,
    is_calling: bool,
    next_poll: Instant,
    next_submit: Instant,
    next_spool_scan: Instant,
    /// When something last happened.
    last_activity: Instant,
    events: Vec<KeeperEvent>,
    replies: mpsc::Sender<TrackerInput>,
    runtime: Handle,
}

impl BatchJobTracker {
    pub fn recover(
        slurm: Arc<SlurmCluster>,
        spool: RunSpool,
        replies: mpsc::Sender<TrackerInput>,
    ) -> io::Result<(Self, KeeperSnapshot)> {
        let (mut snapshot, mut runs) = (
            KeeperSnapshot { journal_id: spool.journal_id()?, ..KeeperSnapshot::default() },
            BTreeMap::new(),
        );
        // A listing can miss a file that is renamed meanwhile. That happens once to each, so the second has it.
        let mut all = spool.list()?;
        all.extend(spool.list()?.into_iter().filter(|(_, found)| found.launch.is_some()));
        for (name, found) in all {
            let Some(launch) = &found.launch else {
                spool.remove(&name, None);
                continue;
            };
            let id = spool.run_of(&name, launch)?;
            let stage = if let Some(at) = found.taken {
                snapshot.running.push((id, at));
                RunStage::Taken(at)
            } else if found.is_withdrawn() {
                snapshot.ended.push((id, Outcome::bare(Exit::Returned)));
                RunStage::Ended
            } else {
                snapshot.waiting.push(id);
                RunStage::Sent
            };
            runs.insert(id, TrackedRun { launch: found.launch, ..TrackedRun::new(stage) });
        }
        if runs.is_empty() {
            keeper::tidy(&spool.dirs, [].iter());
        }
        let now = Instant::now();
        let tracker = Self {
            command: spool.batch_command(runs.is_empty())?,
            slurm,
            spool,
            runs,
            unsent: VecDeque::new(),
            to_cancel: BTreeSet::new(),
            is_submit_paused: false,
            launch_failures_left: 0,
            may_have_strays: true,
            is_calling: false,
            next_poll: now,
            next_submit: now,
            next_spool_scan: now,
            last_activity: now,
            events: Vec::new(),
            replies,
            runtime: Handle::current(),
        };
        Ok((tracker, snapshot))
    }

    pub fn run(
        mut self,
        inbox: &mpsc::Receiver<TrackerInput>,
        news: &tokio::sync::mpsc::UnboundedSender<Vec<KeeperEvent>>,
    ) {
        while !news.is_closed() {
            let is_watching =
                self.runs.values().any(|run| matches!(run.stage, RunStage::Sent | RunStage::Taken(_)));
            if is_watching && Instant::now() >= self.next_spool_scan {
                self.scan_spool();
            }
            let due = self
                .call_if_due(is_watching)
                .into_iter()
                .chain(is_watching.then_some(self.next_spool_scan))
                .min();
            if !self.events.is_empty() {
                self.last_activity = Instant::now();
                let _ = news.send(std::mem::take(&mut self.events));
            }
            let first = match due {
                Some(due) => inbox.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
                None => inbox.recv().ok(),
            };
            first.into_iter().chain(inbox.try_iter()).for_each(|input| self.take(input));
        }
    }

    fn take(&mut self, input: TrackerInput) {
        self.is_calling &= !matches!(
            input,
            TrackerInput::Submitted(..) | TrackerInput::Listed(..) | TrackerInput::Cancelled
        );
        if let TrackerInput::Listed(..) = input {
            // From the answer on, so that a slow controller is asked less often.
            self.next_poll = Instant::now() + self.slurm.terms.poll;
        }
        match input {
            TrackerInput::Start(launch) if self.runs.contains_key(&launch.run) => {}
            TrackerInput::Start(launch) => {
                let (id, verdict) = (launch.run, self.slurm.vet(&launch.spec, launch.confinement.is_some()));
                self.runs.insert(id, TrackedRun::new(RunStage::Unsent(launch)));
                match verdict {
                    Ok(()) => self.unsent.push_back(id),
                    Err(cause) => self.end_unstarted_run(id, Exit::NotStarted(cause)),
                }
            }
            TrackerInput::Cancel(id) => {
                self.end_unstarted_run(id, Exit::Cancelled);
                if let Some(run) = self.runs.get_mut(&id).filter(|run| !matches!(run.stage, RunStage::Ended))
                {
                    run.is_cancelled = true;
                    self.to_cancel.extend(run.job);
                }
            }
            TrackerInput::Withdraw(id) => self.end_unstarted_run(id, Exit::Returned),
            TrackerInput::Forget(id) => {
                if let Some(run) = self.runs.remove(&id) {
                    self.spool.remove(&id.to_string(), run.launch.as_deref());
                    keeper::discard(&self.spool.dirs, id);
                }
            }
            TrackerInput::Submitted(id, reply) => self.submitted(id, reply),
            TrackerInput::Listed(asked, Ok(jobs)) => self.reconcile(asked, jobs),
            TrackerInput::Listed(_, Err(error)) => self.pause_submits(error),
            TrackerInput::Cancelled => {}
        }
    }

    fn submitted(&mut self, id: RunId, reply: Result<u64, SlurmError>) {
        let Some(run) = self.runs.get_mut(&id).filter(|run| matches!(run.stage, RunStage::Sending(_))) else {
            return self.to_cancel.extend(reply.ok());
        };
        self.last_activity = Instant::now();
        match (run.enter(RunStage::Sent), reply) {
            (_, Ok(job)) => {
                run.job = Some(job);
                self.to_cancel.extend(run.is_cancelled.then_some(job));
            }
            (_, Err(SlurmError::Refused(cause))) => {
                self.end_unstarted_run(id, Exit::NotStarted(format!("Slurm refused it ({cause})")))
            }
            (
                RunStage::Sending(launch),
                Err(error @ (SlurmError::Unreachable(_) | SlurmError::TemporarilyRefused(_))),
            ) if self.spool.withdraw(id).unwrap_or(false) => {
                run.enter(RunStage::Unsent(launch));
                self.spool.remove(&id.to_string(), None);
                self.unsent.push_front(id);
                self.pause_submits(error);
            }
            // It is never sent again. The queue will show whether Slurm has it.
            (_, Err(error)) => self.pause_submits(error),
        }
    }

    /// Parks the runs that Slurm is not known to have.
    fn pause_submits(&mut self, error: SlurmError) {
        let is_stuck =
            |run: &TrackedRun| matches!(run.stage, RunStage::Unsent(_) | RunStage::Sent) && run.job.is_none();
        let stuck: Vec<_> = self.runs.iter().filter(|(_, run)| is_stuck(run)).map(|(&id, _)| id).collect();
        stuck.into_iter().for_each(|id| self.park(id, error.to_string()));
        self.is_submit_paused = true;
    }

    /// Ends a run, provided that it has not started and now never can.
    fn end_unstarted_run(&mut self, id: RunId, exit: Exit) {
        let Some(run) = self.runs.get(&id) else { return };
        let is_ours = match run.stage {
            RunStage::Unsent(_) => true,
            RunStage::Sending(_) | RunStage::Sent => self.spool.withdraw(id).unwrap_or(false),
            RunStage::Taken(_) | RunStage::Ended => false,
        };
        if is_ours {
            self.may_have_strays = true;
            self.to_cancel.extend(run.job);
            self.end(id, Outcome::bare(exit));
        }
    }

    fn park(&mut self, id: RunId, parked_reason: String) {
        if let Some(run) = self.runs.get_mut(&id).filter(|run| run.parked_reason != parked_reason) {
            run.parked_reason.clone_from(&parked_reason);
            self.events.push(KeeperEvent::Parked(id, parked_reason));
        }
    }

    fn end(&mut self, id: RunId, outcome: Outcome) {
        self.runs.entry(id).and_modify(|run| _ = run.enter(RunStage::Ended));
        self.events.push(KeeperEvent::Ended(id, outcome));
    }
}
