//! Taking short tasks ahead of their cores, so that no core idles for a write or a round trip.

use std::collections::BTreeSet;
use std::time::Duration;

use common::{FreeCapacity, Resources, RunId, SiteId};
use policy::QueueEntry;
use policy::sharing::Holdings;

use crate::Site;

/// What refilling a core takes, beyond the writes and any round trip.
const REFILL_OVERHEAD: Duration = Duration::from_millis(3);
/// How long a task stays claimed ahead before it is given back, free to run elsewhere.
pub(crate) const CLAIM_AHEAD_TIMEOUT: Duration = Duration::from_secs(2);
/// A task of this length or more is never claimed ahead, however long the link.
pub(super) const SHORT_TASK_LIMIT: Duration = Duration::from_secs(30);

impl Site {
    /// Whether a task here is so short that some site might be allowed to queue more behind it.
    pub(crate) fn has_quick_runs(&self) -> bool {
        self.runs.by_length.keys().next().is_some_and(|&typical| typical < SHORT_TASK_LIMIT)
    }

    /// Adds to `room` the short tasks that `origin` may queue here, unless this site's own are waiting.
    pub(crate) fn room_for(&self, room: FreeCapacity, origin: SiteId) -> FreeCapacity {
        if !self.has_quick_runs()
            || self.config.accept_up_to < 100
            || self.uses_sharing_policy()
            || self.job_table.queue().demand().any(|(class, _)| class.suits_home(self.open_capacity()))
        {
            return room;
        }
        self.look_ahead(room, self.refill(origin))
    }

    /// Gives the keeper the next short tasks, strictly in turn, so that no start waits for a write.
    pub(super) fn claim_ahead(&mut self) {
        // No guest is suspended while claims wait, so the tasks that are promised guests' cores get those first.
        if self.idle().cores > 0 || !self.may_plan() || !self.runs.promised.is_empty() {
            return;
        }
        let mut free_capacity = self.look_ahead(FreeCapacity::default(), self.refill(self.me));
        if free_capacity.is_full() || !self.is_uncontested() {
            return;
        }
        let mut chosen = Vec::new();
        for entry in self
            .job_table
            .queue()
            .for_home(self.open_capacity())
            .take_while(|entry| entry.task_size.size.gpus == 0)
        {
            let tasks = free_capacity.take_up_to(entry.tasks, entry.task_size);
            chosen.push(QueueEntry { tasks, ..entry });
            if tasks < entry.tasks {
                break;
            }
        }
        for entry in chosen {
            self.place_here(entry);
        }
        self.start_queued();
    }

    /// How long a claim of `origin` may wait for a core. It is longer than any task that others are queued behind.
    pub(super) fn claim_timeout_for(&self, origin: SiteId) -> Duration {
        CLAIM_AHEAD_TIMEOUT.max(self.refill(origin) * 30)
    }

    /// The time from a core falling idle to the start of a task that is only then asked for. An origin's disk is
    /// taken to be like this one.
    fn refill(&self, origin: SiteId) -> Duration {
        let way = if origin == self.me {
            Duration::ZERO
        } else {
            self.peers.rtt(origin).mean() + self.out.sync_time()
        };
        way + self.out.sync_time() * 2 + REFILL_OVERHEAD
    }

    /// Adds to `free_capacity` the short tasks that would keep the cores busy for the time of a `refill`.
    fn look_ahead(&self, free_capacity: FreeCapacity, refill: Duration) -> FreeCapacity {
        // Tasks that should have ended by now are not as short as they seemed.
        let is_flowing = self.now.time - self.runs.last_turnover < CLAIM_AHEAD_TIMEOUT / 4 + refill * 10;
        if !self.may_place()
            || !is_flowing
            || self.open_capacity().resources.cores == 0
            || !self.config.capacity.backend.can_claim_ahead
        {
            return free_capacity;
        }
        let claimed = self.runs.by_length.iter().map(|(&typical, &size)| (typical, size));
        let excess = (self.runs.held - self.config.capacity.resources).cores;
        policy::look_ahead(free_capacity, refill, (claimed, excess), self.runs.queued_sizes())
    }

    /// The keeper knows nothing of shares, so it may be left to refill cores only while one group could have them all.
    fn is_uncontested(&self) -> bool {
        if !self.uses_sharing_policy() {
            return true;
        } else if self.calendar.is_near() || self.accounts.has_bids() || self.has_suspended_rival() {
            return false;
        }
        let (capacity, cores) = (self.open_capacity(), self.config.capacity.resources.cores);
        let waiting = self.job_table.queue().demand().filter(|(class, _)| class.suits_home(capacity));
        let mut groups = waiting.map(|(class, _)| class.group);
        groups.next().is_some_and(|first| {
            let rules = &self.config.queues;
            // Nothing is taken back while claims wait, so a queue that is owed cores gets those first.
            rules.ceiling(first.queue, cores) == cores
                && groups.all(|group| group == first)
                && !Holdings::new(rules, cores, &self.occupancy().holders).is_owed(first.queue, 1)
        })
    }

    /// Whether a suspended run might get the next free core. Without queues, a guest gets none while own tasks wait.
    fn has_suspended_rival(&self) -> bool {
        let has_turn = |id: &RunId| id.origin == self.me || self.config.queues.is_configured;
        self.runs.suspended.iter().any(has_turn)
    }

    /// The claims that the site has no room for yet, which are taken to be the latest.
    pub(super) fn claims_in_excess(&self) -> BTreeSet<RunId> {
        let (mut excess, mut found) = (self.runs.held - self.config.capacity.resources, BTreeSet::new());
        for (&id, claim) in self.runs.claimed.iter().rev() {
            if excess == Resources::default() {
                break;
            }
            let run = &self.runs.all[&id];
            if run.row.is_ahead && run.started.is_none() {
                excess = excess - claim.task_size.size;
                found.insert(id);
            }
        }
        found
    }
}
