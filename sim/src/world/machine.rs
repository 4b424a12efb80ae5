//! A machine, and what can be done to it: boot, kill, stop, pause, reboot and restore.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use common::message::StorePosition;
use common::{Now, RunId, SiteId, SiteName, Time};
use scheduler::{Event, JoinDenial, Site, SiteConfig};
use uuid::Uuid;

use super::agent::{AgentEvent, SimulatedAgent};
use super::clock::SkewedClock;
use super::{FakeSigner, Keeper, Observation, Observer, SimulatedStore, TaskFolders, World};
use crate::ms;

/// How long an agent takes to exit once it is told to stop.
const SHUTDOWN_TIME: Duration = ms(50);

/// A machine's settings, and the ways in which it misbehaves.
#[derive(Clone, Debug)]
pub struct MachineSetup {
    pub config: SiteConfig,
    /// The machine is behind NAT, so nobody can dial it, whatever addresses it advertises.
    pub nat: bool,
    pub skew_ppm: i64,
    /// The longest that a write takes.
    pub sync: Duration,
    /// The chance that a command cannot be started.
    pub start_failure_rate: f64,
    /// The chance that the site finds that it cannot run another site's job.
    pub preflight_failures: f64,
    /// The chance that the command of another site's job fails here.
    pub fails_guests: f64,
    /// The longest that other users' jobs hold up a run, if the site is a cluster.
    pub crowding: Duration,
}

/// One simulated machine, with all that outlives its agent.
pub struct Machine {
    pub id: SiteId,
    pub name: SiteName,
    pub setup: MachineSetup,
    /// The site's store, which is `None` until the machine has joined a grid.
    pub disk: Option<SimulatedStore>,
    pub keeper: Keeper,
    /// The files of each task, by job and task index.
    pub folders: BTreeMap<(Uuid, u32), TaskFolders>,
    /// Why the machine was not allowed to join.
    pub denial: Option<JoinDenial>,
    pub(super) clock: SkewedClock,
    pub(super) agent: Option<SimulatedAgent>,
    /// How many times the agent has started, which identifies the current process.
    pub(super) process: u64,
    /// The position that the commit counter will show at the next boot, if the store is an old copy.
    pub(super) behind: Option<StorePosition>,
}

/// How a site finds out that its store is an old copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RollbackEvidence {
    /// The commit counter beside the store still holds the latest position.
    Counter,
    /// The commit counter shows only that the store is a copy.
    Copied,
    /// Nothing on the machine shows it, so only a peer can tell the site.
    Peers,
}

/// Something that is due to happen on a machine, whether or not its agent is running.
pub(super) enum MachineEvent {
    Boot,
    Resume,
    Enrol { admin: usize, secret: [u8; 32] },
    Reap(RunId),
    GiveBack,
    Unpark(RunId),
    ReviveKeeper,
}

impl MachineSetup {
    pub fn cores(cores: u32) -> Self {
        let config = SiteConfig {
            capacity: common::Capacity::cores(cores),
            addresses: vec!["site:7000".into()],
            ..SiteConfig::default()
        };
        Self {
            config,
            nat: false,
            skew_ppm: 0,
            sync: ms(2),
            start_failure_rate: 0.0,
            preflight_failures: 0.0,
            fails_guests: 0.0,
            crowding: Duration::ZERO,
        }
    }

    /// Makes the site a cluster, whose queue outlives the agent.
    pub fn into_cluster(mut self, crowding: Duration) -> Self {
        self.config.capacity.backend = common::BackendCapabilities::SLURM;
        Self { crowding, ..self }
    }
}

impl Machine {
    pub fn site(&self) -> Option<&Site> {
        self.agent.as_ref().map(|agent| &agent.site)
    }

    /// Whether the store is an old copy, and the commit counter still says so.
    pub fn is_behind(&self) -> bool {
        self.behind.is_some()
    }

    /// Whether the agent is up, and not paused.
    pub fn is_awake(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| agent.backlog.is_none())
    }
}

impl<W: Observer> World<W> {
    /// Starts the agent, unless it is up.
    pub fn boot(&mut self, at: usize) {
        let machine = &mut self.machines[at];
        let (None, Some(disk)) = (&machine.agent, &machine.disk) else { return };
        machine.clock.restart(self.now, Time(self.rng.pick(&[0, 1_000_000, 1_000_000_000])));
        machine.process += 1;
        let (now, config) = (machine.clock.read(self.now), machine.setup.config.clone());
        let rows = disk.rows.values().cloned().collect();
        let mut site = Site::restore(now, config, Arc::new(FakeSigner(machine.id)), disk.site, rows);
        if let Some(position) = machine.behind {
            site.handle(now, Event::Behind(position));
        }
        machine.agent = Some(SimulatedAgent::new(site));
        self.note(at, format_args!("boots"));
        self.show(at, Observation::Booted);
        let delay = self.rng.span(ms(50));
        self.later(at, delay, AgentEvent::Attach);
        self.flush(at);
    }

