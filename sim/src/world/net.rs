//! The network as the daemon's QUIC layer shows it, and somewhat worse: streams may reorder and repeat.

use std::collections::BTreeSet;
use std::time::Duration;

use common::message::Message;
use common::{Reachability, RosterRecord, Time};
use scheduler::{Event, JoinDenial};

use super::agent::Step;
use super::{Happening, Watcher, World};
use crate::{ms, secs};

const IDLE: Duration = secs(10);
/// With nothing acknowledged for this long, a sender dials afresh.
const STALL: Duration = secs(2);
/// A dial makes a handshake this often, for this long after it was last asked for.
const REDIAL: Duration = ms(750);
const DIALLING: Duration = ms(4_500);

#[derive(Clone, Copy, Debug)]
pub struct Weather {
    /// One way, and the most that is added to it.
    pub latency: Duration,
    pub jitter: Duration,
    /// The chances that a packet is lost, comes twice, and is held up for as long as seconds.
    pub loss: f64,
    pub repeats: f64,
    pub stragglers: f64,
    /// The chance that a handoff message comes again much later, whatever became of its connection.
    pub ghosts: f64,
}

impl Default for Weather {
    fn default() -> Self {
        let (latency, jitter) = (Duration::from_micros(200), Duration::from_micros(100));
        Self { latency, jitter, loss: 0.0, repeats: 0.0, stragglers: 0.0, ghosts: 0.0 }
    }
}

#[derive(Default)]
pub(super) struct Net {
    cuts: BTreeSet<(usize, usize)>,
    connections: u64,
    detain: Option<fn(&Message) -> bool>,
    detained: Vec<(usize, usize, Message)>,
}

/// One agent's state towards one peer.
#[derive(Default)]
pub(super) struct Route {
    link: Option<Link>,
    /// The latest connection that it has seen, which wins over any earlier one.
    highest: u64,
    /// When the dial began, and when it was last asked for.
    dial: Option<(Time, Time)>,
}

#[derive(Clone, Copy)]
struct Link {
    wire: Wire,
    active: Time,
    /// When the first packet that is still unacknowledged was sent.
    waiting: Option<Time>,
}

/// A connection, and the process at its far end.
#[derive(Clone, Copy)]
struct Wire {
    connection: u64,
    process: u64,
}

pub(super) struct Packet {
    from: usize,
    wire: Wire,
    body: Body,
}

enum Body {
    /// Each with its sender's process and credentials.
    Knock(u64, Vec<RosterRecord>),
    Admitted(u64, Vec<RosterRecord>),
    Refused(JoinDenial),
    Message(Message),
    Ghost(Message),
    Close,
    /// The sender knows of no such connection.
    Reset,
}

