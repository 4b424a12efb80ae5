//! Starts jobs in turn, with EASY backfill: nothing may delay the first job that has to wait.

use std::time::Duration;

use common::{Kit, Resources, Shape, Window};

use crate::{Queue, Waiting, Walk};

/// Jobs passed over in one decision, which bounds its cost however long the queue is.
pub const DEPTH: usize = 1_000;

/// A task that has run this long has shown that it is no short one.
const SETTLED: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct Running {
    pub size: Resources,
    /// `None` if there is nothing to go by.
    pub left: Option<Duration>,
}

impl Running {
    pub fn new(shape: Shape, age: Duration) -> Self {
        let again = (shape.estimate.is_none() && age >= SETTLED).then_some(age);
        Self { size: shape.size, left: shape.bound().map(|bound| bound.saturating_sub(age)).max(again) }
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// What to start now. `tasks` is how many of each.
    pub start: Vec<Waiting>,
    /// The room left afterwards, for guests.
    pub window: Window,
}

/// Decides what starts at a site that has `kit`, of which `free` is idle.
pub fn plan(queue: &Queue, kit: &Kit, free: Resources, running: impl Iterator<Item = Running>) -> Plan {
    let (mut start, mut window) = (Vec::new(), Window::open(free));
    if window.is_shut() {
        return Plan::default();
    }
    let mut walk = queue.for_home(kit);
    while let Some(first) = walk.next() {
        let tasks = window.take_up_to(first.tasks, first.shape);
        start.extend((tasks > 0).then_some(Waiting { tasks, ..first }));
        if window.is_shut() {
            break;
        }
        if tasks < first.tasks {
            let starting = start
                .iter()
                .flat_map(|job: &Waiting| (0..job.tasks).map(|_| Running::new(job.shape, Duration::ZERO)));
            window = window_before(first.shape.size, window.free, running.chain(starting).collect());
            walk.skip_line();
            start.extend(fill(&mut window, walk, Some));
            break;
        }
    }
    Plan { start, window }
}

/// Takes from `walk`, in order, as many tasks as fit. `terms` may turn an entry down, or change its shape and count.
pub fn fill(
    window: &mut Window,
    mut walk: Walk<'_>,
    mut terms: impl FnMut(Waiting) -> Option<Waiting>,
) -> Vec<Waiting> {
    let (mut taken, mut passed) = (Vec::new(), 0);
    walk.skip_classes_over(window.free + window.quick);
    while !window.is_shut()
        && passed < DEPTH
        && let Some(entry) = walk.next()
    {
        let fits = window.fits(entry.shape);
        let job = fits.then(|| terms(entry)).flatten();
        let tasks = job.map_or(0, |job| window.take_up_to(job.tasks, job.shape));
        taken.extend(job.filter(|_| tasks > 0).map(|job| Waiting { tasks, ..job }));
        passed += usize::from(tasks == 0);
        if !fits {
            walk.skip_line();
        }
    }
    taken
}

/// The room that can be used without delaying a task of `size`, which does not fit in `free`.
pub(crate) fn window_before(size: Resources, free: Resources, mut running: Vec<Running>) -> Window {
    running.sort_unstable_by_key(|task| (task.left.is_none(), task.left, task.size));
    let window = |available: Resources, until| Window {
        spare: (available - size).meet(free),
        until,
        ..Window::open(free)
    };
    let mut available = free;
    for (at, task) in running.iter().enumerate() {
        available = available + task.size;
        match task.left {
            Some(until) if available.covers(size) => return window(available, until),
            Some(_) => {}
            // Without an estimate, any of the rest may end at any moment, so count on the least of them.
            None => {
                let least = running[at..].iter().fold(task.size, |least, task| least.meet(task.size));
                return window(free + least, Duration::ZERO);
            }
        }
    }
    // It waits for something that no task here holds, such as a GPU that the machine's owner is using.
    window(available, Duration::ZERO)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Order;
    use crate::queue::tests::add;

    /// Jobs are `(cores, estimate in seconds)`. Returns the positions of those that start.
    fn starts(capacity: u32, running: &[(u32, Option<u64>)], waiting: &[(u32, Option<u64>)]) -> Vec<u64> {
        let mut queue = Queue::new(Order::Arrival, Resources::cores(capacity));
        for (job, &(cores, estimate)) in (0..).zip(waiting) {
            add(&mut queue, job, cores, estimate, |_| ());
        }
        let free = capacity - running.iter().map(|task| task.0).sum::<u32>();
        let running = running.iter().map(|&(cores, left)| Running {
            size: Resources::cores(cores),
            left: left.map(Duration::from_secs),
        });
        plan(&queue, &Kit::cores(capacity), Resources::cores(free), running)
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
