//! Write before send: an effect that depends on a write waits here until that write is durable.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use common::message::{HandoffMessage, Message, StorePosition};
use common::{SiteId, SiteMap, Time};

use crate::{Effect, Row, RowKey, SiteRow, WriteBatch};

/// A write that takes longer has met a stall or a full disk, so it counts as only this long.
const MAX_SYNC_SAMPLE: Duration = Duration::from_millis(200);

/// When an effect may be carried out.
#[derive(Clone, Copy)]
pub(crate) enum When {
    /// At once. This is for effects that promise nothing, and must not wait for a slow disk.
    Now,
    /// Once everything that has been decided so far is durable. The write becomes urgent.
    Durable,
    /// Like `Durable`, but nobody is waiting, so the write may be put off and shared with a later one.
    DurableUnhurried,
    /// The effect needs no write of its own, but must not overtake the `Durable` effects before it.
    AfterHeld,
}

/// The rows that wait to be written, and the effects that wait for them.
pub(crate) struct Outbox {
    me: SiteId,
    changes: BTreeMap<RowKey, Option<Row>>,
    dirty: bool,
    /// Whether a peer or a user is waiting for those changes.
    urgent: bool,
    /// The commits counted in the last batch taken.
    taken: u64,
    taken_at: Time,
    /// A moving average of how long a write takes.
    sync_time: Duration,
    /// The position of the last batch that was synced. Peers are only ever told this one.
    durable: StorePosition,
    ready: VecDeque<Effect>,
    /// Each effect, with the commit that releases it.
    held: VecDeque<(u64, Effect)>,
    /// The handoff messages that this site has sent to itself, as it is both origin and receiver of a task at home.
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
            sync_time: Duration::ZERO,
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

    /// Queues `effect` for the driver. A handoff message to this site itself never reaches the driver: it shares a
    /// write with its answer, so it need not wait for one.
    #[inline]
    pub fn emit(&mut self, effect: Effect, when: When) {
        let effect = match effect {
            Effect::Send(to, Message::Handoff(message)) if to == self.me => {
                return self.loopback.push_back(message);
            }
            effect => effect,
        };
        let commit = match when {
            When::Now => 0,
            When::Durable => {
                self.urgent |= self.dirty;
                self.barrier()
            }
            When::DurableUnhurried => self.barrier(),
            When::AfterHeld if self.urgent => self.barrier(),
            When::AfterHeld => self.taken,
        };
        if commit <= self.durable.commits {
            self.ready.push_back(effect);
        } else if self.held.back().is_none_or(|&(last, _)| last <= commit) {
            self.held.push_back((commit, effect));
        } else {
            let at = self.held.partition_point(|&(other, _)| other <= commit);
            self.held.insert(at, (commit, effect));
        }
    }

    /// Asks for the next batch to be written without delay.
    pub fn mark_urgent(&mut self) {
        self.urgent = true;
    }

    pub fn is_urgent(&self) -> bool {
        self.urgent
    }

    /// How long a write usually takes.
    pub fn sync_time(&self) -> Duration {
        self.sync_time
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

    /// The commit that will make everything decided so far durable.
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
        self.taken += 1;
        self.taken_at = now;
        self.urgent = false;
        site.position.commits = self.taken;
        Some(WriteBatch { site: *site, changes: std::mem::take(&mut self.changes) })
    }

    pub fn synced(&mut self, now: Time, position: StorePosition) {
        self.sync_time = (self.sync_time * 7 + (now - self.taken_at).min(MAX_SYNC_SAMPLE)) / 8;
        self.durable = position;
        let due = self.held.iter().take_while(|(commit, _)| *commit <= self.durable.commits).count();
        self.ready.extend(self.held.drain(..due).map(|(_, effect)| effect));
    }
}
