//! The relative speed of a site's cores.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// One core's speed, in thousandths of the reference core's. Only the ratio of two matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "u32")]
pub struct Speed(u32);

impl Speed {
    pub const ONE: Self = Self(1_000);
    pub const RANGE: std::ops::RangeInclusive<f64> = 0.01..=100.0;
    /// Speeds within this factor count as equal, since no measurement tells them apart.
    const MEASUREMENT_NOISE: f64 = 1.1;

    /// Makes a speed from a factor, which is clamped to [`Self::RANGE`].
    pub fn new(factor: f64) -> Self {
        ((factor * 1_000.0).round() as u32).into()
    }

    pub fn factor(self) -> f64 {
        f64::from(self.0) / 1_000.0
    }

    pub fn is_faster_than(self, other: Self) -> bool {
        self.factor() > other.factor() * Self::MEASUREMENT_NOISE
    }

    /// How long something that takes `span` at this speed takes at `other`.
    pub fn convert(self, span: Duration, other: Self) -> Duration {
        if self.is_faster_than(other) || other.is_faster_than(self) {
            scale(span, self.factor() / other.factor())
        } else {
            span
        }
    }
}

impl Default for Speed {
    fn default() -> Self {
        Self::ONE
    }
}

impl From<u32> for Speed {
    fn from(thousandths: u32) -> Self {
        Self(thousandths.clamp(10, 100_000))
    }
}

/// Multiplies a duration, and saturates where [`Duration::mul_f64`] would panic.
pub fn scale(span: Duration, factor: f64) -> Duration {
    Duration::try_from_secs_f64(span.as_secs_f64() * factor).unwrap_or(Duration::MAX)
}
