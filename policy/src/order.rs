//! Which waiting job comes first.

use std::time::Duration;

use common::Shape;

/// The handicap for each second of expected length.
const WEIGHT: u32 = 4;
/// The most for a task of one core. Each doubling of the cores adds a quarter, since a wide task
/// that takes its turn keeps more others waiting.
const LONGEST: Duration = Duration::from_secs(12 * 3_600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// A job queues as if it had come later, by a handicap that grows with its expected length.
    /// The handicap has a bound, so nobody starves.
    #[default]
    Shortest,
    Arrival,
}

impl Order {
    /// `None` if the job's length is unknown.
    pub(crate) fn handicap(self, shape: Shape) -> Option<Duration> {
        let longest = LONGEST + LONGEST / 4 * shape.size.cores.max(1).ilog2();
        match self {
            Self::Shortest => Some(shape.expected?.saturating_mul(WEIGHT).min(longest)),
            Self::Arrival => Some(Duration::ZERO),
        }
    }
}
