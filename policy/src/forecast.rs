//! When a waiting job should start at its own site, going by the estimates.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use common::{JobNo, Kit, Resources};

use crate::{Queue, Running};

/// Tasks played through before giving up, which bounds the cost of asking.
const STEPS: u64 = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forecast {
    /// Tasks that come before it, counted up to a bound.
    pub ahead: u64,
    /// `None` if it depends on a task without an estimate. Backfill and other sites can only bring it forward.
    pub wait: Option<Duration>,
}

/// `None` if the job has no task waiting that could run here.
pub fn forecast(
    queue: &Queue,
    kit: &Kit,
    mut free: Resources,
    running: impl Iterator<Item = Running>,
    job: JobNo,
) -> Option<Forecast> {
    let mut ends: BinaryHeap<_> = running.filter_map(|task| Some(Reverse((task.left?, task.size)))).collect();
    let (mut now, mut ahead) = (Some(Duration::ZERO), 0);
    for entry in queue.for_home(kit) {
        let size = entry.shape.size;
        let tasks = if entry.job == job { 1 } else { entry.tasks };
        now = now.filter(|_| ahead + tasks <= STEPS);
        for _ in 0..now.map_or(0, |_| tasks) {
            while now.is_some() && !free.covers(size) {
                let end = ends.pop();
                now = end.map(|Reverse((at, _))| at);
                free = end.map_or(free, |Reverse((_, size))| free + size);
            }
            free = free - size;
            let length = entry.shape.estimate.or(entry.shape.typical);
            ends.extend(now.zip(length).map(|(now, length)| Reverse((now.saturating_add(length), size))));
        }
        if entry.job == job {
            return Some(Forecast { ahead, wait: now });
        }
        ahead += tasks;
    }
    None
}

#[cfg(test)]
mod tests {
    use common::Shape;

    use super::*;
    use crate::{Reach, Waiting};

    fn wait(running: Option<u64>) -> Option<Forecast> {
        let mut queue = Queue::default();
        for (job, cores, tasks) in [(1, 1, 3), (2, 2, 1)] {
            let shape = Shape {
                size: Resources::cores(cores),
                estimate: Some(Duration::from_secs(10)),
                typical: None,
            };
            queue.set(
                &Kit::cores(cores).into(),
                Waiting { job: JobNo(job), reach: Reach::Home, shape, tasks, priority: 0 },
            );
        }
        let running = Running { size: Resources::cores(2), left: running.map(Duration::from_secs) };
        forecast(&queue, &Kit::cores(2), Resources::default(), [running].into_iter(), JobNo(2))
    }

    #[test]
    fn the_wait_adds_up_what_is_ahead_unless_an_estimate_is_missing() {
        assert_eq!(wait(Some(5)), Some(Forecast { ahead: 3, wait: Some(Duration::from_secs(25)) }));
        assert_eq!(wait(None), Some(Forecast { ahead: 3, wait: None }));
    }
}
