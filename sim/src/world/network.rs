//! Simulates the network as the daemon's QUIC layer shows it, and somewhat worse: messages may be reordered and
//! repeated.

use std::collections::BTreeSet;
use std::time::Duration;

use common::message::Message;
use common::{Reachability, RosterRecord, Time};
use scheduler::{Event, JoinDenial};

use super::agent::AgentEvent;
use super::{Observer, World, WorldEvent};
use crate::{ms, secs};

const IDLE_TIMEOUT: Duration = secs(10);
/// A sender dials afresh if nothing has been acknowledged for this long.
const STALL_TIMEOUT: Duration = secs(2);
/// A dial tries a handshake this often.
const HANDSHAKE_INTERVAL: Duration = ms(750);
/// A dial gives up this long after a message last needed it.
const DIAL_TIMEOUT: Duration = ms(4_500);

/// How slow and unreliable the network is, between every pair of machines.
#[derive(Clone, Copy, Debug)]
pub struct NetworkConditions {
    /// The delay in one direction.
    pub latency: Duration,
    /// The most that is added to the latency at random.
    pub jitter: Duration,
    /// The chance that a packet is lost.
    pub loss: f64,
    /// The chance that a message arrives twice.
    pub duplicates: f64,
    /// The chance that a message is held up for as long as three seconds.
    pub long_delays: f64,
    /// The chance that a handoff message comes again much later, whatever became of its connection.
    pub late_duplicates: f64,
}

impl Default for NetworkConditions {
    fn default() -> Self {
        let (latency, jitter) = (Duration::from_micros(200), Duration::from_micros(100));
        Self { latency, jitter, loss: 0.0, duplicates: 0.0, long_delays: 0.0, late_duplicates: 0.0 }
    }
}

/// The state of the network that belongs to no one agent.
#[derive(Default)]
pub(super) struct Network {
    /// The pairs of sender and receiver between which every packet is dropped.
    cuts: BTreeSet<(usize, usize)>,
    connections: u64,
    intercept: Option<fn(&Message) -> bool>,
    intercepted: Vec<(usize, usize, Message)>,
}

/// One agent's connection to one peer, and its attempt to dial that peer.
#[derive(Default)]
pub(super) struct PeerState {
    link: Option<OpenConnection>,
    /// The number of the latest connection that the agent has seen, which wins over any earlier one.
    highest: u64,
    /// When the dial began, and when a message last needed it.
    dial: Option<(Time, Time)>,
}

/// One end of a connection.
#[derive(Clone, Copy)]
struct OpenConnection {
    connection_id: ConnectionId,
    active: Time,
    /// When the first packet that is still unacknowledged was sent.
    waiting: Option<Time>,
}

/// A connection's number, and the agent process at its far end.
#[derive(Clone, Copy)]
struct ConnectionId {
    connection: u64,
    process: u64,
}

/// Something that is on its way to a machine.
pub(super) struct Packet {
    from: usize,
    connection_id: ConnectionId,
    body: PacketBody,
}

enum PacketBody {
    /// Opens a connection. It carries the sender's process and credentials, as the answer `Admitted` does.
    Handshake(u64, Vec<RosterRecord>),
    Admitted(u64, Vec<RosterRecord>),
    Refused(JoinDenial),
    Message(Message),
    LateDuplicate(Message),
    Close,
    /// The sender knows of no such connection.
    Reset,
}

impl<W: Observer> World<W> {
    /// Drops all that `from` sends to `to`, and nothing in the other direction.
    pub fn cut(&mut self, from: usize, to: usize) {
        self.note(from, format_args!("cannot reach site {to}"));
        self.network.cuts.insert((from, to));
    }

    /// Cuts these sites off from all others, both ways.
    pub fn partition(&mut self, side: &[usize]) {
        for other in (0..self.machines.len()).filter(|other| !side.contains(other)) {
            for &at in side {
                self.cut(at, other);
                self.cut(other, at);
            }
        }
    }

