//! Predicts whether moving a task pays: it must end sooner at the other site, counting the wait, the transfer and
//! the run.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::StartForecast;

/// A wait at home that cannot be predicted is assumed to last at least this long.
const MIN_GUESSED_WAIT: Duration = Duration::from_secs(1);

/// What a task is predicted to take at home and at one other site, which has room for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveEstimate {
    /// The wait at home, or `None` if the task cannot run there.
    pub wait: Option<Duration>,
    /// Whether the wait at home depends on tasks of unknown length.
    pub is_guess: bool,
    /// The round trip, and the time for the inputs that the site lacks.
    pub transfer: Duration,
    /// The wait in the other site's own queue, if it is a cluster.
    #[serde(default)]
    pub queue: Duration,
    /// The run times at home and at the other site, if the task's length is known.
    pub runs: Option<(Duration, Duration)>,
}

impl MoveEstimate {
    /// The time from the offer to the task's end at the other site. An unknown run time counts as zero.
    pub fn abroad(self) -> Duration {
        self.transfer.saturating_add(self.queue).saturating_add(self.runs.unwrap_or_default().1)
    }

    /// The wait at home beyond which the move pays.
    pub fn break_even(self) -> Duration {
        self.abroad().saturating_sub(self.runs.unwrap_or_default().0)
    }

    /// Fills in the wait at home, and returns how many of a job's `tasks` would end sooner at the other site.
    pub fn weigh(&mut self, home: Option<StartForecast>, tasks: u64) -> u64 {
        let Some(StartForecast { mut first, mut last, is_guess, .. }) = home else { return tasks };
        if is_guess {
            // The tasks ahead are assumed to be as long as this one. So a long task risks a transfer, and a short
            // one does not.
            first = first.max(self.runs.unwrap_or_default().0).max(MIN_GUESSED_WAIT);
            last = last.max(first);
        }
        let even = self.break_even();
        let stays = !even.is_zero() && even >= first;
        self.wait = Some(if stays { last } else { first });
        self.is_guess = is_guess;
        if !stays {
            tasks
        } else if even >= last {
            0
        } else {
            (tasks as f64 * (last - even).div_duration_f64(last - first)).ceil() as u64
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moved(transfer: u64, runs: Option<(u64, u64)>, waits: (u64, u64), is_guess: bool) -> u64 {
        let secs = Duration::from_secs;
        let runs = runs.map(|(home, there)| (secs(home), secs(there)));
        let home = StartForecast {
            ahead: 0,
            first: secs(waits.0),
            last: secs(waits.1),
            is_guess,
            is_partial: false,
        };
        MoveEstimate { transfer: secs(transfer), runs, ..MoveEstimate::default() }.weigh(Some(home), 10)
    }

    #[test]
    fn a_slow_transfer_pays_only_for_a_task_long_enough_to_win_it_back() {
        assert_eq!(moved(60, Some((10, 5)), (20, 20), false), 0);
        assert_eq!(moved(60, Some((1_000, 500)), (20, 20), false), 10);
    }

    #[test]
    fn only_the_tail_of_an_array_goes_to_a_slower_site() {
        assert_eq!(moved(0, Some((10, 80)), (0, 100), false), 3);
    }

    #[test]
    fn behind_a_task_of_unknown_length_a_long_one_moves_and_a_short_one_waits() {
        assert_eq!(moved(60, Some((5, 5)), (2, 2), true), 0);
        assert_eq!(moved(60, Some((600, 600)), (2, 2), true), 10);
        assert_eq!(moved(60, Some((5, 5)), (61, 61), true), 10);
        assert_eq!(moved(0, None, (0, 0), true), 10);
    }
}
