//! Simulated machines and the network between them, driven by one queue of events. Sites are numbered from 0.

mod agent;
mod clock;
mod disk;
mod event_queue;
mod fake_signer;
mod keeper;
mod machine;
mod network;
mod results;
mod rng;
mod simulated_job;
mod user_actions;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use common::message::{Attempt, Message};
use common::{JobNo, JobSpec, Outcome, RunId, SiteId, Time};
use scheduler::{Job, Site, WriteBatch};
use uuid::Uuid;

pub use disk::SimulatedStore;
pub use fake_signer::FakeSigner;
pub use keeper::Keeper;
pub use machine::{Machine, MachineSetup, RollbackEvidence};
pub use network::NetworkConditions;
pub use results::{TaskFolders, printed_by};
pub use rng::SeededRng;
pub use simulated_job::SimulatedJob;

pub(crate) use event_queue::EventQueue;

/// More pending events than this for each machine means that messages are multiplying without end.
const MAX_EVENTS_PER_MACHINE: usize = 10_000;

/// A whole simulated grid, and the [`Observer`] that watches it.
pub struct World<W> {
    pub observer: W,
    pub rng: SeededRng,
    pub conditions: NetworkConditions,
    pub trace: EventTrace,
    now: Time,
    events: EventQueue<(usize, WorldEvent)>,
    machines: Vec<Machine>,
    network: network::Network,
    /// What each job's command does when it runs.
    work: BTreeMap<Uuid, SimulatedJob>,
}

/// Is told of all that could be seen from outside the agents, at the moment when it happens.
pub trait Observer {
    fn observe(&mut self, machine: &Machine, observation: Observation<'_>);
}

/// Something that happened at one machine.
pub enum Observation<'a> {
    Booted,
    Wrote(&'a WriteBatch),
    Sent(SiteId, &'a Message),
    /// The site has just handled this message.
    Received(SiteId, &'a Message),
    Submitted(&'a Job),
    Acknowledged(JobNo, Uuid),
    Cancelled(JobNo),
    Retried(Uuid, Option<u32>),
    Started(RunId, &'a JobSpec, Attempt),
    Ended(RunId, Uuid, Attempt, &'a Outcome),
    Suspended,
    /// The owner has asked for this guest's output and files to be deleted.
    Cleared(RunId),
    KeeperDied,
    Restored(RollbackEvidence),
}

/// What becomes of the lines that describe each step of a run.
pub enum EventTrace {
    Off,
    Print,
    Keep(Vec<String>),
}

/// Anything that is due to happen at one machine.
enum WorldEvent {
    Machine(machine::MachineEvent),
    /// An event for the agent process with this number. It is dropped if that process has died.
    Agent(u64, agent::AgentEvent),
    Packet(network::Packet),
}

impl<W: Observer> World<W> {
    pub fn new(seed: u64, observer: W) -> Self {
        Self {
            observer,
            rng: SeededRng::new(seed),
            conditions: NetworkConditions::default(),
            trace: EventTrace::Off,
            now: Time(0),
            events: EventQueue::default(),
            machines: Vec::new(),
            network: network::Network::default(),
            work: BTreeMap::new(),
        }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn machines(&self) -> &[Machine] {
        &self.machines
    }

    pub fn id(&self, at: usize) -> SiteId {
        self.machines[at].id
    }

    pub fn index_of(&self, site: SiteId) -> Option<usize> {
        let at = usize::from(u16::from_le_bytes([site.0[1], site.0[2]]));
        self.machines.get(at).filter(|machine| machine.id == site).map(|_| at)
    }

    /// Returns a machine's scheduler. Panics if its agent is down.
    pub fn site(&self, at: usize) -> &Site {
        self.machines[at].site().expect("the agent is up")
    }

    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        while self.step(end) {}
    }

    /// Returns how long it took for `done` to hold, unless `limit` passed first.
    pub fn run_until(&mut self, limit: Duration, mut done: impl FnMut(&Self) -> bool) -> Option<Duration> {
        let start = self.now;
        while !done(self) {
            if !self.step(start + limit) {
                return None;
            }
        }
        Some(self.now - start)
    }

    /// Adds a line to the trace.
    pub fn note(&mut self, at: usize, what: fmt::Arguments<'_>) {
        let line = || format!("{:10.6} {:?} {what}", self.now.0 as f64 / 1e6, self.machines[at].id);
        match &mut self.trace {
            EventTrace::Off => {}
            EventTrace::Print => eprintln!("{}", line()),
            EventTrace::Keep(lines) => lines.push(line()),
        }
    }

    fn step(&mut self, end: Time) -> bool {
        let Some((time, (at, event))) = self.events.pop(end) else {
            self.now = end;
            return false;
        };
        self.now = time;
        assert!(self.events.len() < MAX_EVENTS_PER_MACHINE * self.machines.len(), "a storm of messages");
        let machine = &mut self.machines[at];
        let backlog = machine.agent.as_mut().and_then(|agent| agent.backlog.as_mut());
        match (event, backlog) {
            (WorldEvent::Machine(machine_event), _) => self.handle_machine_event(at, machine_event),
            (event, Some(backlog)) => backlog.push(event),
            (WorldEvent::Packet(packet), None) => self.arrive(at, packet),
            (WorldEvent::Agent(process, step), None) => {
                if machine.agent.is_some() && machine.process == process {
                    self.take_step(at, step);
                }
            }
        }
        true
    }

    /// Schedules an event for the machine's current agent process.
    fn later(&mut self, at: usize, delay: Duration, step: agent::AgentEvent) {
        self.events.push(self.now + delay, (at, WorldEvent::Agent(self.machines[at].process, step)));
    }

    /// Schedules an event for the machine itself.
    fn plan(&mut self, at: usize, delay: Duration, machine_event: machine::MachineEvent) {
        self.events.push(self.now + delay, (at, WorldEvent::Machine(machine_event)));
    }

    /// Tells the observer what has happened.
    fn show(&mut self, at: usize, observation: Observation<'_>) {
        self.observer.observe(&self.machines[at], observation);
    }
}
