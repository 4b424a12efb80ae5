//! Predicts how long a task would run at a site, from its speed and the machine's other work.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Speed, scale};

/// The forecast of a machine's other work, in thousandths of a core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BackgroundLoad {
    /// The load over the next [`SiteForecast::PERIOD`].
    pub next: u64,
    /// The load after that period.
    pub usual: u64,
}

impl BackgroundLoad {
    pub fn steady(load: u64) -> Self {
        Self { next: load, usual: load }
    }
}

/// What a task that starts at a site can expect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteForecast {
    pub speed: Speed,
    /// The competing work for each core over the next [`Self::PERIOD`], in thousandths of a core.
    pub next: u32,
    /// The competing work for each core after that period.
    pub usual: u32,
    /// The time from being accepted to starting. Only a cluster has a queue of its own to wait in.
    pub wait: Duration,
}

impl SiteForecast {
    pub const PERIOD: Duration = Duration::from_secs(300);

    /// Forecasts for a site with `cores`, of which jobs will hold `used`.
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

    /// Predicts the run time of a task that takes `length` on an idle core of speed `at`. This is the time at which
    /// the integral of `1 / (1 + load)` reaches the task's run time on the idle site.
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