    pub fn restore_network(&mut self) {
        self.note(0, format_args!("sees every path mended"));
        self.network.cuts.clear();
    }

    /// Closes a connection, and loses what is on its way to `at`.
    pub fn close_connection(&mut self, at: usize, peer: usize) {
        if self.machines[at].is_awake() && self.hang_up(at, peer) {
            self.tell(at, Event::Disconnected(self.id(peer)));
        }
    }

    /// Replaces a connection, and loses what is on it. Only `at` is told.
    pub fn swap_connection(&mut self, at: usize, peer: usize) {
        if !(self.machines[at].is_awake() && self.can_talk(at, peer)) {
            return;
        }
        self.network.connections += 1;
        for (near, far) in [(peer, at), (at, peer)] {
            self.install(
                near,
                far,
                ConnectionId { connection: self.network.connections, process: self.machines[far].process },
            );
        }
        self.tell(at, Event::Connected(self.id(peer)));
    }

    /// Holds back the messages that `which` picks, for a test to deliver when it chooses.
    pub fn intercept(&mut self, which: fn(&Message) -> bool) {
        self.network.intercept = Some(which);
    }

    pub fn intercepted(&self) -> &[(usize, usize, Message)] {
        &self.network.intercepted
    }

    /// Stops intercepting, and returns each message that was held back, with its sender and receiver.
    pub fn take_intercepted(&mut self) -> Vec<(usize, usize, Message)> {
        self.network.intercept = None;
        std::mem::take(&mut self.network.intercepted)
    }

    pub(super) fn can_talk(&mut self, at: usize, peer: usize) -> bool {
        let connections = [self.link(at, peer).copied(), self.link(peer, at).copied()];
        matches!(connections, [Some(near), Some(far)] if near.connection_id.connection == far.connection_id.connection)
            && self.is_open(at, peer)
    }

    pub(super) fn send(&mut self, from: usize, to: usize, message: Message) {
        let now = self.now;
        let Some(link) = self.link(from, to) else { return self.dial(from, to) };
        if link.waiting.is_none() {
            link.waiting = Some(now);
            link.active = now;
        }
        let connection_id = link.connection_id;
        self.redial_if_stalled(from, to);
        if self.network.intercept.is_some_and(|which| which(&message)) {
            return self.network.intercepted.push((from, to, message));
        }
        if matches!(message, Message::Handoff(_)) && self.rng.chance(self.conditions.late_duplicates) {
            let delay = self.rng.span(secs(20));
            self.post(
                to,
                delay,
                Packet { from, connection_id, body: PacketBody::LateDuplicate(message.clone()) },
            );
        }
        if self.rng.chance(self.conditions.duplicates) {
            let delay = self.rng.span(secs(1));
            self.post(to, delay, Packet { from, connection_id, body: PacketBody::Message(message.clone()) });
        }
        let delay = if self.rng.chance(self.conditions.long_delays) {
            self.rng.span(secs(3))
        } else {
            Duration::ZERO
        };
        self.post(to, delay, Packet { from, connection_id, body: PacketBody::Message(message) });
    }

    /// Closes the connection to `peer`, and returns whether there was one.
    pub(super) fn hang_up(&mut self, at: usize, peer: usize) -> bool {
        let Some(link) = self.peer_state(at, peer).and_then(|peer_state| peer_state.link.take()) else {
            return false;
        };
        self.post(
            peer,
            Duration::ZERO,
            Packet { from: at, connection_id: link.connection_id, body: PacketBody::Close },
        );
        true
    }

