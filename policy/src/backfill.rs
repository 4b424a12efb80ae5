//! First come, first served, with EASY backfill: nothing may delay the first job that has to wait.

use std::time::Duration;

use common::{Kit, Resources, Window};

use crate::{Queue, Waiting};

/// Jobs passed over in one decision, which bounds its cost however long the queue is.
const DEPTH: usize = 1_000;

#[derive(Clone, Copy, Debug)]
pub struct Running {
    pub size: Resources,
    /// By the estimate. `None` if there is none.
    pub left: Option<Duration>,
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
    for first in queue.for_home(kit) {
        let tasks = (0..first.tasks).take_while(|_| window.take(first.shape)).count() as u64;
        start.extend((tasks > 0).then_some(Waiting { tasks, ..first }));
        if window.is_shut() {
            break;
        }
        if tasks < first.tasks {
            let starting = start.iter().flat_map(|job: &Waiting| {
                (0..job.tasks).map(|_| Running { size: job.shape.size, left: job.shape.estimate })
            });
            let free = window.free;
            window = window_before(first.shape.size, free, running.chain(starting).collect());
            let later = queue.in_order(|class| class.suits_home(kit) && free.covers(class.kit.resources));
            let backfilled = fill(&mut window, later.filter(|job| job.turn() > first.turn()));
            start.extend(backfilled);
            break;
        }
    }
    Plan { start, window }
}

/// Takes from `candidates`, in order, as many tasks as fit.
pub fn fill(window: &mut Window, candidates: impl Iterator<Item = Waiting>) -> Vec<Waiting> {
    let (mut taken, mut passed) = (Vec::new(), 0);
    for job in candidates {
        if window.is_shut() || passed == DEPTH {
            break;
        }
        match (0..job.tasks).take_while(|_| window.take(job.shape)).count() as u64 {
            0 => passed += 1,
            tasks => taken.push(Waiting { tasks, ..job }),
        }
    }
    taken
}

/// The room that can be used without delaying a task of `size`, which does not fit in `free`.
fn window_before(size: Resources, free: Resources, mut running: Vec<Running>) -> Window {
    running.sort_by_key(|task| (task.left.is_none(), task.left));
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
    use common::{JobNo, Shape};

    use super::*;
    use crate::Reach;

    /// Jobs are `(cores, estimate in seconds)`. Returns the positions of those that start.
    fn starts(capacity: u32, running: &[(u32, Option<u64>)], waiting: &[(u32, Option<u64>)]) -> Vec<u64> {
        let mut queue = Queue::default();
        for (job, &(cores, estimate)) in (0..).zip(waiting) {
            let shape = Shape {
                size: Resources::cores(cores),
                estimate: estimate.map(Duration::from_secs),
                typical: None,
            };
            queue.set(
                &Kit::cores(cores).into(),
                Waiting { job: JobNo(job), reach: Reach::Anywhere, shape, tasks: 1, priority: 0 },
            );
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
