//! Names the planner's algorithms, and says how large a matrix each can take.

use std::fmt;
use std::str::FromStr;

use super::RunTimeMatrix;

/// Bounds tasks × tasks × machines for the heuristics that look at every waiting task in every round.
const MAX_QUADRATIC_STEPS: u64 = 20_000_000_000;
/// With fewer machines than this, a round costs no less.
const MIN_COUNTED_MACHINES: u64 = 50;

/// A way of mapping tasks to machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum Algorithm {
    /// The best of the other four, improved by local search.
    #[default]
    Default,
    Bnpp,
    MinMin,
    MaxMin,
    Sufferage,
}

/// The text names no algorithm.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no algorithm named {0:?}: use default, bnpp, min-min, max-min or sufferage")]
pub struct UnknownAlgorithm(String);

impl Algorithm {
    pub const ALL: [Self; 5] = [Self::Default, Self::Bnpp, Self::MinMin, Self::MaxMin, Self::Sufferage];

    pub fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Bnpp => "bnpp",
            Self::MinMin => "min-min",
            Self::MaxMin => "max-min",
            Self::Sufferage => "sufferage",
        }
    }

    /// The most tasks that the algorithm can map within seconds, if its time grows with their square.
    pub fn most_tasks(self, machines: usize) -> Option<usize> {
        matches!(self, Self::MaxMin | Self::Sufferage)
            .then(|| (MAX_QUADRATIC_STEPS / MIN_COUNTED_MACHINES.max(machines as u64)).isqrt() as usize)
    }

    pub fn suits(self, matrix: &RunTimeMatrix) -> bool {
        self.most_tasks(matrix.machines()).is_none_or(|most| matrix.tasks() <= most)
    }
}

impl FromStr for Algorithm {
    type Err = UnknownAlgorithm;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|algorithm| algorithm.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| UnknownAlgorithm(name.into()))
    }
}

impl TryFrom<String> for Algorithm {
    type Error = UnknownAlgorithm;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse()
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