    /// Tries one handshake for the dial that began at `since`.
    pub(super) fn send_handshake(&mut self, at: usize, peer: usize, since: Time) {
        let now = self.now;
        let listed = self
            .site(at)
            .roster()
            .get(self.id(peer))
            .is_some_and(|member| member.profile.reachability.is_dialable());
        let Some(peer_state) = self.peer_state(at, peer) else { return };
        let Some((_, asked)) = peer_state.dial.filter(|&(began, _)| began == since) else { return };
        if !listed || now - asked > DIAL_TIMEOUT || peer_state.link.is_some_and(|link| !link.is_stalled(now))
        {
            peer_state.dial = None;
            return;
        }
        let trip = self.conditions.latency * 2;
        self.later(at, HANDSHAKE_INTERVAL + trip * 2, AgentEvent::Dial { peer, since });
        if self.is_open(at, peer) && !self.machines[peer].setup.nat {
            let connection_id = ConnectionId { connection: 0, process: self.machines[peer].process };
            let body = PacketBody::Handshake(self.machines[at].process, self.credentials(at));
            self.post(peer, trip, Packet { from: at, connection_id, body });
        }
    }

    pub(super) fn idle(&mut self, at: usize, peer: usize, connection: u64) {
        let now = self.now;
        let Some(peer_state) = self.peer_state(at, peer) else { return };
        let Some(link) = peer_state.link.filter(|link| link.connection_id.connection == connection) else {
            return;
        };
        if now < link.active + IDLE_TIMEOUT {
            return self.later(at, link.active + IDLE_TIMEOUT - now, AgentEvent::Idle { peer, connection });
        }
        peer_state.link = None;
        self.tell(at, Event::Disconnected(self.id(peer)));
    }

    pub(super) fn arrive(&mut self, at: usize, packet: Packet) {
        let Packet { from, connection_id, .. } = packet;
        let lost = self.network.cuts.contains(&(from, at)) || self.rng.chance(self.conditions.loss);
        let same_process = connection_id.process == self.machines[at].process;
        let peer_state = match self.peer_state(at, from) {
            Some(peer_state) if !lost => peer_state,
            _ => return self.resend(at, packet),
        };
        let current =
            peer_state.link.is_some_and(|link| link.connection_id.connection == connection_id.connection);
        let early = same_process && connection_id.connection > peer_state.highest;
        match packet.body {
            PacketBody::Handshake(process, credentials) if same_process => {
                self.network.connections += 1;
                let connection_id = ConnectionId { connection: self.network.connections, process };
                if self.admit(at, from, connection_id, credentials) {
                    let body = PacketBody::Admitted(self.machines[at].process, self.credentials(at));
                    self.post(from, Duration::ZERO, Packet { from: at, connection_id, body });
                    self.open(at, from, connection_id);
                }
            }
            PacketBody::Admitted(process, credentials) if early => {
                peer_state.highest = connection_id.connection;
                if self.admit(at, from, ConnectionId { process, ..connection_id }, credentials) {
                    self.open(at, from, ConnectionId { process, ..connection_id });
                }
            }
            PacketBody::Refused(JoinDenial::Removed(records)) if same_process => {
                self.tell(at, Event::Records(records))
            }
            PacketBody::Message(message) if current => {
                self.acknowledge(at, from, connection_id.connection);
                self.deliver(from, at, message);
            }
            PacketBody::Message(_) if early => self.resend(at, packet),
            PacketBody::Message(_) => {
                self.post(from, Duration::ZERO, Packet { from: at, connection_id, body: PacketBody::Reset })
            }
            PacketBody::LateDuplicate(message) if peer_state.link.is_some() => {
                self.deliver(from, at, message)
            }
            PacketBody::Close | PacketBody::Reset if current => {
                peer_state.link = None;
                self.tell(at, Event::Disconnected(self.id(from)));
                if matches!(packet.body, PacketBody::Reset) {
                    self.dial(at, from);
                }
            }
            _ => {}
        }
    }

    fn admit(
        &mut self,
        at: usize,
        peer: usize,
        connection_id: ConnectionId,
        credentials: Vec<RosterRecord>,
    ) -> bool {
        let id = self.id(peer);
        match self.call(at, |site, now| site.admit(now, id, credentials)) {
            Some(Ok(())) => return self.machines[at].is_awake(),
            Some(Err(denial)) => {
                self.note(at, format_args!("refuses {id:?}: {denial:?}"));
                self.post(
                    peer,
                    Duration::ZERO,
                    Packet { from: at, connection_id, body: PacketBody::Refused(denial) },
                );
            }
            None => {}
        }
        false
    }

