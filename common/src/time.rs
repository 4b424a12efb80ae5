//! Points in time as plain values. Callers read the clocks, and the crates without I/O never do.

use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Microseconds on one process's monotonic clock. Every timer uses this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

/// Milliseconds since 1970, for people to read. It may jump.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WallTime(pub u64);

/// Both clocks, read together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub time: Time,
    pub wall: WallTime,
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// The result is zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

impl Sub for WallTime {
    type Output = Duration;

    /// The result is zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl From<std::time::SystemTime> for WallTime {
    fn from(time: std::time::SystemTime) -> Self {
        Self(time.duration_since(std::time::UNIX_EPOCH).map_or(0, |span| span.as_millis() as u64))
    }
}

impl WallTime {
    /// A time later than any other.
    pub const END: Self = Self(u64::MAX);
}

impl Add<Duration> for WallTime {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

/// The time from `start`, up to but not including `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    pub start: WallTime,
    pub end: WallTime,
}

impl Period {
    pub fn length(self) -> Duration {
        self.end - self.start
    }

    pub fn contains(self, moment: WallTime) -> bool {
        (self.start..self.end).contains(&moment)
    }

    /// Returns the overlap of two periods, if they have one.
    pub fn meet(self, other: Self) -> Option<Self> {
        let both = Self { start: self.start.max(other.start), end: self.end.min(other.end) };
        if both.start < both.end { Some(both) } else { None }
    }
}
