//! Which waiting job comes first.

use std::time::Duration;

use common::Shape;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// A job queues as if it had come later by a handicap that grows with its expected length.
    #[default]
    Shortest,
    Arrival,
}

/// No job is passed by one that came this much later.
const LONGEST_HANDICAP: Duration = Duration::from_secs(6 * 3_600);

impl Order {
    /// `None` if the job's length is unknown.
    pub(crate) fn handicap(self, shape: Shape) -> Option<Duration> {
        match self {
            Self::Shortest => Some(shape.expected?.saturating_mul(2).min(LONGEST_HANDICAP)),
            Self::Arrival => Some(Duration::ZERO),
        }
    }
}
