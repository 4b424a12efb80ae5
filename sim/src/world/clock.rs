//! One machine's two clocks, neither of which need agree with true time.

use std::time::Duration;

use common::{Now, Time, WallTime};

const MILLION: u64 = 1_000_000;
/// The time at which every run starts, by a correct wall clock.
const EPOCH_MS: u64 = 1_800_000_000_000;

/// A monotonic clock that runs fast or slow, and a wall clock that may be set wrong.
pub struct SkewedClock {
    /// How many microseconds the monotonic clock advances in a true second.
    rate: u64,
    /// The true time at which the monotonic clock read `origin`.
    since: Time,
    origin: Time,
    wall_error_ms: i64,
}

impl SkewedClock {
    pub fn new(skew_ppm: i64) -> Self {
        Self {
            rate: MILLION.saturating_add_signed(skew_ppm),
            since: Time(0),
            origin: Time(0),
            wall_error_ms: 0,
        }
    }

    /// Makes the monotonic clock read `origin` now, since each process counts from a point of its own.
    pub fn restart(&mut self, now: Time, origin: Time) {
        (self.since, self.origin) = (now, origin);
    }

    pub fn set_wall_error(&mut self, ms: i64) {
        self.wall_error_ms = ms;
    }

    pub fn read(&self, now: Time) -> Now {
        let passed = u128::from(now.0 - self.since.0) * u128::from(self.rate) / u128::from(MILLION);
        let wall = WallTime((EPOCH_MS + now.0 / 1_000).saturating_add_signed(self.wall_error_ms));
        Now { time: Time(self.origin.0 + passed as u64), wall }
    }

    /// The first true time at which the monotonic clock has reached `reading`.
    pub fn when(&self, reading: Time) -> Time {
        let passed = ((reading - self.origin).as_micros() * u128::from(MILLION)).div_ceil(self.rate.into());
        self.since + Duration::from_micros(passed as u64)
    }
}
