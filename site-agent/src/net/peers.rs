//! Tracks the current connection to each peer, and which peers are being dialled.
//!
//! Both ends must choose the same connection, in whatever order they see them. So the dialer numbers each
//! connection above all that it has known. The highest number wins, and the dialer with the higher id breaks a tie.
//! Numbers start afresh when a peer's agent restarts, so a connection from a new process always wins.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use common::SiteId;
use tokio::sync::mpsc;

use super::connection::{CloseCode, PeerConnection};
use super::lock;

/// Every site that this one has dialled or admitted.
pub struct PeerTable {
    all: Mutex<HashMap<SiteId, Arc<Peer>>>,
    /// The peers that need a dialling task. Each is in the channel at most once.
    dials: mpsc::UnboundedSender<Arc<Peer>>,
}

/// Another site, with its current connection if it has one.
pub struct Peer {
    pub site: SiteId,
    /// Held while the handler is called about this peer, and while the connection changes. `Network` never takes
    /// it.
    pub handler_lock: Mutex<()>,
    /// This lock is never held during a call to the handler.
    state: Mutex<PeerState>,
}

/// Decides which of two connections to the same peer is kept.
#[derive(Clone, Copy)]
pub struct ConnectionRank {
    /// The random id of the peer's current process.
    pub process_id: u64,
    pub number: u64,
    pub dialer: SiteId,
}

#[derive(Default)]
struct PeerState {
    current: Option<(Arc<PeerConnection>, ConnectionRank)>,
    /// The highest connection number seen so far.
    highest: u64,
    dialling: bool,
    /// A connection was asked for since the last dial began.
    wanted: bool,
}

impl PeerTable {
    /// The receiver gets each peer that needs a dialling task.
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Arc<Peer>>) {
        let (dials, requests) = mpsc::unbounded_channel();
        (Self { all: Mutex::default(), dials }, requests)
    }

    /// Finds or adds a peer. Entries are never removed, so call this only for members of the grid.
    pub fn entry(&self, site: SiteId) -> Arc<Peer> {
        let new = || Arc::new(Peer { site, handler_lock: Mutex::default(), state: Mutex::default() });
        lock(&self.all).entry(site).or_insert_with(new).clone()
    }

    pub fn get(&self, site: SiteId) -> Option<Arc<Peer>> {
        lock(&self.all).get(&site).cloned()
    }

    pub fn connections(&self) -> Vec<(SiteId, Arc<PeerConnection>)> {
        lock(&self.all).values().filter_map(|peer| Some((peer.site, peer.connection()?))).collect()
    }

    pub fn dial(&self, peer: &Arc<Peer>) {
        let mut state = lock(&peer.state);
        state.wanted = true;
        if !std::mem::replace(&mut state.dialling, true) {
            let _ = self.dials.send(peer.clone());
        }
    }
}

impl Peer {
    pub fn connection(&self) -> Option<Arc<PeerConnection>> {
        lock(&self.state).current.as_ref().map(|(connection, _)| connection.clone())
    }

    pub fn is_current(&self, connection: &Arc<PeerConnection>) -> bool {
        lock(&self.state).current.as_ref().is_some_and(|(current, _)| Arc::ptr_eq(current, connection))
    }

    /// Makes this connection the current one if it outranks the other, and returns whether it did. The loser is
    /// closed.
    pub fn offer(&self, connection: &Arc<PeerConnection>, rank: ConnectionRank) -> bool {
        let mut state = lock(&self.state);
        state.highest = state.highest.max(rank.number);
        if state.current.as_ref().is_some_and(|(old, held)| !old.is_closed() && !rank.beats(held)) {
            connection.abort(CloseCode::Replaced);
            return false;
        }
        if let Some((old, _)) = state.current.replace((connection.clone(), rank)) {
            old.abort(CloseCode::Replaced);
        }
        true
    }

    /// Forgets a connection that has ended. Returns whether it was still the current one.
    pub fn retire(&self, connection: &Arc<PeerConnection>) -> bool {
        lock(&self.state).current.take_if(|(current, _)| Arc::ptr_eq(current, connection)).is_some()
    }

    pub fn disconnect(&self) {
        let mut state = lock(&self.state);
        state.wanted = false;
        if let Some((connection, _)) = &state.current {
            connection.abort(CloseCode::Done);
        }
    }

    /// Returns whether the dialling task should dial again. After `false`, the task must end.
    pub fn begin_dial(&self) -> bool {
        let mut state = lock(&self.state);
        state.dialling = std::mem::take(&mut state.wanted) && !state.has_healthy_connection();
        state.dialling
    }

    /// Numbers a connection that this site dialled. Returns `None` if a healthy one has appeared meanwhile.
    pub fn next_number(&self) -> Option<u64> {
        let mut state = lock(&self.state);
        if state.has_healthy_connection() {
            return None;
        }
        state.highest = state.highest.saturating_add(1);
        Some(state.highest)
    }
}

impl PeerState {
    fn has_healthy_connection(&self) -> bool {
        self.current.as_ref().is_some_and(|(connection, _)| connection.is_healthy())
    }
}

impl ConnectionRank {
    fn beats(&self, other: &Self) -> bool {
        self.process_id != other.process_id || (self.number, self.dialer) >= (other.number, other.dialer)
    }
}
