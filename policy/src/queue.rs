//! A site's waiting jobs, in order, grouped so that no decision has to scan them all.
//!
//! Jobs that could go to the same sites form a class. Within a class, similar jobs of the same size and priority
//! form a bucket, which is first come, first served. Only the first jobs of the buckets are sorted, so a run time
//! that is learned from one ended task moves a whole bucket at once.

mod iter;
mod placement_class;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use common::{Capacity, JobNo, Requirements, Resources, TaskSize, Time};
use slab::Slab;

pub use iter::QueueIter;
pub use placement_class::{AllowedSites, PlacementClass};

use crate::sharing::TaskGroup;
use crate::{QueueOrder, SimilarityKey};

/// The most buckets that one learned run time moves. One key has more only if similar jobs each ask for a different
/// amount of memory.
const MAX_RELEARNED_BUCKETS: usize = 32;

/// The waiting tasks of one job that may run at the same sites.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueEntry {
    pub job: JobNo,
    pub allowed_sites: AllowedSites,
    /// The `expected` run time in this is shared by the entry's whole bucket.
    pub task_size: TaskSize,
    pub tasks: u64,
    pub priority: i32,
    pub arrived: Time,
    pub similarity: SimilarityKey,
    pub group: TaskGroup,
}

/// The sort key: the highest priority comes first, and then the earliest arrival plus handicap.
type QueuePosition = (Reverse<i32>, Time, JobNo);

/// Counters that rise when the queue changes, so that callers can cache what they have worked out from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueVersions {
    /// This rises when a class appears or disappears.
    pub classes: u64,
    /// This rises when an entry is added, or its size changes so that it may fit where it did not.
    pub arrivals: u64,
    /// This rises at every change.
    pub any: u64,
}

/// A site's waiting jobs.
#[derive(Debug, Default)]
pub struct JobQueue {
    order: QueueOrder,
    /// The most that the site can give one task.
    home: Resources,
    classes: BTreeMap<PlacementClass, ClassQueue>,
    buckets: Slab<JobBucket>,
    by_key: BTreeMap<JobBucketKey, usize>,
    entries: BTreeMap<(usize, JobNo), WaitingTasks>,
    /// The bucket of each of a job's entries, by [`AllowedSites::entry_kind`].
    bucket_of: BTreeMap<(JobNo, u8), usize>,
    versions: QueueVersions,
}

/// The buckets of one class, sorted by their first jobs.
#[derive(Debug, Default)]
struct ClassQueue {
    heads: BTreeSet<(QueuePosition, usize)>,
    tasks: u64,
}

/// What all the jobs in a bucket have in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct JobBucketKey {
    similarity: SimilarityKey,
    priority: i32,
    /// The `expected` run time is left out of this, since it changes.
    task_size: TaskSize,
    class: PlacementClass,
}

/// Similar jobs that wait in order of arrival. Its entries are in `Queue::entries`.
#[derive(Debug)]
struct JobBucket {
    key: JobBucketKey,
    expected: Option<Duration>,
    handicap: Option<Duration>,
    head: Option<QueuePosition>,
}

/// The part of an entry that its bucket does not share.
#[derive(Clone, Copy, Debug)]
struct WaitingTasks {
    tasks: u64,
    arrived: Time,
    /// The entry's place while its length is unknown: behind everything that was waiting when it arrived, and with
    /// no handicap.
    due_if_unknown: Time,
}

impl JobBucket {
    fn position(&self, job: JobNo, entry: &WaitingTasks) -> QueuePosition {
        let due = self.handicap.map_or(entry.due_if_unknown, |handicap| entry.arrived + handicap);
        (Reverse(self.key.priority), due, job)
    }

    fn task_size(&self) -> TaskSize {
        TaskSize { expected: self.expected, ..self.key.task_size }
    }
}

impl JobQueue {
    pub fn new(order: QueueOrder, home: Resources) -> Self {
        Self { order, home, ..Self::default() }
    }

