//! How fast a site works: its cores' own speed, and what the machine's other work takes from that.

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

    /// Clamped to [`Self::RANGE`].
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

/// The forecast of a machine's other work, in thousandths of a core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BackgroundLoad {
    /// Over the next [`SiteForecast::PERIOD`].
    pub next: u64,
    /// After that.
    pub usual: u64,
}

impl BackgroundLoad {
    pub fn steady(load: u64) -> Self {
        Self { next: load, usual: load }
    }
}

/// What a task that starts at a site can expect. Both loads are thousandths of a rival for each core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteForecast {
    pub speed: Speed,
    pub next: u32,
    pub usual: u32,
    /// From being taken to starting. Only a cluster has a queue of its own to wait in.
    pub wait: Duration,
}

impl SiteForecast {
    pub const PERIOD: Duration = Duration::from_secs(300);

    /// For a site with `cores`, of which jobs will hold `used`.
    pub fn new(speed: Speed, cores: u32, used: u64, background: BackgroundLoad) -> Self {
        let overload = |other: u64| {
            let load = used.saturating_mul(1_000).saturating_add(other) / u64::from(cores.max(1));
            load.saturating_sub(1_000).try_into().unwrap_or(u32::MAX)
        };
        Self {
            speed,
            next: overload(background.next),
            usual: overload(background.usual),
            wait: Duration::ZERO,
        }
    }

    /// The time `t` at which the integral of `1 / (1 + load)` reaches the task's time on the idle site.
    /// The task takes `length` on an idle core of speed `at`.
    pub fn run_time(self, length: Duration, at: Speed) -> Duration {
        let idle = at.convert(length, self.speed);
        if (self.next, self.usual) == (0, 0) {
            return idle;
        }
        let [next, usual] = [self.next, self.usual].map(|load| 1.0 + f64::from(load) / 1_000.0);
        match idle.checked_sub(scale(Self::PERIOD, 1.0 / next)) {
            Some(rest) => Self::PERIOD.saturating_add(scale(rest, usual)),
            None => scale(idle, next),
        }
    }
}

/// Saturates where [`Duration::mul_f64`] would panic.
pub fn scale(span: Duration, factor: f64) -> Duration {
    Duration::try_from_secs_f64(span.as_secs_f64() * factor).unwrap_or(Duration::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_time(speed: f64, background: BackgroundLoad, seconds: u64) -> u64 {
        let site_forecast = SiteForecast::new(Speed::new(speed), 4, 4, background);
        site_forecast.run_time(Duration::from_secs(seconds), Speed::ONE).as_secs()
    }

    #[test]
    fn speed_divides_the_run_time_unless_it_is_within_the_noise() {
        assert_eq!(run_time(2.0, BackgroundLoad::default(), 100), 50);
        assert_eq!(run_time(1.05, BackgroundLoad::default(), 100), 100);
    }

    #[test]
    fn the_present_load_slows_the_first_period_and_the_usual_load_the_rest() {
        let passing = BackgroundLoad { next: 4_000, usual: 0 };
        assert_eq!(run_time(1.0, passing, 100), 200);
        assert_eq!(run_time(1.0, passing, 1_000), 1_150);
        assert_eq!(run_time(1.0, BackgroundLoad { next: 0, usual: 2_000 }, 1_000), 1_350);
    }

    #[test]
    fn other_work_that_has_cores_of_its_own_slows_nothing() {
        assert_eq!(
            SiteForecast::new(Speed::ONE, 8, 4, BackgroundLoad::steady(4_000)),
            SiteForecast::default()
        );
    }
}
