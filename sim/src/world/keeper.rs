//! A simulated keeper, which outlives the agent, and starts no run that it remembers.

use std::collections::BTreeMap;
use std::time::Duration;

use common::cause::{EvictionCause, LossCause, StartDelay, StartFailure};
use common::message::Attempt;
use common::{ClusterLoad, Exit, Outcome, Output, ResourceUsage, Resources, RunId, Time, WallTime};
use policy::{QueuedStart, StartQueue};
use scheduler::sharing::GUESTS;
use scheduler::{Event, KeeperState, StartRun};
use uuid::Uuid;

use super::agent::AgentEvent;
use super::machine::MachineEvent;
use super::{Observation, Observer, SimulatedJob, World, printed_by};
use crate::ms;

/// The runs of one simulated machine.
pub struct Keeper {
    journal_id: Uuid,
    alive: bool,
    running: BTreeMap<RunId, SimulatedRun>,
    ended: BTreeMap<RunId, Outcome>,
    /// Starts that wait for room. They go with the agent that sent them.
    pub(super) queue: StartQueue<StartRun, Time>,
    /// Starts that wait in a cluster's queue, or for their inputs. They outlive the agent.
    parked: BTreeMap<RunId, StartRun>,
}

/// A run that has started, with the exit and the output that it will have.
struct SimulatedRun {
    job: Uuid,
    attempt: Attempt,
    size: Resources,
    gpus: Vec<u32>,
    started: (Time, WallTime),
    due: Time,
    /// The time that it has left, while it is suspended.
    suspended_with: Option<Duration>,
    queue: Option<&'static str>,
    exit: Exit,
    output: Output,
}

impl SimulatedRun {
    fn holds(&self) -> Resources {
        if self.suspended_with.is_some() { self.size.without_cores() } else { self.size }
    }
}

impl Keeper {
    pub(super) fn new(journal_id: Uuid) -> Self {
        Self {
            journal_id,
            alive: true,
            running: BTreeMap::new(),
            ended: BTreeMap::new(),
            queue: StartQueue::default(),
            parked: BTreeMap::new(),
        }
    }

    /// The resources and GPUs that running tasks hold. A run that has been told to stop no longer counts.
    pub fn held(&self) -> (Resources, Vec<u32>) {
        let live = || self.running.values().filter(|process| process.exit != Exit::Cancelled);
        let size = live().fold(Resources::default(), |sum, process| sum + process.holds());
        (size, live().flat_map(|process| process.gpus.clone()).collect())
    }

    /// The queue that each running task asked for, or that of guests, and its cores.
    pub fn at_work(&self) -> impl Iterator<Item = (Option<&'static str>, u32)> {
        let live = self.running.values().filter(|process| process.exit != Exit::Cancelled);
        live.map(|process| (process.queue, process.holds().cores))
    }

    pub fn remembered(&self) -> impl Iterator<Item = RunId> + '_ {
        self.running.keys().chain(self.ended.keys()).chain(self.parked.keys()).copied()
    }
}

impl<W: Observer> World<W> {
    /// Kills a machine's keeper. Its successor comes after `downtime`, and finds the runs lost.
    pub fn kill_keeper(&mut self, at: usize, downtime: Duration) {
        self.note(at, format_args!("loses its keeper"));
        self.show(at, Observation::KeeperDied);
        // What it had not yet said dies with it.
        if let Some(agent) = self.agent(at).filter(|agent| agent.attached) {
            agent.from_keeper.clear();
            self.report(at, Event::KeeperDown);
        }
        if let Some(agent) = self.agent(at) {
            agent.attached = false;
        }
        let keeper = &mut self.machines[at].keeper;
        keeper.alive = false;
        keeper.queue.clear();
        let lost = Outcome::bare(Exit::lost(LossCause::KeeperDied));
        keeper.ended.extend(std::mem::take(&mut keeper.running).into_keys().map(|run| (run, lost.clone())));
        self.plan(at, downtime, MachineEvent::ReviveKeeper);
    }

    pub(super) fn revive_keeper(&mut self, at: usize) {
        self.machines[at].keeper.alive = true;
        self.later(at, Duration::ZERO, AgentEvent::Attach);
    }

