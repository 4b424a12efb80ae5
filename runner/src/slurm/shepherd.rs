//! Takes each run from `sbatch` to its outcome, on a thread of its own, with one call to Slurm at a time.
//!
//! Starts and ordinary ends show in the papers, and cost Slurm nothing. One `squeue` for all runs finds the rest.

mod calls;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use common::{Exit, Outcome, RunId, Wall};
use tokio::runtime::Handle;

use self::calls::Listed;
use super::papers::Papers;
use super::{Slurm, Trouble, ending};
use crate::{Event, Launch, Snapshot, keeper};

/// The least time between two listings of the papers, and what each run adds to it.
const GLANCE: Duration = Duration::from_millis(100);
const GLANCE_PER_RUN: Duration = Duration::from_millis(2);
/// While no job can be about to start or end soon, listings slow down to this.
const SLOW_GLANCE: Duration = Duration::from_secs(1);
/// How long a submit whose reply was lost may take to show in the queue.
const SETTLING: Duration = Duration::from_secs(30);
/// How long an outcome may take to show on a shared file system, once its job has ended.
const LAG: Duration = Duration::from_secs(3);
/// A job that Slurm has not looked at for so long counts as held up.
const UNSEEN: Duration = Duration::from_secs(5);

/// Failed launches in a row that are put down to a node, once a launch has worked.
const LENIENCE: u32 = 100;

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
    Taken(Wall),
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
    events: Vec<Event>,
    replies: mpsc::Sender<Input>,
    runtime: Handle,
}

impl Shepherd {
    pub fn recover(
        slurm: Arc<Slurm>,
        papers: Papers,
        replies: mpsc::Sender<Input>,
    ) -> io::Result<(Self, Snapshot)> {
        let (mut snapshot, mut runs) =
            (Snapshot { lineage: papers.lineage()?, ..Snapshot::default() }, BTreeMap::new());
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
        news: &tokio::sync::mpsc::UnboundedSender<Vec<Event>>,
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

    /// Finds the runs that nodes have taken, and those that have ended in a way that needs no word from Slurm.
    fn glance(&mut self) {
        let mut all = self.papers.list().unwrap_or_default();
        // After the listing, so that what a node wrote before its outcome shows too.
        self.papers.refresh_spool();
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let Some(found) = all.remove(&id.to_string()) else { continue };
            let Some((at, run)) = found.taken.zip(self.runs.get_mut(&id)) else { continue };
            if matches!(run.stage, Stage::Sent) {
                run.enter(Stage::Taken(at));
                (run.launch, self.lenience) = (found.launch, LENIENCE);
                self.events.push(Event::Started(id, at));
            }
            let outcome =
                (found.has_exit && matches!(run.stage, Stage::Taken(_))).then(|| self.papers.outcome(id));
            match outcome.and_then(Result::ok).flatten() {
                Some(outcome) if !ending::is_suspect(&outcome.exit) => self.end(id, outcome),
                Some(outcome) if run.is_cancelled => {
                    self.end(id, Outcome { exit: Exit::Cancelled, ..outcome })
                }
                _ => {}
            }
        }
        let pause = (self.stirred.elapsed() / 10).clamp(GLANCE, SLOW_GLANCE);
        self.next_glance = Instant::now() + pause.max(GLANCE_PER_RUN * self.runs.len() as u32);
    }

    fn reconcile(&mut self, asked: Instant, mut jobs: BTreeMap<String, Listed>) {
        self.is_held_up = false;
        self.glance();
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let Some(run) = self.runs.get_mut(&id).filter(|run| !matches!(run.stage, Stage::Ended)) else {
                continue;
            };
            let listed = jobs.remove(&id.to_string());
            // The answer may be older than the run's submit, or its start.
            if run.since >= asked || !matches!(run.stage, Stage::Sent | Stage::Taken(_)) {
                continue;
            }
            run.job = run.job.or(listed.as_ref().map(|listed| listed.job));
            let Listed { job, state, reason } = listed.unwrap_or_default();
            let is_over = state.is_empty() || ending::is_final(&state);
            self.doomed.extend((run.is_cancelled && !is_over).then_some(job));
            match run.stage {
                Stage::Sent if run.job.is_none() && asked - run.since < SETTLING => {}
                Stage::Sent if is_over => {
                    // Its id may be another job's by now.
                    run.job = None;
                    match ending::before_start(&state, &self.papers.log(id)) {
                        Exit::NotStarted(_) if self.lenience > 0 => {
                            self.lenience -= 1;
                            self.give_up(id, Exit::Returned);
                        }
                        exit => self.give_up(id, exit),
                    }
                }
                Stage::Sent if state == "PENDING" && (reason != "None" || asked - run.since > UNSEEN) => {
                    self.park(id, format!("Slurm has it as job {job} ({reason})"));
                }
                // One that Slurm has requeued would find its launch gone.
                Stage::Taken(at) if is_over || state == "PENDING" => self.conclude(id, at, &state),
                _ => {}
            }
        }
        // One that runs finds nothing to take, and ends by itself.
        let strays: Vec<_> =
            jobs.values().filter(|listed| listed.state == "PENDING").map(|listed| listed.job).collect();
        self.may_have_strays |= !strays.is_empty();
        self.doomed.extend(strays);
    }

    /// The batch job of a run that had started is over.
    fn conclude(&mut self, id: RunId, started: Wall, state: &str) {
        let (Some(run), Ok(seen)) = (self.runs.get_mut(&id), self.papers.outcome(id)) else { return };
        self.papers.refresh_spool();
        if seen.is_none() && run.over.get_or_insert_with(Instant::now).elapsed() < LAG {
            return;
        }
        let exit = match seen.as_ref().map(|outcome| outcome.exit.clone()) {
            Some(exit) if !ending::is_suspect(&exit) => exit,
            _ if run.is_cancelled => Exit::Cancelled,
            exit => ending::after_start(state, &self.papers.log(id), exit),
        };
        self.may_have_strays |= state == "PENDING";
        let outcome = match seen {
            Some(outcome) => Outcome { exit, ..outcome },
            None => keeper::salvage(&self.papers.dirs, id, started, exit),
        };
        self.end(id, outcome);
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
            self.events.push(Event::Parked(id, why));
        }
    }

    fn end(&mut self, id: RunId, outcome: Outcome) {
        self.runs.entry(id).and_modify(|run| _ = run.enter(Stage::Ended));
        self.events.push(Event::Ended(id, outcome));
    }
}