    fn open(&mut self, at: usize, peer: usize, connection_id: ConnectionId) {
        self.install(at, peer, connection_id);
        if self.agent(at).is_some_and(|agent| !std::mem::replace(&mut agent.probed, true)) {
            let delay = self.rng.span(secs(3));
            let found =
                if self.machines[at].setup.nat { Reachability::OutboundOnly } else { Reachability::Dialable };
            self.later(at, delay, AgentEvent::Tell(Event::Reachability(found)));
        }
        self.tell(at, Event::Connected(self.id(peer)));
    }

    fn install(&mut self, at: usize, peer: usize, connection_id: ConnectionId) {
        let link = Some(OpenConnection { connection_id, active: self.now, waiting: None });
        if let Some(peer_state) = self.peer_state(at, peer) {
            *peer_state = PeerState { link, highest: connection_id.connection, dial: None };
            self.later(at, IDLE_TIMEOUT, AgentEvent::Idle { peer, connection: connection_id.connection });
        }
    }

    fn acknowledge(&mut self, at: usize, sender: usize, connection: u64) {
        let now = self.now;
        let way_back = !self.network.cuts.contains(&(at, sender));
        if let Some(link) = self.link(at, sender) {
            link.active = now;
        }
        if let Some(link) =
            self.link(sender, at).filter(|link| way_back && link.connection_id.connection == connection)
        {
            link.active = now;
            link.waiting = None;
        }
    }

    /// Sends a lost packet again, unless it is a datagram or its sender no longer has the connection.
    fn resend(&mut self, to: usize, packet: Packet) {
        let reliable = match &packet.body {
            PacketBody::Message(message) => !message.is_datagram(),
            body => matches!(body, PacketBody::Admitted(..)),
        };
        if reliable
            && self
                .link(packet.from, to)
                .is_some_and(|link| link.connection_id.connection == packet.connection_id.connection)
        {
            self.redial_if_stalled(packet.from, to);
            let delay = self.conditions.latency * 2 + self.rng.span(secs(1));
            self.post(to, delay, packet);
        }
    }

    fn redial_if_stalled(&mut self, at: usize, peer: usize) {
        let now = self.now;
        if self.link(at, peer).is_some_and(|link| link.is_stalled(now)) {
            self.dial(at, peer);
        }
    }

    fn dial(&mut self, at: usize, peer: usize) {
        let now = self.now;
        let Some(peer_state) = self.peer_state(at, peer) else { return };
        if let Some((_, asked)) = &mut peer_state.dial {
            *asked = now;
        } else {
            peer_state.dial = Some((now, now));
            self.later(at, Duration::ZERO, AgentEvent::Dial { peer, since: now });
        }
    }

    fn post(&mut self, to: usize, delay: Duration, packet: Packet) {
        let delay = delay + self.conditions.latency + self.rng.up_to(self.conditions.jitter);
        self.events.push(self.now + delay, (to, WorldEvent::Packet(packet)));
    }

    fn is_open(&self, at: usize, peer: usize) -> bool {
        let cut = self.network.cuts.contains(&(at, peer)) || self.network.cuts.contains(&(peer, at));
        !cut && self.machines[peer].is_awake()
    }

    fn credentials(&self, at: usize) -> Vec<RosterRecord> {
        self.site(at).roster().credentials(self.id(at))
    }

    fn peer_state(&mut self, at: usize, peer: usize) -> Option<&mut PeerState> {
        Some(self.agent(at)?.peers.entry(peer).or_default())
    }

    fn link(&mut self, at: usize, peer: usize) -> Option<&mut OpenConnection> {
        self.peer_state(at, peer)?.link.as_mut()
    }
}

impl OpenConnection {
    fn is_stalled(self, now: Time) -> bool {
        self.waiting.is_some_and(|since| now - since >= STALL_TIMEOUT)
    }
}