    pub(super) fn attach(&mut self, at: usize) {
        // The agent hears of the last keeper's death before it looks for another.
        while self.agent(at).is_some_and(|agent| !agent.from_keeper.is_empty()) {
            self.take_step(at, AgentEvent::HearKeeper);
        }
        let machine = &mut self.machines[at];
        let keeper = &machine.keeper;
        let Some(agent) = machine.agent.as_mut().filter(|agent| keeper.alive && !agent.attached) else {
            return;
        };
        agent.attached = true;
        let state = KeeperState {
            journal_id: keeper.journal_id,
            older: Vec::new(),
            waiting: keeper.parked.keys().copied().collect(),
            running: keeper.running.iter().map(|(&run, process)| (run, process.started.1)).collect(),
            ended: keeper.ended.iter().map(|(&run, outcome)| (run, outcome.clone())).collect(),
        };
        let (parked, setup) = (state.waiting.clone(), &machine.setup);
        let (cores, wait) = (setup.config.capacity.resources.cores.into(), Some(setup.crowding / 4));
        let cluster =
            setup.config.capacity.backend.is_share.then_some(ClusterLoad { cores, demand: 3 * cores, wait });
        self.tell(at, Event::KeeperUp(state));
        if let Some(cluster) = cluster {
            self.report(at, Event::Cluster(cluster));
        }
        for run in parked {
            self.report(at, Event::Parked(run, behind_other_users()));
        }
    }

    pub(super) fn start_run(&mut self, at: usize, start: StartRun) {
        let (now, run, patience) = (self.now, start.run, start.patience);
        let crowding = self.machines[at].setup.crowding;
        let guests_work = self.work.get(&start.spec.uuid).filter(|_| run.origin != self.id(at));
        let fetch_time = guests_work.map_or(Duration::ZERO, |work| work.fetch_time);
        let Some(keeper) = self.attached_keeper(at) else { return };
        if keeper.queue.contains(run) || keeper.remembered().any(|known| known == run) {
            return;
        } else if !fetch_time.is_zero() {
            keeper.parked.insert(run, start);
            return self.plan(at, fetch_time, MachineEvent::Unpark(run));
        } else if !crowding.is_zero() {
            keeper.parked.insert(run, start);
            let wait = crowding / 2 + self.rng.up_to(crowding / 2);
            self.plan(at, wait, MachineEvent::Unpark(run));
            return self.report(at, Event::Parked(run, behind_other_users()));
        }
        keeper.queue.push_back(QueuedStart {
            run,
            size: start.spec.requirements.resources,
            room: Some(start.room),
            give_back_at: patience.map(|patience| now + patience),
            paused_until: None,
            request: start,
        });
        if let Some(patience) = patience {
            self.plan(at, patience, MachineEvent::GiveBack);
        }
        self.start_queued(at);
    }

    pub(super) fn withdraw_run(&mut self, at: usize, run: RunId) {
        if self.attached_keeper(at).is_some() {
            self.unpark(at, run, Some(Exit::Returned));
        }
    }

    /// Starts a parked run, or ends it with `exit`.
    pub(super) fn unpark(&mut self, at: usize, run: RunId, exit: Option<Exit>) {
        let Keeper { parked, running, .. } = &mut self.machines[at].keeper;
        let Some(start) = parked.remove(&run) else { return };
        let used =
            running.values().fold(start.spec.requirements.resources, |sum, process| sum + process.holds());
        let gpus_are_free =
            running.values().all(|process| process.gpus.iter().all(|gpu| !start.gpus.contains(gpu)));
        match exit {
            Some(exit) => self.end_unstarted(at, start, exit),
            None if start.room.covers(used) && gpus_are_free => self.spawn(at, start),
            None => {
                parked.insert(run, start);
                self.plan(at, ms(100), MachineEvent::Unpark(run));
            }
        }
    }

    pub(super) fn give_back(&mut self, at: usize) {
        for overdue in self.machines[at].keeper.queue.advance(self.now) {
            self.end_unstarted(at, overdue.request, Exit::Returned);
        }
        self.start_queued(at);
    }

    fn end_unstarted(&mut self, at: usize, start: StartRun, exit: Exit) {
        self.end_run(at, start.run, (start.spec.uuid, start.attempt), Outcome::bare(exit));
    }

    fn start_queued(&mut self, at: usize) {
        loop {
            let Keeper { queue, running, .. } = &mut self.machines[at].keeper;
            let used = running.values().fold(Resources::default(), |sum, process| sum + process.holds());
            let Some(next) = queue.pop_startable(used, running.is_empty()) else { return };
            self.spawn(at, next.request);
        }
    }

