//! How many short tasks a site takes ahead, so that its cores do not idle for each round trip.

use std::time::Duration;

use common::{Resources, Shape, Window};

/// A core counts as quick if refilling it on demand would waste over a tenth of its time.
const QUICK: u32 = 10;

/// The usual length of one job's tasks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Typical(Option<Duration>);

impl Typical {
    pub fn sample(&mut self, elapsed: Duration) {
        let elapsed = elapsed.min(Duration::from_secs(1 << 30));
        self.0 = Some(self.0.map_or(elapsed, |mean| (mean * 7 + elapsed) / 8));
    }

    pub fn mean(self) -> Option<Duration> {
        self.0
    }

    /// Rounded up to a power of two, so that it seldom changes and requests need no repeating.
    pub fn get(self) -> Option<Duration> {
        self.0.map(|mean| Duration::from_micros((mean.as_micros() as u64).max(256).next_power_of_two()))
    }
}

/// Adds to `window` the work that may queue behind `running`, beside what is `queued` already.
/// `refill` is the time from a core's falling idle to a new guest's starting on it.
/// `running` is what tasks of each typical length hold, shortest first.
pub fn look_ahead(
    window: Window,
    refill: Duration,
    running: impl Iterator<Item = (Duration, Resources)>,
    queued: impl Iterator<Item = Shape>,
) -> Window {
    let (mut quick, mut ahead) = (Resources::default(), Duration::ZERO);
    for (typical, size) in running.take_while(|&(typical, _)| typical <= refill * QUICK) {
        quick = quick + size;
        ahead += typical.max(refill * 2) * size.cores;
    }
    for shape in queued {
        ahead = ahead.saturating_sub(shape.work().unwrap_or(Duration::MAX));
    }
    Window { quick, ahead, ..window }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(task_ms: u64, refill_ms: u64) -> usize {
        let (size, typical) = (Resources::cores(1), Duration::from_millis(task_ms));
        let shape = Shape { size, typical: Some(typical), ..Shape::default() };
        let refill = Duration::from_millis(refill_ms);
        let mut window = look_ahead(Window::default(), refill, [(typical, size)].into_iter(), [].into_iter());
        (0..).take_while(|_| window.take(shape)).count()
    }

    #[test]
    fn the_batch_covers_the_round_trip_and_long_tasks_get_none() {
        assert_eq!(batch(10, 50), 10);
        assert_eq!(batch(100, 50), 1);
        assert_eq!(batch(1_000, 50), 0);
    }
}
