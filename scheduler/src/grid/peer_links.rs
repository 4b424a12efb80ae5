//! The links to other sites: who answers, how far away each is, and the pings that find that out.

use std::time::Duration;

use common::message::{BalanceMessage, Greeting, Heartbeat, HeartbeatKind, Message, StorePosition};
use common::{Rtt, SiteId, SiteMap, Ticket, Time};
use serde::{Deserialize, Serialize};

use crate::outbox::When;
use crate::prediction::RouteEstimate;
use crate::{Effect, Row, Site, TaskTraffic};

/// Silence after which a peer counts as out of reach.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(3);
/// Pings that follow a hint are at least this far apart, so that a loop of hints cannot spin.
const MIN_PING_INTERVAL: Duration = Duration::from_millis(20);
/// How long rosters may differ before the whole of one is sent. News usually arrives well before.
const ROSTER_RESYNC_DELAY: Duration = Duration::from_secs(1);
/// No real link is longer. A round trip that was measured during a stall must not hold up an election.
const MAX_ROUND_TRIP: Duration = Duration::from_millis(800);
/// How many of the nearest sites become neighbours.
const NEIGHBOUR_COUNT: usize = 3;

/// What a site stores about one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerRow {
    /// The furthest that its store has been seen to be.
    pub seen: StorePosition,
    /// Its offers below this number are settled. Kept for ever, so that their answers need not be.
    pub floor: Ticket,
}

/// What this site knows of its link to one peer.
#[derive(Debug, Default)]
pub(crate) struct PeerLink {
    pub row: PeerRow,
    pub connected: bool,
    pub heard: Option<Time>,
    pub rtt: Rtt,
    pub route: RouteEstimate,
    pub traffic: TaskTraffic,
    /// Offers below this number may have been answered before, on an earlier connection.
    pub repeated_below: Ticket,
    pinged: Option<Time>,
    disagrees_since: Option<Time>,
}

pub(crate) struct PeerLinks {
    all: SiteMap<PeerLink>,
    started: Time,
    neighbours: Vec<SiteId>,
    neighbours_version: u64,
    /// Rotates through the roster, for the survey and the search for a master.
    turn: usize,
}

impl PeerLinks {
    pub fn new(started: Time) -> Self {
        Self { all: SiteMap::default(), started, neighbours: Vec::new(), neighbours_version: 0, turn: 0 }
    }

    pub fn get(&mut self, site: SiteId) -> &mut PeerLink {
        self.all.entry(site).or_default()
    }

    pub fn peek(&self, site: SiteId) -> Option<&PeerLink> {
        self.all.get(&site)
    }

    pub fn ids(&self) -> impl Iterator<Item = SiteId> + '_ {
        self.all.keys().copied()
    }

    pub fn connected(&self) -> impl Iterator<Item = SiteId> + '_ {
        self.all.iter().filter(|(_, peer)| peer.connected).map(|(&site, _)| site)
    }

    pub fn neighbours(&self) -> &[SiteId] {
        &self.neighbours
    }

    /// Rises whenever the neighbours change.
    pub fn neighbours_version(&self) -> u64 {
        self.neighbours_version
    }

    fn set_neighbours(&mut self, neighbours: Vec<SiteId>) {
        if neighbours != self.neighbours {
            self.neighbours = neighbours;
            self.neighbours_version += 1;
        }
    }

    /// How many peers have a measured round trip, counted up to `most`.
    pub fn count_measured(&self, most: usize) -> usize {
        self.all.values().filter(|peer| !peer.rtt.mean().is_zero()).take(most).count()
    }

    pub fn rtt(&self, site: SiteId) -> Rtt {
        self.all.get(&site).map(|peer| peer.rtt).unwrap_or_default()
    }

    pub fn farthest(&self) -> Duration {
        self.all.values().map(|peer| peer.rtt.bound()).max().unwrap_or_default().min(MAX_ROUND_TRIP)
    }

    /// A peer that has not spoken yet has been silent since this site started.
    pub fn silence(&self, now: Time, site: SiteId) -> Duration {
        now - self.all.get(&site).and_then(|peer| peer.heard).unwrap_or(self.started)
    }

    pub fn is_silent(&self, now: Time, site: SiteId) -> bool {
        self.silence(now, site) > SILENCE_TIMEOUT + self.rtt(site).bound() * 2
    }

    pub fn answers(&self, now: Time, site: SiteId) -> bool {
        self.all.get(&site).is_some_and(|peer| peer.connected) && !self.is_silent(now, site)
    }

    /// Discounts time in which this site was not listening, for the `chosen` peers.
    pub fn excuse(&mut self, now: Time, stall: Duration, chosen: impl Fn(&PeerLink) -> bool) {
        let heard = self.all.values_mut().filter(|peer| chosen(peer)).filter_map(|peer| peer.heard.as_mut());
        for heard in heard {
            *heard = now.min(*heard + stall);
        }
        if chosen(&PeerLink::default()) {
            self.started = now.min(self.started + stall);
        }
    }
}

impl Site {
    pub(crate) fn disconnected(&mut self, site: SiteId) {
        self.out.set_greeted(site, false);
        if std::mem::take(&mut self.peers.get(site).connected) {
            self.save_peer(site);
        }
    }

