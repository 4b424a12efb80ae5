//! The room that a site has now. Local backfill and both ends of a handoff share this one test.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Resources, SiteForecast};

/// What scheduling needs to know of a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskSize {
    pub size: Resources,
    /// The owner's word.
    pub estimate: Option<Duration>,
    /// What the job's ended tasks took. This only sizes batches.
    pub typical: Option<Duration>,
    /// The best guess from all that is known. This orders the queue, and decides whether a move pays.
    pub expected: Option<Duration>,
    /// That guess comes from runs of this very command.
    pub is_proven: bool,
}

impl TaskSize {
    /// Fits wherever any task of this size could.
    pub fn least(size: Resources) -> Self {
        Self {
            size,
            estimate: Some(Duration::ZERO),
            typical: Some(Duration::from_micros(1)),
            ..Self::default()
        }
    }

    /// The time within which it should end. Only this lets a task use cores that are kept for another.
    pub fn bound(self) -> Option<Duration> {
        self.estimate.or(self.expected.filter(|_| self.is_proven).map(|length| length.saturating_mul(2)))
    }

    /// Whether this fits in every window that `other` does.
    pub fn is_as_easy_as(self, other: Self) -> bool {
        let shorter = |own: Option<_>, other: Option<_>| other.is_none() || own.is_some() && own <= other;
        other.size.covers(self.size)
            && shorter(self.bound(), other.bound())
            && shorter(self.work(), other.work())
    }

    /// Core time, if the task's length is known.
    pub fn work(self) -> Option<Duration> {
        self.typical.filter(|typical| !typical.is_zero())?.checked_mul(self.size.cores)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FreeCapacity {
    /// What is idle now.
    pub free: Resources,
    /// What of that the first waiting job will not need when its turn comes.
    pub spare: Resources,
    /// The time until that turn. Whatever ends sooner may use all that is free.
    pub until: Duration,
    /// Held by tasks so short that waiting a round trip for the next would waste it.
    pub quick: Resources,
    /// The core time that may queue for those cores.
    pub ahead: Duration,
}

/// What a site tells one that has asked it for room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoomReport {
    pub free_capacity: FreeCapacity,
    pub site_forecast: SiteForecast,
    /// Of the site's store, for offers to quote.
    pub generation: u64,
}

impl FreeCapacity {
    /// The room where nothing waits.
    pub fn open(free: Resources) -> Self {
        Self { free, spare: free, ..Self::default() }
    }

    pub fn is_shut(self) -> bool {
        self.free.cores == 0 && self.ahead.is_zero()
    }

    pub fn fits(mut self, task_size: TaskSize) -> bool {
        self.take(task_size)
    }

    /// Uses up the room for as many of `tasks` as fit, and returns how many.
    pub fn take_up_to(&mut self, tasks: u64, task_size: TaskSize) -> u64 {
        (0..tasks).take_while(|_| self.take(task_size)).count() as u64
    }

    /// Uses up the room for one task, if there is enough.
    pub fn take(&mut self, task_size: TaskSize) -> bool {
        let ends_in_time = task_size.bound().is_some_and(|bound| bound < self.until);
        if self.free.covers(task_size.size) && (ends_in_time || self.spare.covers(task_size.size)) {
            self.free = self.free - task_size.size;
            self.spare = if ends_in_time { self.spare } else { self.spare - task_size.size };
            return true;
        }
        let work = task_size.work().filter(|_| self.quick.covers(task_size.size));
        work.and_then(|work| self.ahead.checked_sub(work)).map(|left| self.ahead = left).is_some()
    }
}
