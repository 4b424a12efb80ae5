//! Iterates over the queue in order, by merging the buckets of the chosen classes.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, btree_set};

use common::Resources;

use super::{JobBucketKey, JobQueue, PlacementClass, QueueEntry, QueuePosition, WaitingTasks};

type BucketHeads<'a> = btree_set::Iter<'a, (QueuePosition, usize)>;

/// An iterator over a queue's entries. It is lazy, so its cost depends only on how many are taken.
pub struct QueueIter<'a> {
    queue: &'a JobQueue,
    /// The buckets that each class has left, or `None` for a class that is being skipped.
    class_queues: Vec<Option<(&'a PlacementClass, BucketHeads<'a>)>>,
    next: BinaryHeap<Reverse<BucketCursor>>,
    last: Option<BucketCursor>,
    within: Option<Resources>,
}

/// The next entry of one bucket.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BucketCursor {
    position: QueuePosition,
    bucket: usize,
    class_queue: usize,
    is_head: bool,
}

impl<'a> QueueIter<'a> {
    pub(super) fn new(queue: &'a JobQueue, chosen: impl Fn(&PlacementClass) -> bool) -> Self {
        let class_queues = queue.classes.iter().filter(|(class, _)| chosen(class));
        let class_queues: Vec<_> =
            class_queues.map(|(class, class_queue)| Some((class, class_queue.heads.iter()))).collect();
        let next = BinaryHeap::with_capacity(class_queues.len());
        let mut iter = Self { queue, class_queues, next, last: None, within: None };
        for class_queue in 0..iter.class_queues.len() {
            iter.push_next_head(class_queue);
        }
        iter
    }

    /// Leaves out the entries that need more than `size`.
    pub fn within(self, size: Resources) -> Self {
        Self { within: Some(size), ..self }
    }

    /// Skips the rest of the last entry's bucket, in which all tasks have the same size.
    pub fn skip_bucket(&mut self) {
        self.last = None;
    }

    /// Leaves out the classes in which every entry needs more than `size`.
    pub(crate) fn skip_classes_over(&mut self, size: Resources) {
        for class_queue in &mut self.class_queues {
            class_queue.take_if(|(class, _)| !size.covers(class.requirements.resources));
        }
    }

    fn push_next_head(&mut self, class_queue: usize) {
        if let Some((_, heads)) = &mut self.class_queues[class_queue]
            && let Some(&(position, bucket)) = heads.next()
        {
            self.next.push(Reverse(BucketCursor { position, bucket, class_queue, is_head: true }));
        }
    }
}

impl Iterator for QueueIter<'_> {
    type Item = QueueEntry;

    fn next(&mut self) -> Option<QueueEntry> {
        let JobQueue { buckets, entries, .. } = self.queue;
        if let Some(last) = self.last.take()
            && let Some((&(bucket, job), entry)) = entries.range((last.bucket, last.position.2)..).nth(1)
            && bucket == last.bucket
        {
            self.next.push(Reverse(BucketCursor {
                position: buckets[bucket].position(job, entry),
                is_head: false,
                ..last
            }));
        }
        loop {
            let Reverse(cursor) = self.next.pop()?;
            if cursor.is_head {
                self.push_next_head(cursor.class_queue);
            }
            let (bucket, job) = (&buckets[cursor.bucket], cursor.position.2);
            let JobBucketKey { similarity, priority, task_size, ref class } = bucket.key;
            if self.class_queues[cursor.class_queue].is_some()
                && self.within.is_none_or(|size| size.covers(task_size.size))
            {
                let WaitingTasks { tasks, arrived, .. } = entries[&(cursor.bucket, job)];
                self.last = Some(cursor);
                return Some(QueueEntry {
                    job,
                    allowed_sites: class.allowed_sites,
                    group: class.group,
                    task_size: bucket.task_size(),
                    tasks,
                    priority,
                    arrived,
                    similarity,
                });
            }
        }
    }
}
