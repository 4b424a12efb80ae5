//! Which waiting job comes first.

use std::time::Duration;

use common::TaskSize;

/// The handicap for each second of expected length.
const HANDICAP_FACTOR: u32 = 4;
/// The most for a task of one core.
const MAX_ONE_CORE_HANDICAP: Duration = Duration::from_secs(9 * 3_600);
/// And what each doubling of its cores adds.
const MAX_HANDICAP_PER_DOUBLING: Duration = Duration::from_secs(7 * 3_600);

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
    /// At a site with `cores`. `None` if the job's length is unknown.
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

/// A wide task keeps more others waiting, so it yields for longer. But one that needs most of the site
/// will also wait for it to empty, and must not pay twice.
fn max_handicap(width: u32, cores: u32) -> Duration {
    let width = width.max(1);
    let share = f64::from(width - 1) / f64::from(cores.max(1));
    (MAX_ONE_CORE_HANDICAP + MAX_HANDICAP_PER_DOUBLING * width.ilog2()).mul_f64(1.0 - share.min(0.75))
}
