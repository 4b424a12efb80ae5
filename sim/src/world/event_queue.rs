//! The queue of future events that drives virtual time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use common::Time;
use slab::Slab;

/// Gives out events in order of time. Those that are due at the same time come in the order in which they were
/// pushed.
pub struct EventQueue<T> {
    /// Each entry is a time, a serial number and a key into `slots`. The events are stored apart, to keep the heap
    /// small.
    heap: BinaryHeap<Reverse<(Time, u64, usize)>>,
    slots: Slab<T>,
    serial: u64,
}

impl<T> Default for EventQueue<T> {
    fn default() -> Self {
        Self { heap: BinaryHeap::new(), slots: Slab::new(), serial: 0 }
    }
}

impl<T> EventQueue<T> {
    pub fn len(&self) -> usize {
        self.heap.len()
    }

    pub fn push(&mut self, time: Time, item: T) {
        self.serial += 1;
        self.heap.push(Reverse((time, self.serial, self.slots.insert(item))));
    }

    /// Removes the next event, if it is due by `end`.
    pub fn pop(&mut self, end: Time) -> Option<(Time, T)> {
        let &Reverse((time, _, slot)) = self.heap.peek().filter(|next| next.0.0 <= end)?;
        self.heap.pop();
        Some((time, self.slots.remove(slot)))
    }
}