    fn spawn(&mut self, at: usize, StartRun { run, spec, attempt, gpus, .. }: StartRun) {
        let setup = &self.machines[at].setup;
        if self.rng.chance(setup.start_failure_rate) {
            let outcome =
                Outcome::bare(Exit::not_started(StartFailure::System { error: "fork failed".into() }));
            return self.end_run(at, run, (spec.uuid, attempt), outcome);
        }
        let work = self.work.get(&spec.uuid).cloned().unwrap_or_else(SimulatedJob::default);
        let fails =
            self.rng.chance(work.fails) || run.origin != self.id(at) && self.rng.chance(setup.fails_guests);
        let length = if attempt.index > work.stalls_after {
            crate::secs(10)
        } else {
            work.length + self.rng.up_to(work.spread)
        };
        let wall = self.clocks(at).wall;
        let process = SimulatedRun {
            job: spec.uuid,
            attempt,
            size: spec.requirements.resources,
            gpus,
            started: (self.now, wall),
            due: self.now + length,
            suspended_with: None,
            queue: if run.origin == self.id(at) { work.queue } else { Some(GUESTS) },
            exit: if work.fills_disk && run.origin != self.id(at) {
                Exit::Evicted(EvictionCause::DiskShare)
            } else {
                Exit::Code(fails.into())
            },
            output: if work.spooled && self.rng.chance(0.9) {
                Output::Spooled { files: self.rng.chance(0.8), lengths: [0, 0] }
            } else {
                printed_by(run.ticket)
            },
        };
        self.machines[at].keeper.running.insert(run, process);
        self.show(at, Observation::Started(run, &spec, attempt));
        self.report(at, Event::Started(run, wall));
        self.plan(at, length, MachineEvent::Reap(run));
    }

    pub(super) fn stop_run(&mut self, at: usize, run: RunId) {
        let (now, delay) = (self.now, self.rng.span(ms(100)));
        if let Some(process) = self.attached_keeper(at).and_then(|keeper| keeper.running.get_mut(&run)) {
            process.exit = Exit::Cancelled;
            process.due = process.due.min(now + delay);
            self.plan(at, delay, MachineEvent::Reap(run));
        }
        if let Some(queued) = self.machines[at].keeper.queue.remove(run) {
            self.end_unstarted(at, queued.request, Exit::Cancelled);
        }
        self.start_queued(at);
        if self.attached_keeper(at).is_some() {
            self.unpark(at, run, Some(Exit::Cancelled));
        }
    }

    pub(super) fn suspend_run(&mut self, at: usize, run: RunId, is_suspended: bool) {
        let now = self.now;
        let process = self.attached_keeper(at).and_then(|keeper| keeper.running.get_mut(&run));
        let Some(process) =
            process.filter(|it| it.exit != Exit::Cancelled && it.suspended_with.is_some() != is_suspended)
        else {
            return;
        };
        match process.suspended_with.take() {
            Some(left) => {
                process.due = now + left;
                self.plan(at, left, MachineEvent::Reap(run));
            }
            None => {
                process.suspended_with = Some(process.due - now);
                process.due = Time(u64::MAX);
                self.show(at, Observation::Suspended);
            }
        }
        self.start_queued(at);
    }

    pub(super) fn forget_run(&mut self, at: usize, run: RunId) {
        if let Some(keeper) = self.attached_keeper(at) {
            keeper.ended.remove(&run);
            keeper.parked.remove(&run);
        }
    }

    pub(super) fn reap(&mut self, at: usize, run: RunId) {
        let due = self.machines[at]
            .keeper
            .running
            .extract_if(run..=run, |_, process| process.due <= self.now)
            .next();
        let Some((_, SimulatedRun { job, attempt, started, exit, output, .. })) = due else { return };
        let (elapsed, rate) = (self.now - started.0, self.work.get(&job).map_or(0, |work| work.disk_rate));
        let usage = ResourceUsage {
            elapsed,
            disk_bytes: (elapsed.as_secs_f64() * rate as f64) as u64,
            ..ResourceUsage::default()
        };
        self.end_run(
            at,
            run,
            (job, attempt),
            Outcome { started: Some(started.1), usage, output, ..Outcome::bare(exit) },
        );
        self.start_queued(at);
    }

    fn end_run(&mut self, at: usize, run: RunId, (job, attempt): (Uuid, Attempt), outcome: Outcome) {
        self.machines[at].keeper.ended.insert(run, outcome.clone());
        self.show(at, Observation::Ended(run, job, attempt, &outcome));
        self.report(at, Event::Ended(run, outcome));
    }

    fn attached_keeper(&mut self, at: usize) -> Option<&mut Keeper> {
        let machine = &mut self.machines[at];
        machine.agent.as_ref().is_some_and(|agent| agent.attached).then_some(&mut machine.keeper)
    }

    /// Sends an event to the agent. Events come late, but in order.
    fn report(&mut self, at: usize, event: Event) {
        if let Some(agent) = self.agent(at).filter(|agent| agent.attached) {
            agent.from_keeper.push_back(event);
            let delay = self.rng.span(ms(5));
            self.later(at, delay, AgentEvent::HearKeeper);
        }
    }
}

/// Why a simulated cluster keeps a run waiting.
fn behind_other_users() -> StartDelay {
    StartDelay::SlurmQueue { job: 0, reason: "Priority".into() }
}
