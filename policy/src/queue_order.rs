//! Decides which waiting job comes first.

use std::time::Duration;

use common::TaskSize;

/// The seconds of handicap for each second of expected run time.
const HANDICAP_FACTOR: u32 = 4;
/// The largest handicap for a task of one core.
const MAX_ONE_CORE_HANDICAP: Duration = Duration::from_secs(9 * 3_600);
/// Each doubling of a task's cores raises its largest handicap by this much.
const MAX_HANDICAP_PER_DOUBLING: Duration = Duration::from_secs(7 * 3_600);

/// The order of waiting jobs that have the same priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QueueOrder {
    /// A job queues as if it had come later, by a handicap that grows with its expected length.
    /// The handicap has a bound, so nobody starves.
    #[default]
    Shortest,
    Arrival,
}

impl QueueOrder {
    /// How much later than its arrival a task queues, at a site with `cores`. Returns `None` if that needs the
    /// task's length, and it is unknown.
    pub(crate) fn handicap(self, task_size: TaskSize, cores: u32) -> Option<Duration> {
        match self {
            Self::Shortest => Some(
                task_size
                    .expected?
                    .saturating_mul(HANDICAP_FACTOR)
                    .min(max_handicap(task_size.size.cores, cores)),
            ),
            Self::Arrival => Some(Duration::ZERO),
        }
    }
}

/// A wide task keeps more others waiting, so its handicap may be larger. But one that needs most of the site must
/// also wait for the site to empty, and should not pay twice.
fn max_handicap(width: u32, cores: u32) -> Duration {
    let width = width.max(1);
    let share = f64::from(width - 1) / f64::from(cores.max(1));
    (MAX_ONE_CORE_HANDICAP + MAX_HANDICAP_PER_DOUBLING * width.ilog2()).mul_f64(1.0 - share.min(0.75))
}
