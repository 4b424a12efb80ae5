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

use self::calls::Listed;
use super::papers::Papers;
use super::{Slurm, Trouble};
use crate::{KeeperEvent, KeeperSnapshot, Launch, keeper};

pub(super) enum Input {
    Start(Box<Launch>),
    Cancel(RunId),
    Withdraw(RunId),
    Forget(RunId),
    Submitted(RunId, Result<u64, Trouble>),
    /// With the time at which the question was put.
    Listed(Instant, Result<BTreeMap<String, Listed>, Trouble>),
    Cancelled,
}

enum Stage {
    /// Only in memory: the next agent's snapshot lacks it, and so promises that it will not start.
    Unsent(Box<Launch>),
    Sending(Box<Launch>),
    /// Slurm has it, or may have.
    Sent,
    Taken(WallTime),
    Ended,
}

struct Run {
    stage: Stage,
    /// When it came to that stage.
    since: Instant,
    job: Option<u64>,
    is_cancelled: bool,
    /// The last reason for which it was reported as parked.
    why: String,
    /// The name that its launch has now.
    launch: Option<String>,
    /// When its batch job was first seen to have ended.
    over: Option<Instant>,
}

impl Run {
    fn new(stage: Stage) -> Self {
        Self {
            stage,
            since: Instant::now(),
            job: None,
            is_cancelled: false,
            why: String::new(),
            launch: None,
            over: None,
        }
    }

    fn enter(&mut self, stage: Stage) -> Stage {
        self.since = Instant::now();
        std::mem::replace(&mut self.stage, stage)
    }
}

pub(super) struct Shepherd {
    slurm: Arc<Slurm>,
    papers: Papers,
    command: Vec<PathBuf>,
    runs: BTreeMap<RunId, Run>,
    unsent: VecDeque<RunId>,
    /// Batch jobs to cancel. The next listing makes up for a call that fails.
    doomed: BTreeSet<u64>,
    /// Until a listing works again, nothing is submitted.
    is_held_up: bool,
    /// How many more batch jobs may fail at launch before their runs do. One sick node must not fail them.
    lenience: u32,
    /// A batch job that is no run's may be in the queue.
    may_have_strays: bool,
    is_calling: bool,
    next_poll: Instant,
    next_submit: Instant,
    next_glance: Instant,
    /// When something last happened.
    stirred: Instant,
    events: Vec<KeeperEvent>,
    replies: mpsc::Sender<Input>,
    runtime: Handle,
}

impl Shepherd {
    pub fn recover(
        slurm: Arc<Slurm>,
        papers: Papers,
        replies: mpsc::Sender<Input>,
    ) -> io::Result<(Self, KeeperSnapshot)> {
        let (mut snapshot, mut runs) = (
            KeeperSnapshot { journal_id: papers.journal_id()?, ..KeeperSnapshot::default() },
            BTreeMap::new(),
        );
        // A listing can miss a file that is renamed meanwhile. That happens once to each, so the second has it.
        let mut all = papers.list()?;
        all.extend(papers.list()?.into_iter().filter(|(_, found)| found.launch.is_some()));
        for (name, found) in all {
            let Some(launch) = &found.launch else {
                papers.remove(&name, None);
                continue;
            };
            let id = papers.run_of(&name, launch)?;
            let stage = if let Some(at) = found.taken {
                snapshot.running.push((id, at));
                Stage::Taken(at)
            } else if found.is_withdrawn() {
                snapshot.ended.push((id, Outcome::bare(Exit::Returned)));
                Stage::Ended
            } else {
                snapshot.waiting.push(id);
                Stage::Sent
            };
            runs.insert(id, Run { launch: found.launch, ..Run::new(stage) });
        }
        if runs.is_empty() {
            keeper::tidy(&papers.dirs, [].iter());
        }
        let now = Instant::now();
        let shepherd = Self {
            command: papers.batch_command(runs.is_empty())?,
            slurm,
            papers,
            runs,
            unsent: VecDeque::new(),
            doomed: BTreeSet::new(),
            is_held_up: false,
            lenience: 0,
            may_have_strays: true,
            is_calling: false,
            next_poll: now,
            next_submit: now,
            next_glance: now,
            stirred: now,
            events: Vec::new(),
            replies,
            runtime: Handle::current(),
        };
        Ok((shepherd, snapshot))
    }

    pub fn work(
        mut self,
        inbox: &mpsc::Receiver<Input>,
        news: &tokio::sync::mpsc::UnboundedSender<Vec<KeeperEvent>>,
    ) {
        while !news.is_closed() {
            let is_watching =
                self.runs.values().any(|run| matches!(run.stage, Stage::Sent | Stage::Taken(_)));
            if is_watching && Instant::now() >= self.next_glance {
                self.glance();
            }
            let due = self
                .call_if_due(is_watching)
                .into_iter()
                .chain(is_watching.then_some(self.next_glance))
                .min();
            if !self.events.is_empty() {
                self.stirred = Instant::now();
                let _ = news.send(std::mem::take(&mut self.events));
            }
            let first = match due {
                Some(due) => inbox.recv_timeout(due.saturating_duration_since(Instant::now())).ok(),
                None => inbox.recv().ok(),
            };
            first.into_iter().chain(inbox.try_iter()).for_each(|input| self.take(input));
        }
    }

