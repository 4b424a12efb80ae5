//! Stands in for the daemon: it feeds events to one [`Site`], commits its writes and carries out its effects.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use common::cause::{StartFailure, UnfitCause};
use common::message::Message;
use common::{JobNo, Now, RosterRecord, Time};
use scheduler::{CollectResults, Effect, Event, LandResults, Site, WriteBatch};
use uuid::Uuid;

use super::network::PeerState;
use super::{Observation, Observer, World, WorldEvent};
use crate::ms;

/// This many ticks in a row that leave the deadline in the past count as a busy loop.
const MAX_IDLE_TICKS: u32 = 8;

/// One agent process. All of this is lost when the agent dies.
pub(super) struct SimulatedAgent {
    pub site: Site,
    /// The batch that is being synced.
    pub writing: Option<WriteBatch>,
    /// The events that have come while the agent is paused. It is `None` if the agent is not paused.
    pub backlog: Option<Vec<WorldEvent>>,
    /// How many more effects the agent carries out before it is killed, and how long it then stays down.
    pub kill_countdown: Option<(u32, Duration)>,
    pub peers: BTreeMap<usize, PeerState>,
    /// Whether the agent has asked a peer to dial it back.
    pub probed: bool,
    /// Whether the agent is connected to its keeper.
    pub attached: bool,
    pub from_keeper: VecDeque<Event>,
    /// The replies that are held back, each with the commit that releases it.
    pub replies: Vec<(u64, PendingReply)>,
    /// The retries that users have asked for. A retry reads the store, so it waits until no write is in flight.
    pub retries: Vec<(JobNo, Option<u32>)>,
    alarm: Option<Time>,
    spins: u32,
}

/// An answer to a user or to a joining site, which may be given only once its rows are durable.
pub(super) enum PendingReply {
    Submitted(JobNo, Uuid),
    Enrolled(usize, Vec<RosterRecord>),
}

/// Something that is due to happen within one agent process.
pub(super) enum AgentEvent {
    Alarm,
    Synced,
    Tell(Event),
    Attach,
    HearKeeper,
    Collect(CollectResults),
    Land(LandResults),
    Dial { peer: usize, since: Time },
    Idle { peer: usize, connection: u64 },
    Exit,
}

impl SimulatedAgent {
    pub fn new(site: Site) -> Self {
        Self {
            site,
            writing: None,
            backlog: None,
            kill_countdown: None,
            peers: BTreeMap::new(),
            probed: false,
            attached: false,
            from_keeper: VecDeque::new(),
            replies: Vec::new(),
            retries: Vec::new(),
            alarm: None,
            spins: 0,
        }
    }
}

impl<W: Observer> World<W> {
    /// Calls into a site, unless it is down or paused, and carries out the effects.
    pub fn call<T>(&mut self, at: usize, call: impl FnOnce(&mut Site, Now) -> T) -> Option<T> {
        let result = self.enter(at, call)?;
        self.flush(at);
        Some(result)
    }

    pub fn tell(&mut self, at: usize, event: Event) {
        self.note(at, format_args!("{event:?}"));
        self.call(at, |site, now| site.handle(now, event));
    }

    /// Gives an event to the current agent process after `delay`, unless that process has died by then.
    pub fn tell_after(&mut self, at: usize, delay: Duration, event: Event) {
        self.later(at, delay, AgentEvent::Tell(event));
    }

    /// Hands a site a message, whatever the state of the network.
    pub fn deliver(&mut self, from: usize, to: usize, message: Message) {
        let from = self.id(from);
        self.note(to, format_args!("<- {from:?} {message:?}"));
        if self.enter(to, |site, now| site.handle(now, Event::Message(from, message.clone()))).is_some() {
            self.show(to, Observation::Received(from, &message));
            self.flush(to);
        }
    }

