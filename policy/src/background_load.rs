//! Forecasts a machine's other work from samples of it.

use std::time::Duration;

use common::{BackgroundLoad, Load};

/// Work counts once it has lasted this many samples, so that a brief burst sends no report.
const SAMPLES_TO_RISE: usize = 3;
/// Work stops counting once it has been gone for this many samples.
const SAMPLES_TO_FALL: usize = 2;
const ROUNDING_STEP: u64 = Load::CORE / 2;
/// This is more than half a rounding step, so that a load between two steps does not flap.
const HYSTERESIS: u64 = ROUNDING_STEP * 7 / 10;
/// How far back the usual load looks.
const AVERAGING_PERIOD: Duration = Duration::from_secs(3_600);
/// The usual load starts as if the machine had been idle for this long.
const INITIAL_IDLE_TIME: Duration = Duration::from_secs(600);

/// Turns samples of a machine's other work into a forecast that seldom changes. All loads are in thousandths of a
/// core.
#[derive(Debug, Default)]
pub struct BackgroundForecaster {
    /// The latest samples, newest first.
    recent: [u64; SAMPLES_TO_RISE],
    mean: f64,
    sampled_for: Duration,
    reported: BackgroundLoad,
}

impl BackgroundForecaster {
    /// Takes the mean load over the last `span`. Returns the forecast if that has changed.
    pub fn sample(&mut self, span: Duration, load: u64) -> Option<BackgroundLoad> {
        self.recent.rotate_right(1);
        self.recent[0] = load;
        self.sampled_for = self.sampled_for.saturating_add(span);
        let weight =
            span.div_duration_f64(self.sampled_for.saturating_add(INITIAL_IDLE_TIME).min(AVERAGING_PERIOD));
        self.mean += (load as f64 - self.mean) * weight.min(1.0);

        let least = self.recent.into_iter().fold(load, u64::min);
        let most = self.recent.into_iter().take(SAMPLES_TO_FALL).fold(load, u64::max);
        let forecast = BackgroundLoad {
            next: round_with_hysteresis(self.reported.next, self.reported.next.clamp(least, most)),
            usual: round_with_hysteresis(self.reported.usual, self.mean as u64),
        };
        if forecast == self.reported {
            return None;
        }
        self.reported = forecast;
        Some(forecast)
    }
}

/// Rounds `load` to the nearest step, unless the value that was last `reported` is near enough to keep.
fn round_with_hysteresis(reported: u64, load: u64) -> u64 {
    if reported.abs_diff(load) < HYSTERESIS {
        reported
    } else {
        load.saturating_add(ROUNDING_STEP / 2) / ROUNDING_STEP * ROUNDING_STEP
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use super::*;

    /// The second at which each forecast comes, with its next and its usual load.
    fn reported(loads: impl IntoIterator<Item = u64>) -> Vec<(u64, u64, u64)> {
        let mut forecaster = BackgroundForecaster::default();
        let sample = |(second, load)| {
            let BackgroundLoad { next, usual } = forecaster.sample(Duration::from_secs(1), load)?;
            Some((second, next, usual))
        };
        (1..).zip(loads).filter_map(sample).collect()
    }

    #[test]
    fn an_idle_machine_that_flickers_tells_nothing() {
        let minute = repeat_n(80, 58).chain([4_000, 4_000]);
        assert_eq!(reported(minute.cycle().take(10_000)), []);
    }

    #[test]
    fn work_counts_once_it_has_lasted_and_until_it_has_gone() {
        let loads = [1_950, 2_000, 2_040, 0, 1_980, 2_000, 30, 0];
        assert_eq!(reported(loads), [(3, 2_000, 0), (8, 0, 0)]);
    }

    #[test]
    fn a_steady_load_between_two_steps_settles_for_good() {
        let reported =
            reported(repeat_n([1_200, 1_300], 3).flatten().chain([1_180; 3]).cycle().take(100_000));
        assert!(reported.len() <= 3 && reported.iter().all(|&(_, next, _)| next == 1_000), "{reported:?}");
    }

    #[test]
    fn the_usual_load_outlasts_a_pause_and_counts_bursts() {
        assert_eq!(reported(repeat_n(4_000, 20_000).chain([0; 60])).last(), Some(&(20_002, 0, 4_000)));
        let (_, next, usual) = reported([4_000, 0].into_iter().cycle().take(20_000)).pop().unwrap();
        assert_eq!((next, usual), (0, 2_000));
    }
}