    pub fn boot_after(&mut self, at: usize, delay: Duration) {
        self.plan(at, delay, MachineEvent::Boot);
    }

    /// Kills the agent, as SIGKILL does. A write in flight is either lost or kept whole.
    pub fn kill(&mut self, at: usize) {
        let Some(agent) = self.machines[at].agent.take() else { return };
        self.note(at, format_args!("dies"));
        self.machines[at].keeper.queue.clear();
        if let Some(batch) = agent.writing
            && self.rng.chance(0.5)
        {
            self.commit(at, &batch);
        }
        self.requeue(at, agent.backlog);
    }

    /// Kills the agent once it has carried out this many more effects, and boots it again after `downtime`.
    pub fn kill_after_effects(&mut self, at: usize, effects: u32, downtime: Duration) {
        if let Some(agent) = &mut self.machines[at].agent {
            agent.kill_countdown = Some((effects, downtime));
        }
    }

    /// Stops the agent gracefully, as SIGTERM does.
    pub fn stop(&mut self, at: usize) {
        self.later(at, Duration::ZERO, AgentEvent::Tell(Event::Leave));
        self.later(at, SHUTDOWN_TIME, AgentEvent::Exit);
    }

    /// Freezes the agent for `span`, as SIGSTOP and SIGCONT do. The keeper runs on.
    pub fn pause(&mut self, at: usize, span: Duration) {
        if let Some(agent) = &mut self.machines[at].agent {
            agent.backlog.get_or_insert_default();
            self.note(at, format_args!("pauses"));
            self.plan(at, span, MachineEvent::Resume);
        }
    }

    /// Kills the agent, the keeper and every run. The agent stays down.
    pub fn reboot(&mut self, at: usize) {
        self.kill(at);
        self.note(at, format_args!("loses power"));
        self.machines[at].keeper = Keeper::new(self.rng.uuid());
        self.show(at, Observation::KeeperDied);
    }

    /// Kills the agent and puts an old copy in place of its store. The agent stays down.
    pub fn restore(&mut self, at: usize, copy: SimulatedStore, evidence: RollbackEvidence) {
        self.kill(at);
        self.note(at, format_args!("is restored to {:?}, noticed by {evidence:?}", copy.site.position));
        let machine = &mut self.machines[at];
        machine.behind = match evidence {
            RollbackEvidence::Counter => machine.disk.as_ref().map(|disk| disk.site.position),
            RollbackEvidence::Copied => Some(copy.site.position),
            RollbackEvidence::Peers => None,
        };
        machine.disk = Some(copy);
        self.show(at, Observation::Restored(evidence));
    }

    pub fn set_wall_error(&mut self, at: usize, ms: i64) {
        self.note(at, format_args!("has its wall clock off by {ms} ms"));
        self.machines[at].clock.set_wall_error(ms);
    }

    /// Ends every partition and pause, and brings every agent up.
    pub fn heal(&mut self) {
        self.restore_network();
        for at in 0..self.machines.len() {
            self.handle_machine_event(at, MachineEvent::Resume);
            if let Some(agent) = self.agent(at) {
                agent.kill_countdown = None;
            }
            self.boot(at);
        }
    }

    pub fn clocks(&self, at: usize) -> Now {
        self.machines[at].clock.read(self.now)
    }

    /// Adds a machine that belongs to no grid yet, and returns its number.
    pub fn add_machine(&mut self, name: &str, setup: MachineSetup) -> usize {
        let at = self.machines.len();
        // The first byte of the id is random, to shuffle the sites' ranks. The next two hold the machine's number.
        let mut id = SiteId([self.rng.below(256) as u8; 32]);
        id.0[1..3].copy_from_slice(&(at as u16).to_le_bytes());
        self.machines.push(Machine {
            id,
            name: name.parse().expect("a valid name"),
            clock: SkewedClock::new(setup.skew_ppm),
            setup,
            disk: None,
            keeper: Keeper::new(self.rng.uuid()),
            folders: BTreeMap::new(),
            denial: None,
            agent: None,
            process: 0,
            behind: None,
        });
        let setup = self.machines[at].setup.clone();
        self.note(at, format_args!("is {name}: {setup:?}"));
        at
    }

    pub(super) fn handle_machine_event(&mut self, at: usize, machine_event: MachineEvent) {
        match machine_event {
            MachineEvent::Boot => self.boot(at),
            MachineEvent::Resume => {
                let backlog = self.machines[at].agent.as_mut().and_then(|agent| agent.backlog.take());
                self.requeue(at, backlog);
            }
            MachineEvent::Enrol { admin, secret } => self.enrol(at, admin, secret),
            MachineEvent::Reap(run) => self.reap(at, run),
            MachineEvent::Unpark(run) => self.unpark(at, run, None),
            MachineEvent::GiveBack => self.give_back(at),
            MachineEvent::ReviveKeeper => self.revive_keeper(at),
        }
    }

    fn requeue(&mut self, at: usize, backlog: Option<Vec<super::WorldEvent>>) {
        for event in backlog.unwrap_or_default() {
            self.events.push(self.now, (at, event));
        }
    }
}