    /// Calls into a site, unless it is down or paused. The caller must then call [`flush`](Self::flush).
    pub(super) fn enter<T>(&mut self, at: usize, call: impl FnOnce(&mut Site, Now) -> T) -> Option<T> {
        let now = self.clocks(at);
        let agent = self.agent(at).filter(|agent| agent.backlog.is_none())?;
        Some(call(&mut agent.site, now))
    }

    pub(super) fn agent(&mut self, at: usize) -> Option<&mut SimulatedAgent> {
        self.machines[at].agent.as_mut()
    }

    pub(super) fn take_step(&mut self, at: usize, step: AgentEvent) {
        match step {
            AgentEvent::Alarm => self.on_alarm(at),
            AgentEvent::Synced => self.synced(at),
            AgentEvent::Tell(event) => self.tell(at, event),
            AgentEvent::Attach => self.attach(at),
            AgentEvent::HearKeeper => {
                if let Some(event) = self.agent(at).and_then(|agent| agent.from_keeper.pop_front()) {
                    self.tell(at, event);
                }
            }
            AgentEvent::Collect(collect) => self.collect(at, collect),
            AgentEvent::Land(land) => self.land(at, land),
            AgentEvent::Dial { peer, since } => self.send_handshake(at, peer, since),
            AgentEvent::Idle { peer, connection } => self.idle(at, peer, connection),
            AgentEvent::Exit => {
                for peer in 0..self.machines.len() {
                    self.hang_up(at, peer);
                }
                self.kill(at);
            }
        }
    }

    /// Carries out a site's effects, starts its next write and sets its timer.
    pub(super) fn flush(&mut self, at: usize) {
        while let Some(effect) = self.agent(at).and_then(|agent| agent.site.poll_effect()) {
            // Heartbeats are most effects, and a death between two of them shows little.
            if !matches!(effect, Effect::Send(_, Message::Heartbeat(_))) && self.count_down_to_kill(at) {
                return;
            }
            self.perform(at, effect);
        }
        let Some(agent) = self.agent(at) else { return };
        if agent.writing.is_none()
            && let Some(batch) = agent.site.take_batch()
        {
            agent.writing = Some(batch);
            let delay = self.rng.span(self.machines[at].setup.sync);
            self.later(at, delay, AgentEvent::Synced);
        }
        self.set_alarm(at);
    }

    pub(super) fn commit(&mut self, at: usize, batch: &WriteBatch) {
        self.note(at, format_args!("wrote {:?} {:?}", batch.site.position, batch.changes));
        let machine = &mut self.machines[at];
        if let Some(disk) = &mut machine.disk {
            disk.apply(batch);
        }
        machine.behind = None;
        self.show(at, Observation::Wrote(batch));
    }

    /// Answers a user or a joining site once all that has been decided is durable.
    pub(super) fn reply(&mut self, at: usize, reply: PendingReply) {
        let Some(agent) = self.agent(at) else { return };
        agent.replies.push((agent.site.barrier(), reply));
        self.release_replies(at);
    }