    fn take(&mut self, input: Input) {
        self.is_calling &= !matches!(input, Input::Submitted(..) | Input::Listed(..) | Input::Cancelled);
        if let Input::Listed(..) = input {
            // From the answer on, so that a slow controller is asked less often.
            self.next_poll = Instant::now() + self.slurm.terms.poll;
        }
        match input {
            Input::Start(launch) if self.runs.contains_key(&launch.run) => {}
            Input::Start(launch) => {
                let (id, verdict) = (launch.run, self.slurm.vet(&launch.spec, launch.confinement.is_some()));
                self.runs.insert(id, Run::new(Stage::Unsent(launch)));
                match verdict {
                    Ok(()) => self.unsent.push_back(id),
                    Err(cause) => self.give_up(id, Exit::NotStarted(cause)),
                }
            }
            Input::Cancel(id) => {
                self.give_up(id, Exit::Cancelled);
                if let Some(run) = self.runs.get_mut(&id).filter(|run| !matches!(run.stage, Stage::Ended)) {
                    run.is_cancelled = true;
                    self.doomed.extend(run.job);
                }
            }
            Input::Withdraw(id) => self.give_up(id, Exit::Returned),
            Input::Forget(id) => {
                if let Some(run) = self.runs.remove(&id) {
                    self.papers.remove(&id.to_string(), run.launch.as_deref());
                    keeper::discard(&self.papers.dirs, id);
                }
            }
            Input::Submitted(id, reply) => self.submitted(id, reply),
            Input::Listed(asked, Ok(jobs)) => self.reconcile(asked, jobs),
            Input::Listed(_, Err(trouble)) => self.hold_up(trouble),
            Input::Cancelled => {}
        }
    }

    fn submitted(&mut self, id: RunId, reply: Result<u64, Trouble>) {
        let Some(run) = self.runs.get_mut(&id).filter(|run| matches!(run.stage, Stage::Sending(_))) else {
            return self.doomed.extend(reply.ok());
        };
        self.stirred = Instant::now();
        match (run.enter(Stage::Sent), reply) {
            (_, Ok(job)) => {
                run.job = Some(job);
                self.doomed.extend(run.is_cancelled.then_some(job));
            }
            (_, Err(Trouble::Refused(cause))) => {
                self.give_up(id, Exit::NotStarted(format!("Slurm refused it ({cause})")))
            }
            (Stage::Sending(launch), Err(trouble @ (Trouble::Unreached(_) | Trouble::Declined(_))))
                if self.papers.withdraw(id).unwrap_or(false) =>
            {
                run.enter(Stage::Unsent(launch));
                self.papers.remove(&id.to_string(), None);
                self.unsent.push_front(id);
                self.hold_up(trouble);
            }
            // It is never sent again. The queue will show whether Slurm has it.
            (_, Err(trouble)) => self.hold_up(trouble),
        }
    }

    /// Parks the runs that Slurm is not known to have.
    fn hold_up(&mut self, trouble: Trouble) {
        let is_stuck = |run: &Run| matches!(run.stage, Stage::Unsent(_) | Stage::Sent) && run.job.is_none();
        let stuck: Vec<_> = self.runs.iter().filter(|(_, run)| is_stuck(run)).map(|(&id, _)| id).collect();
        stuck.into_iter().for_each(|id| self.park(id, trouble.to_string()));
        self.is_held_up = true;
    }

    /// Ends a run, provided that it has not started and now never can.
    fn give_up(&mut self, id: RunId, exit: Exit) {
        let Some(run) = self.runs.get(&id) else { return };
        let is_ours = match run.stage {
            Stage::Unsent(_) => true,
            Stage::Sending(_) | Stage::Sent => self.papers.withdraw(id).unwrap_or(false),
            Stage::Taken(_) | Stage::Ended => false,
        };
        if is_ours {
            self.may_have_strays = true;
            self.doomed.extend(run.job);
            self.end(id, Outcome::bare(exit));
        }
    }

    fn park(&mut self, id: RunId, why: String) {
        if let Some(run) = self.runs.get_mut(&id).filter(|run| run.why != why) {
            run.why.clone_from(&why);
            self.events.push(KeeperEvent::Parked(id, why));
        }
    }

    fn end(&mut self, id: RunId, outcome: Outcome) {
        self.runs.entry(id).and_modify(|run| _ = run.enter(Stage::Ended));
        self.events.push(KeeperEvent::Ended(id, outcome));
    }
}
