//! Goes through the queue in turn, by merging the lines of the chosen classes.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, btree_set};

use common::Resources;

use super::{Entry, LineKey, PlacementClass, Queue, QueueEntry, Turn};

type Heads<'a> = btree_set::Iter<'a, (Turn, usize)>;

/// It costs only as much as is taken from it.
pub struct QueueIter<'a> {
    queue: &'a Queue,
    /// The heads that each class has left, unless it is being skipped.
    lanes: Vec<Option<(&'a PlacementClass, Heads<'a>)>>,
    next: BinaryHeap<Reverse<Cursor>>,
    last: Option<Cursor>,
    within: Option<Resources>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    turn: Turn,
    line: usize,
    lane: usize,
    is_head: bool,
}

impl<'a> QueueIter<'a> {
    pub(super) fn new(queue: &'a Queue, chosen: impl Fn(&PlacementClass) -> bool) -> Self {
        let lanes = queue.classes.iter().filter(|(class, _)| chosen(class));
        let lanes: Vec<_> = lanes.map(|(class, lane)| Some((class, lane.heads.iter()))).collect();
        let next = BinaryHeap::with_capacity(lanes.len());
        let mut walk = Self { queue, lanes, next, last: None, within: None };
        (0..walk.lanes.len()).for_each(|lane| walk.bring_head(lane));
        walk
    }

    /// Leaves out the entries that need more than `size`.
    pub fn within(self, size: Resources) -> Self {
        Self { within: Some(size), ..self }
    }

    /// Leaves out the rest of the last entry's line, which all have its shape.
    pub fn skip_line(&mut self) {
        self.last = None;
    }

    /// Leaves out the classes in which every entry needs more than `size`.
    pub(crate) fn skip_classes_over(&mut self, size: Resources) {
        for lane in &mut self.lanes {
            lane.take_if(|(class, _)| !size.covers(class.requirements.resources));
        }
    }

    fn bring_head(&mut self, lane: usize) {
        let head = self.lanes[lane].as_mut().and_then(|(_, heads)| heads.next());
        self.next.extend(head.map(|&(turn, line)| Reverse(Cursor { turn, line, lane, is_head: true })));
    }
}

impl Iterator for QueueIter<'_> {
    type Item = QueueEntry;

    fn next(&mut self) -> Option<QueueEntry> {
        let Queue { lines, entries, .. } = self.queue;
        if let Some(last) = self.last.take()
            && let Some((&(line, job), entry)) = entries.range((last.line, last.turn.2)..).nth(1)
            && line == last.line
        {
            self.next.push(Reverse(Cursor { turn: lines[line].turn(job, entry), is_head: false, ..last }));
        }
        loop {
            let Reverse(cursor) = self.next.pop()?;
            if cursor.is_head {
                self.bring_head(cursor.lane);
            }
            let (line, job) = (&lines[cursor.line], cursor.turn.2);
            let LineKey { similarity, priority, task_size, ref class } = line.key;
            if self.lanes[cursor.lane].is_some() && self.within.is_none_or(|size| size.covers(task_size.size))
            {
                let Entry { tasks, arrived, .. } = entries[&(cursor.line, job)];
                self.last = Some(cursor);
                return Some(QueueEntry {
                    job,
                    allowed_sites: class.allowed_sites,
                    group: class.group,
                    task_size: line.task_size(),
                    tasks,
                    priority,
                    arrived,
                    similarity,
                });
            }
        }
    }
}
