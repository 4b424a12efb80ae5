//! How many short tasks a site takes ahead, so that its cores do not idle for each sync or round trip.

use std::time::Duration;

use common::{FreeCapacity, Resources, TaskSize};

/// A task counts as short if it takes at most this many times as long as refilling its core does.
const SHORT_TASK_FACTOR: u32 = 10;
/// The work that is taken ahead beyond two refills, so that one write and one message serve many tasks.
const EXTRA_WORK: Duration = Duration::from_millis(150);

/// The usual length of one job's tasks.
#[derive(Clone, Copy, Debug, Default)]
pub struct TypicalRunTime(Option<Duration>);

impl TypicalRunTime {
    /// No process starts and ends in much less than this, which bounds how many tasks are taken ahead.
    pub const LEAST: Duration = Duration::from_millis(1);

    pub fn sample(&mut self, elapsed: Duration) {
        let elapsed = elapsed.min(Duration::from_secs(1 << 30));
        self.0 = Some(self.0.map_or(elapsed, |mean| (mean * 7 + elapsed) / 8));
    }

    /// Raises the mean to `waited`. Tasks have queued that long behind others, so those are not as short as they
    /// seemed.
    pub fn overrun(&mut self, waited: Duration) {
        self.0 = self.0.max(Some(waited));
    }

    pub fn mean(self) -> Option<Duration> {
        self.0
    }

    /// Returns the mean rounded up to a power of two, so that it seldom changes and requests need not be repeated.
    pub fn get(self) -> Option<Duration> {
        self.0
            .map(|mean| Duration::from_micros((mean.max(Self::LEAST).as_micros() as u64).next_power_of_two()))
    }
}

/// Adds to `free_capacity` the work that may queue behind short tasks, beyond what is `queued` already.
///
/// `refill` is the time from when a core falls idle until a new task starts on it. `claimed` gives the resources
/// that the claimed tasks of each typical length ask for, shortest first. `excess` is how many more cores all
/// claimed tasks ask for than the site has.
pub fn look_ahead(
    free_capacity: FreeCapacity,
    refill: Duration,
    (claimed, excess): (impl Iterator<Item = (Duration, Resources)>, u32),
    queued: impl Iterator<Item = TaskSize>,
) -> FreeCapacity {
    let mut quick = Resources::default();
    let mut work = Duration::ZERO;
    let mut depth = Duration::ZERO;
    for (typical, size) in claimed.take_while(|&(typical, _)| typical <= refill * SHORT_TASK_FACTOR) {
        quick = quick + size;
        work += typical * size.cores;
        depth += typical.max(refill * 2 + EXTRA_WORK) * size.cores;
    }
    let waiting = f64::from(excess.min(quick.cores)) / f64::from(quick.cores.max(1));
    let mut ahead = depth.mul_f64(1.0 - waiting).saturating_sub(work.mul_f64(waiting));
    quick.cores = quick.cores.saturating_sub(excess);
    for task_size in queued {
        ahead = ahead.saturating_sub(task_size.work().unwrap_or(Duration::MAX));
    }
    FreeCapacity { short_task_resources: quick, queueable_work: ahead, ..free_capacity }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many more tasks one core takes, when `waiting` are claimed behind the one that runs.
    fn batch(task_ms: u64, refill_ms: u64, waiting: u32) -> usize {
        let typical = Duration::from_millis(task_ms);
        let task_size = TaskSize { size: Resources::cores(1), typical: Some(typical), ..TaskSize::default() };
        let claimed = ([(typical, Resources::cores(1 + waiting))].into_iter(), waiting);
        let mut free_capacity =
            look_ahead(FreeCapacity::default(), Duration::from_millis(refill_ms), claimed, [].into_iter());
        (0..).take_while(|_| free_capacity.take(task_size)).count()
    }

    #[test]
    fn the_batch_covers_the_round_trip_and_long_tasks_get_none() {
        assert_eq!(batch(10, 50, 0), 25);
        assert_eq!(batch(10, 50, 7), 18);
        assert_eq!(batch(200, 50, 0), 1);
        assert_eq!(batch(200, 50, 1), 0);
        assert_eq!(batch(1_000, 50, 0), 0);
    }
}