    /// Adds or replaces an entry. One without tasks is removed.
    pub fn set(&mut self, requirements: &Arc<Requirements>, waiting: QueueEntry) {
        let QueueEntry { job, allowed_sites, tasks, priority, similarity, group, .. } = waiting;
        let entry_key = (job, allowed_sites.entry_kind());
        let task_size = TaskSize { expected: None, ..waiting.task_size };
        let mut due_if_unknown = None;
        if let Some(&at) = self.bucket_of.get(&entry_key) {
            let key = &self.buckets[at].key;
            let stays = tasks > 0
                && (key.similarity, key.priority, key.task_size, key.class.group)
                    == (similarity, priority, task_size, group);
            let entry = self.entries.get_mut(&(at, job)).expect("a bucket has the entries that name it");
            let class_queue = self.classes.get_mut(&key.class).expect("a bucket has its class queue");
            self.versions.any += u64::from(entry.tasks != tasks || !stays);
            class_queue.tasks -= entry.tasks;
            if stays {
                entry.tasks = tasks;
                class_queue.tasks += tasks;
                return self.set_expected(at, waiting.task_size.expected);
            }
            due_if_unknown = Some(entry.due_if_unknown);
            self.entries.remove(&(at, job));
            self.bucket_of.remove(&entry_key);
            self.reposition(at);
        }
        if tasks > 0 {
            self.insert(requirements, waiting, due_if_unknown);
        }
    }

    /// Adds an entry that is not in the queue. One that was there before keeps its `due_if_unknown`.
    fn insert(
        &mut self,
        requirements: &Arc<Requirements>,
        waiting: QueueEntry,
        due_if_unknown: Option<Time>,
    ) {
        let QueueEntry { job, allowed_sites, tasks, priority, arrived, similarity, group, .. } = waiting;
        let task_size = TaskSize { expected: None, ..waiting.task_size };
        let mut class = PlacementClass { requirements: requirements.clone(), allowed_sites, group };
        // Jobs often each ask for their own amount of memory, which must not make a class of each.
        if let Some(bits) = requirements.resources.memory.checked_ilog2() {
            let too_much =
                if requirements.resources.memory > self.home.memory { self.home.memory + 1 } else { 0 };
            Arc::make_mut(&mut class.requirements).resources.memory = too_much.max(1 << bits);
        }
        let due_if_unknown = match (due_if_unknown, waiting.task_size.expected) {
            (Some(due_if_unknown), _) => due_if_unknown,
            (None, Some(_)) => arrived,
            (None, None) => self.last_due(group, priority).max(arrived),
        };
        let class_queue = self.classes.entry(class.clone()).or_default();
        self.versions.classes += u64::from(class_queue.tasks == 0);
        class_queue.tasks += tasks;
        let bucket =
            |key: &JobBucketKey| JobBucket { key: key.clone(), expected: None, handicap: None, head: None };
        let key = JobBucketKey { similarity, priority, task_size, class };
        let at = *self.by_key.entry(key).or_insert_with_key(|key| self.buckets.insert(bucket(key)));
        self.entries.insert((at, job), WaitingTasks { tasks, arrived, due_if_unknown });
        self.bucket_of.insert((job, allowed_sites.entry_kind()), at);
        self.buckets[at].expected = waiting.task_size.expected;
        self.versions.arrivals += 1;
        self.reposition(at);
    }

    /// Gives a new expected run time to the jobs with this key.
    pub fn relearn(&mut self, similarity: SimilarityKey, length: Duration) {
        let Some(class) = self.classes.keys().next().cloned() else { return };
        let first = JobBucketKey { similarity, priority: i32::MIN, task_size: TaskSize::default(), class };
        let buckets = self.by_key.range(first..).take_while(|(key, _)| key.similarity == similarity);
        for at in buckets.take(MAX_RELEARNED_BUCKETS).map(|(_, &at)| at).collect::<Vec<_>>() {
            self.set_expected(at, Some(length));
        }
    }

    pub fn versions(&self) -> QueueVersions {
        self.versions
    }

