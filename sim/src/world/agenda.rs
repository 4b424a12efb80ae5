//! What will happen, in order of time and then of entry.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use common::Time;

pub struct Agenda<T> {
    /// Time, serial number and slot. The items lie apart, which keeps the heap small.
    heap: BinaryHeap<Reverse<(Time, u64, usize)>>,
    slots: Vec<Option<T>>,
    vacant: Vec<usize>,
    serial: u64,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Self { heap: BinaryHeap::new(), slots: Vec::new(), vacant: Vec::new(), serial: 0 }
    }
}

impl<T> Agenda<T> {
    pub fn len(&self) -> usize {
        self.heap.len()
    }

    pub fn push(&mut self, time: Time, item: T) {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(item);
        self.serial += 1;
        self.heap.push(Reverse((time, self.serial, slot)));
    }

    /// The next item, if it is due by `end`.
    pub fn pop(&mut self, end: Time) -> Option<(Time, T)> {
        let &Reverse((time, _, slot)) = self.heap.peek().filter(|next| next.0.0 <= end)?;
        self.heap.pop();
        self.vacant.push(slot);
        Some((time, self.slots[slot].take()?))
    }
}