impl<W: Watcher> World<W> {
    /// Drops all that `from` sends to `to`, and nothing in the other direction.
    pub fn cut(&mut self, from: usize, to: usize) {
        self.note(from, format_args!("cannot reach site {to}"));
        self.net.cuts.insert((from, to));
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

    pub fn mend(&mut self) {
        self.note(0, format_args!("sees every path mended"));
        self.net.cuts.clear();
    }

    /// Closes a connection, and loses what is on its way to `at`.
    pub fn sever(&mut self, at: usize, peer: usize) {
        if self.machines[at].is_awake() && self.hang_up(at, peer) {
            self.tell(at, Event::Disconnected(self.id(peer)));
        }
    }

    /// Replaces a connection, and loses what is on it. Only `at` is told.
    pub fn swap_connection(&mut self, at: usize, peer: usize) {
        if !(self.machines[at].is_awake() && self.can_talk(at, peer)) {
            return;
        }
        self.net.connections += 1;
        for (near, far) in [(peer, at), (at, peer)] {
            self.install(
                near,
                far,
                Wire { connection: self.net.connections, process: self.machines[far].process },
            );
        }
        self.tell(at, Event::Connected(self.id(peer)));
    }

    /// Keeps back the messages that `which` picks, for a test to deliver when it chooses.
    pub fn detain(&mut self, which: fn(&Message) -> bool) {
        self.net.detain = Some(which);
    }

    pub fn detained(&self) -> &[(usize, usize, Message)] {
        &self.net.detained
    }

    /// Stops detaining, and returns what was kept back with its sender and addressee.
    pub fn take_detained(&mut self) -> Vec<(usize, usize, Message)> {
        self.net.detain = None;
        std::mem::take(&mut self.net.detained)
    }

    pub(super) fn can_talk(&mut self, at: usize, peer: usize) -> bool {
        let connections = [self.link(at, peer).copied(), self.link(peer, at).copied()];
        matches!(connections, [Some(near), Some(far)] if near.wire.connection == far.wire.connection)
            && self.is_open(at, peer)
    }

    pub(super) fn send(&mut self, from: usize, to: usize, message: Message) {
        let now = self.now;
        let Some(link) = self.link(from, to) else { return self.dial(from, to) };
        if link.waiting.is_none() {
            (link.waiting, link.active) = (Some(now), now);
        }
        let wire = link.wire;
        self.redial_if_stalled(from, to);
        if self.net.detain.is_some_and(|which| which(&message)) {
            return self.net.detained.push((from, to, message));
        }
        if matches!(message, Message::Handoff(_)) && self.dice.chance(self.weather.ghosts) {
            let delay = self.dice.span(secs(20));
            self.post(to, delay, Packet { from, wire, body: Body::Ghost(message.clone()) });
        }
        if self.dice.chance(self.weather.repeats) {
            let delay = self.dice.span(secs(1));
            self.post(to, delay, Packet { from, wire, body: Body::Message(message.clone()) });
        }
        let delay =
            if self.dice.chance(self.weather.stragglers) { self.dice.span(secs(3)) } else { Duration::ZERO };
        self.post(to, delay, Packet { from, wire, body: Body::Message(message) });
    }

    /// Returns whether there was a connection.
    pub(super) fn hang_up(&mut self, at: usize, peer: usize) -> bool {
        let Some(link) = self.route(at, peer).and_then(|route| route.link.take()) else { return false };
        self.post(peer, Duration::ZERO, Packet { from: at, wire: link.wire, body: Body::Close });
        true
    }

    /// One handshake of the dial that began at `since`.
    pub(super) fn knock(&mut self, at: usize, peer: usize, since: Time) {
        let now = self.now;
        let listed = self
            .site(at)
            .roster()
            .get(self.id(peer))
            .is_some_and(|member| member.profile.reachability.is_dialable());
        let Some(route) = self.route(at, peer) else { return };
        let Some((_, asked)) = route.dial.filter(|&(began, _)| began == since) else { return };
        if !listed || now - asked > DIALLING || route.link.is_some_and(|link| !link.is_stalled(now)) {
            route.dial = None;
            return;
        }
        let trip = self.weather.latency * 2;
        self.later(at, REDIAL + trip * 2, Step::Dial { peer, since });
        if self.is_open(at, peer) && !self.machines[peer].setup.nat {
            let wire = Wire { connection: 0, process: self.machines[peer].process };
            let body = Body::Knock(self.machines[at].process, self.credentials(at));
            self.post(peer, trip, Packet { from: at, wire, body });
        }
    }

    pub(super) fn idle(&mut self, at: usize, peer: usize, connection: u64) {
        let now = self.now;
        let Some(route) = self.route(at, peer) else { return };
        let Some(link) = route.link.filter(|link| link.wire.connection == connection) else { return };
        if now < link.active + IDLE {
            return self.later(at, link.active + IDLE - now, Step::Idle { peer, connection });
        }
        route.link = None;
        self.tell(at, Event::Disconnected(self.id(peer)));
    }

    pub(super) fn arrive(&mut self, at: usize, packet: Packet) {
        let Packet { from, wire, .. } = packet;
        let lost = self.net.cuts.contains(&(from, at)) || self.dice.chance(self.weather.loss);
        let same_process = wire.process == self.machines[at].process;
        let Some(route) = self.route(at, from).filter(|_| !lost) else { return self.resend(at, packet) };
        let current = route.link.is_some_and(|link| link.wire.connection == wire.connection);
        let early = same_process && wire.connection > route.highest;
        match packet.body {
            Body::Knock(process, credentials) if same_process => {
                self.net.connections += 1;
                let wire = Wire { connection: self.net.connections, process };
                if self.admit(at, from, wire, credentials) {
                    let body = Body::Admitted(self.machines[at].process, self.credentials(at));
                    self.post(from, Duration::ZERO, Packet { from: at, wire, body });
                    self.open(at, from, wire);
                }
            }
            Body::Admitted(process, credentials) if early => {
                route.highest = wire.connection;
                if self.admit(at, from, Wire { process, ..wire }, credentials) {
                    self.open(at, from, Wire { process, ..wire });
                }
            }
            Body::Refused(JoinDenial::Removed(records)) if same_process => {
                self.tell(at, Event::Records(records))
            }
            Body::Message(message) if current => {
                self.acknowledge(at, from, wire.connection);
                self.deliver(from, at, message);
            }
            Body::Message(_) if early => self.resend(at, packet),
            Body::Message(_) => self.post(from, Duration::ZERO, Packet { from: at, wire, body: Body::Reset }),
            Body::Ghost(message) if route.link.is_some() => self.deliver(from, at, message),
            Body::Close | Body::Reset if current => {
                route.link = None;
                self.tell(at, Event::Disconnected(self.id(from)));
                if matches!(packet.body, Body::Reset) {
                    self.dial(at, from);
                }
            }
            _ => {}
        }
    }

    fn admit(&mut self, at: usize, peer: usize, wire: Wire, credentials: Vec<RosterRecord>) -> bool {
        let id = self.id(peer);
        match self.call(at, |site, now| site.admit(now, id, credentials)) {
            Some(Ok(())) => return self.machines[at].is_awake(),
            Some(Err(denial)) => {
                self.note(at, format_args!("refuses {id:?}: {denial:?}"));
                self.post(peer, Duration::ZERO, Packet { from: at, wire, body: Body::Refused(denial) });
            }
            None => {}
        }
        false
    }

    fn open(&mut self, at: usize, peer: usize, wire: Wire) {
        self.install(at, peer, wire);
        if self.agent(at).is_some_and(|agent| !std::mem::replace(&mut agent.probed, true)) {
            let (delay, reached) = (self.dice.span(secs(3)), !self.machines[at].setup.nat);
            let found = if reached { Reachability::Dialable } else { Reachability::OutboundOnly };
            self.later(at, delay, Step::Tell(Event::Reachability(found)));
        }
        self.tell(at, Event::Connected(self.id(peer)));
    }

    fn install(&mut self, at: usize, peer: usize, wire: Wire) {
        let link = Some(Link { wire, active: self.now, waiting: None });
        if let Some(route) = self.route(at, peer) {
            *route = Route { link, highest: wire.connection, dial: None };
            self.later(at, IDLE, Step::Idle { peer, connection: wire.connection });
        }
    }

    fn acknowledge(&mut self, at: usize, sender: usize, connection: u64) {
        let (now, way_back) = (self.now, !self.net.cuts.contains(&(at, sender)));
        self.link(at, sender).into_iter().for_each(|link| link.active = now);
        if let Some(link) =
            self.link(sender, at).filter(|link| way_back && link.wire.connection == connection)
        {
            (link.active, link.waiting) = (now, None);
        }
    }

    /// All but datagrams are sent again for as long as their sender has the connection.
    fn resend(&mut self, to: usize, packet: Packet) {
        let reliable = match &packet.body {
            Body::Message(message) => !message.is_datagram(),
            body => matches!(body, Body::Admitted(..)),
        };
        if reliable
            && self.link(packet.from, to).is_some_and(|link| link.wire.connection == packet.wire.connection)
        {
            self.redial_if_stalled(packet.from, to);
            let delay = self.weather.latency * 2 + self.dice.span(secs(1));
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
        let Some(route) = self.route(at, peer) else { return };
        if let Some((_, asked)) = &mut route.dial {
            *asked = now;
        } else {
            route.dial = Some((now, now));
            self.later(at, Duration::ZERO, Step::Dial { peer, since: now });
        }
    }

    fn post(&mut self, to: usize, delay: Duration, packet: Packet) {
        let delay = delay + self.weather.latency + self.dice.up_to(self.weather.jitter);
        self.agenda.push(self.now + delay, (to, Happening::Packet(packet)));
    }

    fn is_open(&self, at: usize, peer: usize) -> bool {
        let cut = self.net.cuts.contains(&(at, peer)) || self.net.cuts.contains(&(peer, at));
        !cut && self.machines[peer].is_awake()
    }

    fn credentials(&self, at: usize) -> Vec<RosterRecord> {
        self.site(at).roster().credentials(self.id(at))
    }

    fn route(&mut self, at: usize, peer: usize) -> Option<&mut Route> {
        Some(self.agent(at)?.routes.entry(peer).or_default())
    }

    fn link(&mut self, at: usize, peer: usize) -> Option<&mut Link> {
        self.route(at, peer)?.link.as_mut()
    }
}

impl Link {
    fn is_stalled(self, now: Time) -> bool {
        self.waiting.is_some_and(|since| now - since >= STALL)
    }
}