    pub(crate) fn save_peer(&mut self, site: SiteId) {
        self.out.put(Row::Peer(site, self.peers.get(site).row));
    }

    /// Takes in the part of a heartbeat that concerns the link, and not the election.
    pub(crate) fn note_beat(&mut self, from: SiteId, beat: Heartbeat) {
        let now = self.now.time;
        if let HeartbeatKind::Pong { echo } = beat.kind {
            self.peers.get(from).rtt.sample(now - echo);
        }
        if !self.out.is_greeted(from) {
            return;
        }
        self.note_position(from, beat.position);
        let since = &mut self.peers.get(from).disagrees_since;
        if beat.roster == self.roster.digest() {
            *since = None;
        } else if now - *since.get_or_insert(now) >= ROSTER_RESYNC_DELAY {
            *since = None;
            self.out.emit(
                Effect::Send(
                    from,
                    Message::Greeting(Greeting::Records(self.roster.records().cloned().collect())),
                ),
                When::Now,
            );
        }
    }

    pub(crate) fn beat(&mut self, to: SiteId, kind: HeartbeatKind) {
        let beat = Heartbeat {
            kind,
            claimed_role: self.role.claimed_role(to),
            leaving: self.leaving,
            position: self.position_for_peers(),
            roster: self.roster.digest(),
            table: self.role.table().version(),
        };
        self.out.emit(Effect::Send(to, Message::Heartbeat(beat)), When::Now);
    }

    /// Has the master ask a site that can only dial out to connect to this one.
    fn dial_back(&mut self, site: SiteId) {
        let stuck = !self.reachability(site).is_dialable() && self.can_connect(site) && self.is_up(site);
        if stuck
            && let Some(master) = self.role.leader()
            && master != self.me
        {
            self.out
                .emit(Effect::Send(master, Message::Balance(BalanceMessage::DialBack { site })), When::Now);
        }
    }

    pub(crate) fn ping(&mut self, site: SiteId) {
        if self.is_peer(site) {
            self.peers.get(site).pinged = Some(self.now.time);
            self.beat(site, HeartbeatKind::Ping { sent: self.now.time });
        }
    }

    /// Pings a site that may be of use, which also opens a connection to it.
    pub(crate) fn ping_if_due(&mut self, site: SiteId) {
        self.ping_unless_within(site, MIN_PING_INTERVAL);
    }

    /// The next few members that can be dialled. Repeated calls go round the roster.
    pub(crate) fn next_in_turn(&mut self, count: usize) -> Vec<SiteId> {
        let all: Vec<_> = self.peer_ids().filter(|&site| self.reachability(site).is_dialable()).collect();
        // Each site starts at its own place, so that they do not all pick the same ones.
        let start = all.partition_point(|&site| site < self.me) + self.peers.turn;
        self.peers.turn += count;
        (start..start + count.min(all.len())).map(|at| all[at % all.len()]).collect()
    }

    pub(crate) fn ping_unless_within(&mut self, site: SiteId, gap: Duration) {
        let pinged = self.peers.all.get(&site).and_then(|peer| peer.pinged);
        if pinged.is_none_or(|pinged| self.now.time - pinged >= gap) {
            self.ping(site);
            if !self.peers.answers(self.now.time, site) {
                self.dial_back(site);
            }
        }
    }

    pub(crate) fn choose_neighbours(&mut self) {
        let mut chosen: Vec<_> = if self.config.neighbours.is_empty() {
            let useful =
                |site| self.roster.get(site).is_some_and(|member| member.open_capacity().resources.cores > 0);
            let measured =
                self.peers.all.iter().filter(|(site, peer)| !peer.rtt.mean().is_zero() && useful(**site));
            // A dead site keeps its last round trip, but sorts behind the living.
            let nearness = |site, peer: &PeerLink| (!self.is_up(site), peer.rtt.mean().as_millis(), site);
            let mut near: Vec<_> = measured.map(|(&site, peer)| nearness(site, peer)).collect();
            near.sort();
            near.into_iter().take(NEIGHBOUR_COUNT).map(|(.., site)| site).collect()
        } else {
            self.config.neighbours.iter().filter_map(|name| self.roster.find(name)).collect()
        };
        chosen.retain(|&site| self.is_peer(site));
        chosen.sort();
        self.peers.set_neighbours(chosen);
    }

    /// Remembers how far a peer's store has come, so that the peer can be told if it goes back in time.
    pub(crate) fn note_position(&mut self, from: SiteId, position: StorePosition) {
        let seen = &mut self.peers.get(from).row.seen;
        if (position.generation, position.commits) > (seen.generation, seen.commits) {
            let restarted = std::mem::replace(seen, position).session != position.session;
            if restarted {
                self.save_peer(from);
                // Its owner may have mended whatever made it refuse jobs.
                self.job_table.forgive(from);
            }
        }
    }

    pub(crate) fn is_silent(&self, site: SiteId) -> bool {
        site != self.me && self.peers.is_silent(self.now.time, site)
    }

    /// Whether the master says that the site is up. With no master, this site's own link to it decides.
    pub(crate) fn is_up(&self, site: SiteId) -> bool {
        match self.role.leader() {
            _ if site == self.me => true,
            Some(master) => site == master || self.role.table().get(site).is_some_and(|entry| entry.up),
            None => site != self.role.term().master && self.peers.answers(self.now.time, site),
        }
    }
}
