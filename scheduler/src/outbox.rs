//! Write before send: an effect that depends on a write waits here until that write is durable.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use common::message::{HandoffMessage, Message, StorePosition};
use common::{SiteId, SiteMap, Time};

use crate::{Effect, Row, RowKey, SiteRow, WriteBatch};

/// A write that takes longer has met a stall or a full disk, and says nothing of the next.
const SLOWEST: Duration = Duration::from_millis(200);

pub(crate) struct Outbox {
    me: SiteId,
    changes: BTreeMap<RowKey, Option<Row>>,
    dirty: bool,
    /// Whether anything but the clock waits for those changes.
    pub urgent: bool,
    /// The commits counted in the last batch taken.
    taken: u64,
    taken_at: Time,
    /// What a write usually takes.
    pub sync: Duration,
    /// The mark of the last batch synced. Peers are only ever told this one.
    durable: StorePosition,
    ready: VecDeque<Effect>,
    /// Each effect, with the commit that releases it.
    held: VecDeque<(u64, Effect)>,
    /// What this site, as origin or receiver, says to itself as the other.
    loopback: VecDeque<HandoffMessage>,
    /// Peers whose roster has been merged on the current connection.
    greeted: SiteMap<bool>,
}

impl Outbox {
    pub fn new(me: SiteId, position: StorePosition) -> Self {
        Self {
            me,
            changes: BTreeMap::new(),
            dirty: false,
            urgent: false,
            taken: position.commits,
            taken_at: Time(0),
            sync: Duration::ZERO,
            durable: position,
            ready: VecDeque::new(),
            held: VecDeque::new(),
            loopback: VecDeque::new(),
            greeted: SiteMap::default(),
        }
    }

    pub fn put(&mut self, row: Row) {
        self.changes.insert(row.key(), Some(row));
        self.touch();
    }

    pub fn delete(&mut self, key: RowKey) {
        self.changes.insert(key, None);
        self.touch();
    }

    /// Asks for a batch, for a change that is only turned into a row when the batch is taken.
    pub fn touch(&mut self) {
        self.dirty = true;
    }

    /// For what promises nothing, and must not wait on a slow disk.
    pub fn at_once(&mut self, effect: Effect) {
        self.ready.push_back(effect);
    }

    /// Holds `effect` until all that has been decided so far is durable.
    pub fn once_durable(&mut self, effect: Effect) {
        self.urgent |= self.dirty;
        self.in_time(effect);
    }

    /// The same, for what can wait for a write that something else asks for.
    pub fn in_time(&mut self, effect: Effect) {
        match self.barrier() {
            commit if commit > self.durable.commits => self.held.push_back((commit, effect)),
            _ => self.ready.push_back(effect),
        }
    }

    /// For what needs no write of its own, but must not overtake what does.
    pub fn behind_held(&mut self, effect: Effect) {
        match if self.urgent { self.barrier() } else { self.taken } {
            commit if commit > self.durable.commits => {
                let at = self.held.partition_point(|&(other, _)| other <= commit);
                self.held.insert(at, (commit, effect));
            }
            _ => self.ready.push_back(effect),
        }
    }

    pub fn send(&mut self, to: SiteId, message: Message) {
        self.at_once(Effect::Send(to, message));
    }

    /// Every step of a handoff is a promise. One to this site itself shares its batch, and need not wait.
    pub fn promise(&mut self, to: SiteId, handoff: HandoffMessage) {
        if to == self.me {
            self.loopback.push_back(handoff);
        } else {
            self.once_durable(Effect::Send(to, Message::Handoff(handoff)));
        }
    }

    /// A promise that nobody is waiting for.
    pub fn promise_in_time(&mut self, to: SiteId, handoff: HandoffMessage) {
        let urgent = self.urgent;
        self.promise(to, handoff);
        self.urgent = urgent;
    }

    pub fn set_greeted(&mut self, peer: SiteId, greeted: bool) {
        self.greeted.insert(peer, greeted);
    }

    pub fn is_greeted(&self, peer: SiteId) -> bool {
        self.greeted.get(&peer) == Some(&true)
    }

    pub fn poll(&mut self) -> Option<Effect> {
        loop {
            match self.ready.pop_front()? {
                Effect::Send(to, message) if message.is_work() && !self.is_greeted(to) => {}
                effect => return Some(effect),
            }
        }
    }

    pub fn poll_loopback(&mut self) -> Option<HandoffMessage> {
        self.loopback.pop_front()
    }

    pub fn has_loopback(&self) -> bool {
        !self.loopback.is_empty()
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty
    }

    pub fn barrier(&self) -> u64 {
        self.taken + u64::from(self.dirty)
    }

    pub fn durable(&self) -> StorePosition {
        self.durable
    }

    pub fn take_batch(&mut self, now: Time, site: &mut SiteRow) -> Option<WriteBatch> {
        if !std::mem::take(&mut self.dirty) {
            return None;
        }
        (self.taken, self.taken_at, self.urgent) = (self.taken + 1, now, false);
        site.position.commits = self.taken;
        Some(WriteBatch { site: *site, changes: std::mem::take(&mut self.changes) })
    }

    pub fn synced(&mut self, now: Time, position: StorePosition) {
        self.sync = (self.sync * 7 + (now - self.taken_at).min(SLOWEST)) / 8;
        self.durable = position;
        let due = self.held.iter().take_while(|(commit, _)| *commit <= self.durable.commits).count();
        self.ready.extend(self.held.drain(..due).map(|(_, effect)| effect));
    }
}