    fn perform(&mut self, at: usize, effect: Effect) {
        if !matches!(effect, Effect::Send(_, Message::Heartbeat(_))) {
            self.note(at, format_args!("-> {effect:?}"));
        }
        match effect {
            Effect::Send(to, message) => {
                self.show(at, Observation::Sent(to, &message));
                if let Some(to) = self.index_of(to) {
                    self.send(at, to, message);
                }
            }
            Effect::Disconnect(site) => {
                if self.index_of(site).is_some_and(|peer| self.hang_up(at, peer)) {
                    self.later(at, Duration::ZERO, AgentEvent::Tell(Event::Disconnected(site)));
                }
            }
            Effect::Start(start) => self.start_run(at, start),
            Effect::FixInputs(job) => {
                let inputs = if self.rng.chance(0.9) {
                    Ok((common::Digest([0; 32]), self.rng.pick(&[0, 1 << 20, 1 << 30])))
                } else {
                    Err(StartFailure::InputsNotStored { error: "it is missing".into() })
                };
                let delay = self.rng.span(ms(500));
                self.later(at, delay, AgentEvent::Tell(Event::InputsFixed { job: job.spec.number, inputs }));
            }
            Effect::Stop(run) => self.stop_run(at, run),
            Effect::Suspend(run, is_suspended) => self.suspend_run(at, run, is_suspended),
            Effect::Withdraw(run) => self.withdraw_run(at, run),
            Effect::Forget(run) => self.forget_run(at, run),
            Effect::Preflight { origin, spec } => {
                let unfit = self.rng.chance(self.machines[at].setup.preflight_failures);
                let verdict =
                    if unfit { Err(UnfitCause::PathMissing { path: "/bin/program".into() }) } else { Ok(()) };
                let delay = self.rng.span(self.machines[at].setup.sync);
                self.later(
                    at,
                    delay,
                    AgentEvent::Tell(Event::PreflightDone { origin, job: spec.uuid, verdict }),
                );
            }
            Effect::Collect(collect) => {
                let delay = self.rng.span(ms(500));
                self.later(at, delay, AgentEvent::Collect(collect));
            }
            Effect::Land(land) => {
                let delay = self.rng.span(ms(50));
                self.later(at, delay, AgentEvent::Land(land));
            }
            Effect::Probe(peer) if self.rng.chance(0.9) => {
                let (delay, rate) = (self.rng.span(ms(500)), self.rng.pick(&[1 << 20, 1 << 30]));
                self.later(at, delay, AgentEvent::Tell(Event::Bandwidth(peer, rate)));
            }
            Effect::Probe(_) | Effect::JobEnded(_) => {}
        }
    }

    fn synced(&mut self, at: usize) {
        if self.count_down_to_kill(at) {
            return;
        }
        let Some(batch) = self.agent(at).and_then(|agent| agent.writing.take()) else { return };
        self.commit(at, &batch);
        self.release_replies(at);
        self.call(at, |site, now| site.handle(now, Event::Synced(batch.site.position)));
        self.run_retries(at);
    }

    fn release_replies(&mut self, at: usize) {
        let machine = &mut self.machines[at];
        let (Some(agent), Some(disk)) = (&mut machine.agent, &machine.disk) else { return };
        let due = agent.replies.extract_if(.., |(barrier, _)| *barrier <= disk.site.position.commits);
        let grid = disk.site.grid;
        for (_, reply) in due.collect::<Vec<_>>() {
            match reply {
                PendingReply::Submitted(number, job) => self.show(at, Observation::Acknowledged(number, job)),
                PendingReply::Enrolled(joiner, records) => self.finish_joining(joiner, grid, records),
            }
        }
    }

    /// Counts one effect towards a planned kill, and returns whether the agent has now been killed.
    fn count_down_to_kill(&mut self, at: usize) -> bool {
        let Some((left, downtime)) = self.agent(at).and_then(|agent| agent.kill_countdown.as_mut()) else {
            return false;
        };
        if *left > 0 {
            *left -= 1;
            return false;
        }
        let downtime = *downtime;
        self.kill(at);
        self.boot_after(at, downtime);
        true
    }

    fn set_alarm(&mut self, at: usize) {
        let machine = &mut self.machines[at];
        let Some(agent) = &mut machine.agent else { return };
        let due = machine.clock.when(agent.site.deadline()).max(self.now);
        if agent.alarm.is_none_or(|alarm| due < alarm) {
            agent.alarm = Some(due);
            self.later(at, due - self.now, AgentEvent::Alarm);
        }
    }

    fn on_alarm(&mut self, at: usize) {
        let (now, reading) = (self.now, self.clocks(at));
        let Some(agent) = self.agent(at) else { return };
        if agent.alarm.take_if(|alarm| *alarm <= now).is_none() {
            return;
        }
        if agent.site.deadline() <= reading.time {
            agent.site.handle(reading, Event::Tick);
            agent.spins = if agent.site.deadline() <= reading.time { agent.spins + 1 } else { 0 };
            assert!(agent.spins < MAX_IDLE_TICKS, "the deadline of site {at} stays in the past");
        }
        self.flush(at);
    }
}
