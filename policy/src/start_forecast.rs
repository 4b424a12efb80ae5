//! Predicts when waiting jobs will start at their own site, by simulating the queue.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use common::{Capacity, JobNo, Resources, SiteForecast, scale};

use crate::{JobQueue, QueueEntry, QueueIter};

/// The most queue entries that are simulated, which bounds the cost of a forecast. Later ones get a lower bound.
const MAX_ENTRIES: usize = 2_000;
/// The most tasks of one entry that are simulated one by one. The rest are assumed to follow at the same rate.
const MAX_TASKS_PER_ENTRY: u64 = 64;

/// A task that holds cores now.
#[derive(Clone, Copy, Debug)]
pub struct BusyTask {
    pub size: Resources,
    pub age: Duration,
    pub expected: Option<Duration>,
}

/// How long a job should wait at its own site. Backfill and other sites can only shorten these waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StartForecast {
    /// Tasks that come before the job's, counted up to a bound.
    pub ahead: u64,
    /// The wait of the job's first task.
    pub first: Duration,
    /// The wait of the job's last task.
    pub last: Duration,
    /// Whether the waits depend on tasks whose length is unknown or has been overrun. Such a task is assumed to run
    /// as long again as it has so far.
    pub is_guess: bool,
    /// Whether the job is too far back to be simulated, so that all of these figures are only lower bounds.
    pub is_partial: bool,
}

/// A simulation of the queue, which advances only as far as the jobs that it is asked about.
pub struct QueueProjection<'a> {
    entries: QueueIter<'a>,
    site_forecast: SiteForecast,
    cores: u32,
    free: Resources,
    /// The resources that are claimed beyond what the site has. Nothing comes free until that work has run.
    overcommitted: Resources,
    ends: BinaryHeap<Reverse<(Duration, bool, Resources)>>,
    /// The length assumed for a waiting task whose own is unknown: the age of the oldest such task that is running.
    unknown_length: Duration,
    /// The forecast for the next task to be simulated.
    next: StartForecast,
    simulated: BTreeMap<JobNo, StartForecast>,
}

impl<'a> QueueProjection<'a> {
    /// Starts a simulation of a site that has `capacity`, of which `free` is idle.
    pub fn new(
        queue: &'a JobQueue,
        (capacity, site_forecast): (&Capacity, SiteForecast),
        free: Resources,
        running: impl Iterator<Item = BusyTask>,
    ) -> Self {
        let mut unknown_length = Duration::ZERO;
        let mut held = Resources::default();
        let ends = running.map(|BusyTask { size, age, expected }| {
            let left = expected
                .and_then(|length| site_forecast.run_time(length, site_forecast.speed).checked_sub(age));
            held = held + size;
            if left.is_none() {
                unknown_length = unknown_length.max(age);
            }
            Reverse((left.unwrap_or(age), left.is_none(), size))
        });
        let ends = ends.collect();
        let cores = capacity.resources.cores.max(1);
        let next = StartForecast {
            ahead: 0,
            first: Duration::ZERO,
            last: site_forecast.wait,
            is_guess: false,
            is_partial: false,
        };
        let overcommitted = held - capacity.resources;
        Self {
            overcommitted,
            entries: queue.for_home(capacity),
            site_forecast,
            cores,
            free,
            ends,
            unknown_length,
            next,
            simulated: BTreeMap::new(),
        }
    }

    /// Forecasts a job's start. Returns `None` if it has no waiting task that could run here.
    pub fn of(&mut self, job: JobNo) -> Option<StartForecast> {
        while !self.simulated.contains_key(&job) {
            if self.simulated.len() >= MAX_ENTRIES {
                return Some(StartForecast {
                    is_guess: true,
                    is_partial: true,
                    first: self.next.last,
                    ..self.next
                });
            }
            let entry = self.entries.next()?;
            let forecast = self.simulate(entry);
            self.simulated.entry(entry.job).or_insert(forecast);
        }
        Some(self.simulated[&job])
    }

    fn simulate(&mut self, QueueEntry { task_size, tasks, .. }: QueueEntry) -> StartForecast {
        let known =
            task_size.expected.map(|length| self.site_forecast.run_time(length, self.site_forecast.speed));
        let length = known.unwrap_or(self.unknown_length);
        let next = &mut self.next;
        let simulated = tasks.min(MAX_TASKS_PER_ENTRY);
        let mut is_guess = false;
        for task in 0..simulated {
            while !self.free.covers(task_size.size) {
                // If nothing is left to end, the task is waiting for the machine's owner to free a GPU.
                let end = self.ends.pop().unwrap_or(Reverse((Duration::MAX, true, task_size.size)));
                let Reverse((at, guessed, size)) = end;
                next.last = next.last.max(at);
                next.is_guess |= guessed;
                self.free = self.free + (size - self.overcommitted);
                self.overcommitted = self.overcommitted - size;
            }
            if task == 0 {
                next.first = next.last;
                is_guess = next.is_guess;
            }
            self.free = self.free - task_size.size;
            self.ends.push(Reverse((next.last.saturating_add(length), known.is_none(), task_size.size)));
        }
        if tasks > simulated {
            let gap = (next.last - next.first) / simulated as u32;
            let gap = gap.max(scale(length, f64::from(task_size.size.cores) / f64::from(self.cores)));
            next.last = next.last.saturating_add(scale(gap, (tasks - simulated) as f64));
            next.is_guess |= known.is_none();
        }
        let forecast = StartForecast { is_guess, ..*next };
        next.ahead = next.ahead.saturating_add(tasks);
        forecast
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::QueueOrder;
    use crate::queue::tests::add;

    /// Two cores, both held by a task 3 s old. Then come `tasks` narrow ones, and a wide one, of 10 s each.
    fn wait(expected: Option<u64>, tasks: u64) -> (u64, u64, bool) {
        let mut queue = JobQueue::new(QueueOrder::Arrival, Resources::cores(2));
        add(&mut queue, 1, 1, Some(10), |entry| entry.tasks = tasks);
        add(&mut queue, 2, 2, Some(10), |_| ());
        let (age, expected) = (Duration::from_secs(3), expected.map(Duration::from_secs));
        let running = [BusyTask { size: Resources::cores(2), age, expected }].into_iter();
        let mut projection = QueueProjection::new(
            &queue,
            (&Capacity::cores(2), SiteForecast::default()),
            Resources::default(),
            running,
        );
        let forecast = projection.of(JobNo(2)).unwrap();
        (forecast.ahead, forecast.first.as_secs(), forecast.is_guess)
    }

    #[test]
    fn the_wait_adds_up_what_is_ahead() {
        assert_eq!(wait(Some(8), 3), (3, 25, false));
    }

    #[test]
    fn a_task_of_unknown_or_overrun_length_is_given_as_long_again() {
        assert_eq!(wait(None, 3), (3, 23, true));
        assert_eq!(wait(Some(1), 3), (3, 23, true));
    }

    #[test]
    fn a_million_tasks_ahead_are_not_played_one_by_one() {
        assert!(wait(Some(8), 1_000_000).1.abs_diff(5_000_005) <= 10);
    }
}
