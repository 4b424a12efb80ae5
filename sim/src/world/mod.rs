//! Machines and the network between them, moved by one agenda of events. Sites are numbered from 0.

mod agenda;
mod agent;
mod clock;
mod dice;
mod disk;
mod keeper;
mod machine;
mod net;
mod results;
mod seal;
mod users;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use common::message::{Attempt, Message};
use common::{JobNo, JobSpec, Outcome, RunId, SiteId, Time};
use scheduler::{Job, Site, WriteBatch};
use uuid::Uuid;

pub use dice::Dice;
pub use disk::Disk;
pub use keeper::Keeper;
pub use machine::{Machine, Notice, Setup};
pub use net::Weather;
pub use results::{Folders, printed_by};
pub use seal::Seal;
pub use users::Work;

pub(crate) use agenda::Agenda;

/// More events than this pending for each machine means that messages are breeding.
const FLOOD: usize = 10_000;

pub struct World<W> {
    pub watcher: W,
    pub dice: Dice,
    pub weather: Weather,
    pub trace: Trace,
    now: Time,
    agenda: Agenda<(usize, Happening)>,
    machines: Vec<Machine>,
    net: net::Net,
    /// What each job's command does when it runs.
    work: BTreeMap<Uuid, Work>,
}

/// Sees what an observer outside the agents could, at the moment when it happens.
pub trait Watcher {
    fn see(&mut self, machine: &Machine, sighting: Sighting<'_>);
}

pub enum Sighting<'a> {
    Booted,
    Wrote(&'a WriteBatch),
    Sent(SiteId, &'a Message),
    /// The site has just handled this.
    Received(SiteId, &'a Message),
    Submitted(&'a Job),
    Acknowledged(JobNo, Uuid),
    Cancelled(JobNo),
    Retried(Uuid, Option<u32>),
    Started(RunId, &'a JobSpec, Attempt),
    Ended(Uuid, Attempt, &'a Outcome),
    Suspended,
    KeeperDied,
    Restored(Notice),
}

pub enum Trace {
    Off,
    Print,
    Keep(Vec<String>),
}

enum Happening {
    Machine(machine::Chore),
    /// Void unless the agent is still this process.
    Agent(u64, agent::Step),
    Packet(net::Packet),
}

impl<W: Watcher> World<W> {
    pub fn new(seed: u64, watcher: W) -> Self {
        Self {
            watcher,
            dice: Dice::new(seed),
            weather: Weather::default(),
            trace: Trace::Off,
            now: Time(0),
            agenda: Agenda::default(),
            machines: Vec::new(),
            net: net::Net::default(),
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

    /// Panics if its agent is down.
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

    pub fn note(&mut self, at: usize, what: fmt::Arguments<'_>) {
        let line = || format!("{:10.6} {:?} {what}", self.now.0 as f64 / 1e6, self.machines[at].id);
        match &mut self.trace {
            Trace::Off => {}
            Trace::Print => eprintln!("{}", line()),
            Trace::Keep(lines) => lines.push(line()),
        }
    }

    fn step(&mut self, end: Time) -> bool {
        let Some((time, (at, happening))) = self.agenda.pop(end) else {
            self.now = end;
            return false;
        };
        self.now = time;
        assert!(self.agenda.len() < FLOOD * self.machines.len(), "a storm of messages");
        let machine = &mut self.machines[at];
        let backlog = machine.agent.as_mut().and_then(|agent| agent.backlog.as_mut());
        match (happening, backlog) {
            (Happening::Machine(chore), _) => self.do_chore(at, chore),
            (happening, Some(backlog)) => backlog.push(happening),
            (Happening::Packet(packet), None) => self.arrive(at, packet),
            (Happening::Agent(process, step), None) => {
                if machine.agent.is_some() && machine.process == process {
                    self.take_step(at, step);
                }
            }
        }
        true
    }

    fn later(&mut self, at: usize, delay: Duration, step: agent::Step) {
        self.agenda.push(self.now + delay, (at, Happening::Agent(self.machines[at].process, step)));
    }

    fn plan(&mut self, at: usize, delay: Duration, chore: machine::Chore) {
        self.agenda.push(self.now + delay, (at, Happening::Machine(chore)));
    }

    fn show(&mut self, at: usize, sighting: Sighting<'_>) {
        self.watcher.see(&self.machines[at], sighting);
    }
}
