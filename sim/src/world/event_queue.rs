//! What will happen, in order of time and then of entry.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use common::Time;
use slab::Slab;

pub struct EventQueue<T> {
    /// Time, serial number and slot. The items lie apart, which keeps the heap small.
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

    /// The next item, if it is due by `end`.
    pub fn pop(&mut self, end: Time) -> Option<(Time, T)> {
        let &Reverse((time, _, slot)) = self.heap.peek().filter(|next| next.0.0 <= end)?;
        self.heap.pop();
        Some((time, self.slots.remove(slot)))
    }
}
