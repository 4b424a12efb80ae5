//! The queue in which runs wait at a keeper until there is room to start them.
//!
//! The real keeper and both simulators use it, so that they start runs by the same rules.

use std::collections::{BTreeSet, VecDeque};

use common::{Resources, RunId};

/// A run that waits to start. `T` is what its owner needs to start it, and `I` is the owner's type for an instant.
#[derive(Debug)]
pub struct QueuedStart<T, I> {
    pub run: RunId,
    /// The resources that the run takes once it starts.
    pub size: Resources,
    /// The run starts once it fits in this beside the live runs. With `None` it always fits.
    pub room: Option<Resources>,
    /// The run is given back if it has not started by this time.
    pub give_back_at: Option<I>,
    /// The run is passed over until this time, because an attempt to start it has failed.
    pub paused_until: Option<I>,
    pub request: T,
}

impl<T, I> QueuedStart<T, I> {
    /// A run that is never given back must start some day, so an idle keeper starts it even if it does not fit.
    /// A run that can be given back may be waiting for cores that another keeper holds.
    fn may_start(&self, used: Resources, is_idle: bool) -> bool {
        is_idle && self.give_back_at.is_none() || self.room.is_none_or(|room| room.covers(used + self.size))
    }
}

/// Runs that wait for room. They start in order, except that a paused run holds up no other.
#[derive(Debug)]
pub struct StartQueue<T, I> {
    waiting: VecDeque<QueuedStart<T, I>>,
    /// The ids of the runs in `waiting`.
    runs: BTreeSet<RunId>,
}

impl<T, I> Default for StartQueue<T, I> {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), runs: BTreeSet::new() }
    }
}

impl<T, I: Copy + Ord> StartQueue<T, I> {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn contains(&self, run: RunId) -> bool {
        self.runs.contains(&run)
    }

    /// Adds a run behind the others. The queue must not contain it yet.
    pub fn push_back(&mut self, start: QueuedStart<T, I>) {
        self.runs.insert(start.run);
        self.waiting.push_back(start);
    }

    /// Puts a run whose start has failed back in front of the others.
    pub fn push_front(&mut self, start: QueuedStart<T, I>) {
        self.runs.insert(start.run);
        self.waiting.push_front(start);
    }

    pub fn remove(&mut self, run: RunId) -> Option<QueuedStart<T, I>> {
        if !self.runs.remove(&run) {
            return None;
        }
        let position = self.waiting.iter().position(|start| start.run == run)?;
        self.waiting.remove(position)
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// The run whose turn it is, if it may start now. The caller then removes it or pauses it.
    ///
    /// `used` is what the live runs hold, and `is_idle` says that there are none.
    pub fn next_startable(&mut self, used: Resources, is_idle: bool) -> Option<&mut QueuedStart<T, I>> {
        let next = self.waiting.iter_mut().find(|start| start.paused_until.is_none())?;
        if next.may_start(used, is_idle) { Some(next) } else { None }
    }

    /// Removes and returns the run that [`Self::next_startable`] names.
    pub fn pop_startable(&mut self, used: Resources, is_idle: bool) -> Option<QueuedStart<T, I>> {
        let run = self.next_startable(used, is_idle)?.run;
        self.remove(run)
    }

    /// When [`Self::advance`] next has something to do.
    pub fn deadline(&self) -> Option<I> {
        self.waiting.iter().flat_map(|start| [start.give_back_at, start.paused_until]).flatten().min()
    }

    /// Ends the pauses that are over. Removes and returns the runs that are due to be given back, in order.
    pub fn advance(&mut self, now: I) -> Vec<QueuedStart<T, I>> {
        let mut overdue = Vec::new();
        for start in &mut self.waiting {
            start.paused_until.take_if(|until| now >= *until);
            if start.give_back_at.is_some_and(|at| now >= at) {
                overdue.push(start.run);
            }
        }
        overdue.into_iter().filter_map(|run| self.remove(run)).collect()
    }
}
