//! Which connection is the current one for each peer, and who is being dialled.
//!
//! Both ends must choose the same connection, in whatever order they see them. So the dialer numbers
//! each above all that it has known, and the highest number wins, then the higher dialer. Numbers start
//! afresh with a peer's process, so a connection from a new process always wins.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use common::SiteId;
use tokio::sync::mpsc;

use super::link::{Close, Link};
use super::lock;

pub struct Peers {
    all: Mutex<HashMap<SiteId, Arc<Peer>>>,
    /// Holds each peer at most once.
    dials: mpsc::UnboundedSender<Arc<Peer>>,
}

pub struct Peer {
    pub site: SiteId,
    /// Held while the host hears of this peer, and while the link changes. `Net` never takes it.
    pub turn: Mutex<()>,
    /// Never held while calling the host.
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
pub struct Standing {
    /// The peer's.
    pub process: u64,
    pub number: u64,
    pub dialer: SiteId,
}

#[derive(Default)]
struct State {
    current: Option<(Arc<Link>, Standing)>,
    highest: u64,
    dialling: bool,
    /// A connection was asked for since the last dial began.
    wanted: bool,
}

impl Peers {
    /// The receiver gets each peer that needs a dialling task.
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Arc<Peer>>) {
        let (dials, requests) = mpsc::unbounded_channel();
        (Self { all: Mutex::default(), dials }, requests)
    }

    /// Entries stay, so this is for members only.
    pub fn entry(&self, site: SiteId) -> Arc<Peer> {
        let new = || Arc::new(Peer { site, turn: Mutex::default(), state: Mutex::default() });
        lock(&self.all).entry(site).or_insert_with(new).clone()
    }

    pub fn get(&self, site: SiteId) -> Option<Arc<Peer>> {
        lock(&self.all).get(&site).cloned()
    }

    pub fn links(&self) -> Vec<(SiteId, Arc<Link>)> {
        lock(&self.all).values().filter_map(|peer| Some((peer.site, peer.link()?))).collect()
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
    pub fn link(&self) -> Option<Arc<Link>> {
        lock(&self.state).current.as_ref().map(|(link, _)| link.clone())
    }

    pub fn is_current(&self, link: &Arc<Link>) -> bool {
        lock(&self.state).current.as_ref().is_some_and(|(current, _)| Arc::ptr_eq(current, link))
    }

    /// Makes this link the current one if it wins. The loser is closed.
    pub fn offer(&self, link: &Arc<Link>, standing: Standing) -> bool {
        let mut state = lock(&self.state);
        state.highest = state.highest.max(standing.number);
        if state.current.as_ref().is_some_and(|(old, held)| !old.is_closed() && !standing.beats(held)) {
            link.cut(Close::Replaced);
            return false;
        }
        if let Some((old, _)) = state.current.replace((link.clone(), standing)) {
            old.cut(Close::Replaced);
        }
        true
    }

    /// Whether this link was still the current one.
    pub fn retire(&self, link: &Arc<Link>) -> bool {
        lock(&self.state).current.take_if(|(current, _)| Arc::ptr_eq(current, link)).is_some()
    }

    pub fn disconnect(&self) {
        let mut state = lock(&self.state);
        state.wanted = false;
        if let Some((link, _)) = &state.current {
            link.cut(Close::Done);
        }
    }

    /// Whether the dialling task should go on. After `false` it must end.
    pub fn begin_dial(&self) -> bool {
        let mut state = lock(&self.state);
        state.dialling = std::mem::take(&mut state.wanted) && !state.is_served();
        state.dialling
    }

    /// The number for a connection that we dialled, unless a sound one has appeared meanwhile.
    pub fn next_number(&self) -> Option<u64> {
        let mut state = lock(&self.state);
        if state.is_served() {
            return None;
        }
        state.highest = state.highest.saturating_add(1);
        Some(state.highest)
    }
}

impl State {
    fn is_served(&self) -> bool {
        self.current.as_ref().is_some_and(|(link, _)| link.is_sound())
    }
}

impl Standing {
    fn beats(&self, other: &Self) -> bool {
        self.process != other.process || (self.number, self.dialer) >= (other.number, other.dialer)
    }
}
