//! Decides whether a task fits in the room that a site has now. Local backfill and both ends of a handoff use this
//! one test.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Resources, SiteForecast};

/// What scheduling needs to know about a task: its resources, and how long it may run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskSize {
    pub size: Resources,
    /// The run time that the job's owner gave.
    pub estimate: Option<Duration>,
    /// What the job's ended tasks took. This is used only to size batches.
    pub typical: Option<Duration>,
    /// The best prediction of the run time. This orders the queue, and decides whether a move pays.
    pub expected: Option<Duration>,
    /// Whether `expected` comes from runs of this very command.
    pub is_proven: bool,
}

impl TaskSize {
    /// The easiest task with these resources, which fits wherever any such task could.
    pub fn least(size: Resources) -> Self {
        Self {
            size,
            estimate: Some(Duration::ZERO),
            typical: Some(Duration::from_micros(1)),
            ..Self::default()
        }
    }

    /// The time within which the task should end. Only a task with such a bound may use cores that are kept for
    /// another.
    pub fn bound(self) -> Option<Duration> {
        if self.estimate.is_some() || !self.is_proven {
            return self.estimate;
        }
        self.expected.map(|length| length.saturating_mul(2))
    }

    /// Whether this task fits wherever `other` does.
    pub fn is_as_easy_as(self, other: Self) -> bool {
        let shorter = |own: Option<_>, other: Option<_>| other.is_none() || own.is_some() && own <= other;
        other.size.covers(self.size)
            && shorter(self.bound(), other.bound())
            && shorter(self.work(), other.work())
    }

    /// The task's typical run time multiplied by its cores, if that is known.
    pub fn work(self) -> Option<Duration> {
        self.typical.filter(|typical| !typical.is_zero())?.checked_mul(self.size.cores)
    }
}

/// The room that a site has now for more tasks, without delaying its first waiting job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FreeCapacity {
    /// The resources that are idle now.
    pub free: Resources,
    /// The part of `free` that the first waiting job will not need when its turn comes.
    pub spare: Resources,
    /// The time until that job's turn. A task that ends sooner may use all of `free`.
    pub until: Duration,
    /// The resources held by tasks so short that waiting a round trip for the next task would waste them.
    pub short_task_resources: Resources,
    /// How much work, in core time, may queue for the cores in `quick`.
    pub queueable_work: Duration,
}

/// What a site tells one that has asked it for room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoomReport {
    pub free_capacity: FreeCapacity,
    pub site_forecast: SiteForecast,
    /// The generation of the site's store, which an offer must quote.
    pub generation: u64,
}

impl FreeCapacity {
    /// The room at a site where no job waits.
    pub fn open(free: Resources) -> Self {
        Self { free, spare: free, ..Self::default() }
    }

    /// Whether no task at all can fit.
    pub fn is_full(self) -> bool {
        self.free.cores == 0 && self.queueable_work.is_zero()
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
            if !ends_in_time {
                self.spare = self.spare - task_size.size;
            }
            return true;
        }
        if self.short_task_resources.covers(task_size.size)
            && let Some(work) = task_size.work()
            && let Some(left) = self.queueable_work.checked_sub(work)
        {
            self.queueable_work = left;
            return true;
        }
        false
    }
}
