//! Starts jobs in queue order, with EASY backfill: a later job may start only if it does not delay the first job
//! that has to wait.

use std::time::Duration;

use common::{Capacity, FreeCapacity, Resources, TaskSize};

use crate::{JobQueue, QueueEntry, QueueIter};

/// The most jobs that one decision passes over, which bounds its cost however long the queue is.
pub const DEPTH: usize = 1_000;

/// A task without an estimate that has run this long is expected to run at least as long again.
const LONG_TASK_AGE: Duration = Duration::from_secs(60);

/// A running task, as backfill sees it.
#[derive(Clone, Copy, Debug)]
pub struct RunningTask {
    pub size: Resources,
    /// How much longer the task should run, or `None` if there is nothing to predict that from.
    pub left: Option<Duration>,
}

impl RunningTask {
    pub fn new(task_size: TaskSize, age: Duration) -> Self {
        let mut left = task_size.bound().map(|bound| bound.saturating_sub(age));
        if task_size.estimate.is_none() && age >= LONG_TASK_AGE {
            left = left.max(Some(age));
        }
        Self { size: task_size.size, left }
    }
}

/// The outcome of one backfill decision.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct BackfillPlan {
    /// The entries to start now. Each one's `tasks` says how many of its tasks start.
    pub start: Vec<QueueEntry>,
    /// The room that is left afterwards, for other sites' tasks.
    pub free_capacity: FreeCapacity,
}

/// Decides what starts at a site that has `capacity`, of which `free` is idle.
pub fn plan(
    queue: &JobQueue,
    capacity: &Capacity,
    free: Resources,
    running: impl Iterator<Item = RunningTask>,
) -> BackfillPlan {
    let mut start = Vec::new();
    let mut free_capacity = FreeCapacity::open(free);
    if free_capacity.is_full() {
        return BackfillPlan::default();
    }
    let mut entries = queue.for_home(capacity);
    while let Some(first) = entries.next() {
        let tasks = free_capacity.take_up_to(first.tasks, first.task_size);
        if tasks > 0 {
            start.push(QueueEntry { tasks, ..first });
        }
        if free_capacity.is_full() {
            break;
        }
        if tasks < first.tasks {
            let starting = start.iter().flat_map(|job: &QueueEntry| {
                (0..job.tasks).map(|_| RunningTask::new(job.task_size, Duration::ZERO))
            });
            free_capacity = free_capacity_before(
                first.task_size.size,
                free_capacity.free,
                running.chain(starting).collect(),
            );
            entries.skip_bucket();
            start.extend(fill(&mut free_capacity, entries, Some));
            break;
        }
    }
    BackfillPlan { start, free_capacity }
}

/// Takes as many tasks as fit from `entries`, in order. `adjust` may turn an entry down, or change its size and
/// count.
pub fn fill(
    free_capacity: &mut FreeCapacity,
    mut entries: QueueIter<'_>,
    mut adjust: impl FnMut(QueueEntry) -> Option<QueueEntry>,
) -> Vec<QueueEntry> {
    let mut taken = Vec::new();
    let mut passed = 0;
    entries.skip_classes_over(free_capacity.free + free_capacity.short_task_resources);
    while !free_capacity.is_full()
        && passed < DEPTH
        && let Some(entry) = entries.next()
    {
        if !free_capacity.fits(entry.task_size) {
            passed += 1;
            entries.skip_bucket();
            continue;
        }
        let Some(job) = adjust(entry) else {
            passed += 1;
            continue;
        };
        match free_capacity.take_up_to(job.tasks, job.task_size) {
            0 => passed += 1,
            tasks => taken.push(QueueEntry { tasks, ..job }),
        }
    }
    taken
}

/// The room that can be used without delaying a task of `size`, which does not fit in `free`.
pub(crate) fn free_capacity_before(
    size: Resources,
    free: Resources,
    mut running: Vec<RunningTask>,
) -> FreeCapacity {
    running.sort_unstable_by_key(|task| (task.left.is_none(), task.left, task.size));
    let free_capacity = |available: Resources, until| FreeCapacity {
        spare: (available - size).meet(free),
        until,
        ..FreeCapacity::open(free)
    };
    let mut available = free;
    for (at, task) in running.iter().enumerate() {
        available = available + task.size;
        match task.left {
            Some(until) if available.covers(size) => return free_capacity(available, until),
            Some(_) => {}
            // Without an estimate, any of the rest may end at any moment, so count on the least of them.
            None => {
                let least = running[at..].iter().fold(task.size, |least, task| least.meet(task.size));
                return free_capacity(free + least, Duration::ZERO);
            }
        }
    }
    // It waits for something that no task here holds, such as a GPU that the machine's owner is using.
    free_capacity(available, Duration::ZERO)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::QueueOrder;
    use crate::queue::tests::add;

    /// Jobs are `(cores, estimate in seconds)`. Returns the positions of those that start.
    fn starts(capacity: u32, running: &[(u32, Option<u64>)], waiting: &[(u32, Option<u64>)]) -> Vec<u64> {
        let mut queue = JobQueue::new(QueueOrder::Arrival, Resources::cores(capacity));
        for (job, &(cores, estimate)) in (0..).zip(waiting) {
            add(&mut queue, job, cores, estimate, |_| ());
        }
        let free = capacity - running.iter().map(|task| task.0).sum::<u32>();
        let running = running.iter().map(|&(cores, left)| RunningTask {
            size: Resources::cores(cores),
            left: left.map(Duration::from_secs),
        });
        plan(&queue, &Capacity::cores(capacity), Resources::cores(free), running)
            .start
            .iter()
            .map(|job| job.job.0)
            .collect()
    }

    #[test]
    fn jobs_start_in_order_while_they_fit() {
        assert_eq!(starts(4, &[], &[(2, None), (1, None), (1, None), (1, None)]), [0, 1, 2]);
    }

    #[test]
    fn only_a_job_that_ends_in_time_goes_ahead_of_a_wide_one() {
        let waiting = [(4, None), (1, Some(200)), (1, None), (1, Some(50))];
        assert_eq!(starts(4, &[(2, Some(100))], &waiting), [3]);
    }

    #[test]
    fn a_long_job_may_use_cores_that_the_first_will_not_need() {
        assert_eq!(starts(4, &[(2, Some(100))], &[(3, None), (1, None), (1, None)]), [1]);
    }

    #[test]
    fn nothing_bets_on_a_running_job_without_an_estimate() {
        assert_eq!(starts(4, &[(2, None)], &[(4, None), (1, Some(1))]), [0; 0]);
    }

    #[test]
    fn a_job_too_wide_for_the_site_holds_nothing_up() {
        assert_eq!(starts(4, &[], &[(8, None), (4, None)]), [1]);
    }
}
