//! Whether a move pays: wait, transfer and run together must end sooner there.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::StartForecast;

/// With nothing to go by, a wait at home is taken to last at least this long.
const MIN_GUESSED_WAIT: Duration = Duration::from_secs(1);

/// What a task is predicted to take at home and at one other site, which has room for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveEstimate {
    /// At home. `None` if it cannot run there.
    pub wait: Option<Duration>,
    /// The wait rests on tasks of unknown length.
    pub is_guess: bool,
    /// The round trip, and the time for the inputs that the site lacks.
    pub transfer: Duration,
    /// The wait there, if that is a cluster.
    #[serde(default)]
    pub queue: Duration,
    /// At home and there, if the task's length is known.
    pub runs: Option<(Duration, Duration)>,
}

impl MoveEstimate {
    /// From the offer to the end, there. A task of unknown length counts as nothing.
    pub fn abroad(self) -> Duration {
        self.transfer.saturating_add(self.queue).saturating_add(self.runs.unwrap_or_default().1)
    }

    /// The wait at home beyond which the move pays.
    pub fn break_even(self) -> Duration {
        self.abroad().saturating_sub(self.runs.unwrap_or_default().0)
    }

    /// Fills in the wait, and returns how many of a job's `tasks` would end sooner there.
    pub fn weigh(&mut self, home: Option<StartForecast>, tasks: u64) -> u64 {
        let Some(StartForecast { mut first, mut last, is_guess, .. }) = home else { return tasks };
        if is_guess {
            // What it waits for is as likely to be as long as itself. So a long task risks a transfer, and a short one does not.
            first = first.max(self.runs.unwrap_or_default().0).max(MIN_GUESSED_WAIT);
            last = last.max(first);
        }
        let even = self.break_even();
        let stays = !even.is_zero() && even >= first;
        (self.wait, self.is_guess) = (Some(if stays { last } else { first }), is_guess);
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