    /// Each class, with the cores that its tasks ask for in all.
    pub fn demand(&self) -> impl Iterator<Item = (&PlacementClass, u64)> + '_ {
        self.classes.iter().map(|(class, class_queue)| {
            (class, class_queue.tasks.saturating_mul(class.requirements.resources.cores.into()))
        })
    }

    /// Iterates in queue order over the entries that a site with `capacity` could run as its own.
    pub fn for_home(&self, capacity: &Capacity) -> QueueIter<'_> {
        self.in_order(|class| class.suits_home(capacity)).within(capacity.largest())
    }

    /// Iterates in queue order over the entries of the chosen classes.
    pub fn in_order(&self, chosen: impl Fn(&PlacementClass) -> bool) -> QueueIter<'_> {
        QueueIter::new(self, chosen)
    }

    fn last_due(&self, group: TaskGroup, priority: i32) -> Time {
        let end = ((Reverse(priority), Time(u64::MAX), JobNo(u64::MAX)), usize::MAX);
        let class_queues = self.classes.iter().filter(|(class, _)| class.group.queue == group.queue);
        let last = class_queues.filter_map(|(_, class_queue)| class_queue.heads.range(..end).next_back());
        last.filter(|(position, _)| position.0.0 == priority)
            .map(|(position, _)| position.1)
            .max()
            .unwrap_or_default()
    }

    fn set_expected(&mut self, at: usize, expected: Option<Duration>) {
        let old = self.buckets[at].task_size();
        if std::mem::replace(&mut self.buckets[at].expected, expected) != expected {
            self.versions.arrivals += u64::from(!old.is_as_easy_as(self.buckets[at].task_size()));
            self.reposition(at);
        }
    }

    /// Sorts a bucket into its class by its first entry, or drops the bucket if it is empty.
    fn reposition(&mut self, at: usize) {
        self.versions.any += 1;
        let bucket = &mut self.buckets[at];
        let order = if bucket.key.class.group.is_in_arrival_order { QueueOrder::Arrival } else { self.order };
        bucket.handicap = order.handicap(bucket.task_size(), self.home.cores);
        let first = self.entries.range((at, JobNo(0))..).next().filter(|((bucket, _), _)| *bucket == at);
        let head = first.map(|(&(_, job), entry)| bucket.position(job, entry));
        if head == bucket.head {
            return;
        }
        let class_queue = self.classes.get_mut(&bucket.key.class).expect("a bucket has its class queue");
        if let Some(old) = std::mem::replace(&mut bucket.head, head) {
            class_queue.heads.remove(&(old, at));
        }
        if let Some(head) = head {
            class_queue.heads.insert((head, at));
        }
        if class_queue.heads.is_empty() {
            self.classes.remove(&bucket.key.class);
            self.versions.classes += 1;
        }
        if head.is_none() {
            self.by_key.remove(&self.buckets.remove(at).key);
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Adds a job of one task. The job's number is also its second of arrival and its similarity key.
    pub fn add(
        queue: &mut JobQueue,
        job: u64,
        cores: u32,
        seconds: Option<u64>,
        change: impl FnOnce(&mut QueueEntry),
    ) {
        let length = seconds.map(Duration::from_secs);
        let task_size = TaskSize {
            size: Resources::cores(cores),
            estimate: length,
            expected: length,
            ..TaskSize::default()
        };
        let (allowed_sites, arrived) = (AllowedSites::Anywhere, Time(job * 1_000_000));
        let mut waiting = QueueEntry {
            job: JobNo(job),
            allowed_sites,
            task_size,
            tasks: 1,
            priority: 0,
            arrived,
            similarity: SimilarityKey(job),
            group: TaskGroup::default(),
        };
        change(&mut waiting);
        queue.set(&Requirements::cores(cores).into(), waiting);
    }

    fn order(queue: &JobQueue) -> Vec<u64> {
        queue.in_order(|_| true).map(|entry| entry.job.0).collect()
    }

    #[test]
    fn a_short_job_passes_a_long_one_until_that_has_waited_its_handicap() {
        let mut queue = JobQueue::default();
        add(&mut queue, 1, 1, Some(1 << 30), |_| ());
        add(&mut queue, 2, 1, Some(10), |_| ());
        add(&mut queue, 1_000_000, 1, Some(10), |_| ());
        assert_eq!(order(&queue), [2, 1, 1_000_000]);
        add(&mut queue, 1_000_000, 1, Some(10), |entry| entry.priority = 1);
        assert_eq!(order(&queue), [1_000_000, 2, 1]);
    }

    #[test]
    fn a_job_of_unknown_length_passes_nobody() {
        let mut queue = JobQueue::default();
        add(&mut queue, 1, 2, Some(100), |_| ());
        add(&mut queue, 2, 1, None, |_| ());
        add(&mut queue, 3, 1, Some(100_000), |_| ());
        assert_eq!(order(&queue), [1, 2, 3]);
    }

    #[test]
    fn one_learned_run_time_moves_a_whole_bucket_and_keeps_its_order() {
        let mut queue = JobQueue::default();
        add(&mut queue, 1, 1, Some(100), |_| ());
        for job in 2..5 {
            add(&mut queue, job, 1, Some(1_000), |entry| entry.similarity = SimilarityKey(7));
        }
        assert_eq!(order(&queue), [1, 2, 3, 4]);
        queue.relearn(SimilarityKey(7), Duration::from_secs(1));
        assert_eq!(order(&queue), [2, 3, 4, 1]);
        for job in 1..5 {
            add(&mut queue, job, 1, None, |entry| entry.tasks = 0);
        }
        assert!(queue.classes.is_empty() && queue.buckets.is_empty() && queue.by_key.is_empty());
    }
}
