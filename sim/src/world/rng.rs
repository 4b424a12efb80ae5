//! The world's only source of randomness.

use std::ops::RangeBounds;
use std::time::Duration;

use uuid::Uuid;

/// A random number generator. A seed replays a run only if the draws are made in the same order.
pub struct SeededRng(fastrand::Rng);

impl SeededRng {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.0.f64() < probability
    }

    pub fn number(&mut self, range: impl RangeBounds<u64>) -> u64 {
        self.0.u64(range)
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.number(0..count as u64) as usize
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        Duration::from_micros(self.number(0..=longest.as_micros() as u64))
    }

    /// Draws a time that is spread over orders of magnitude, so that both near misses and long waits are common.
    pub fn span(&mut self, longest: Duration) -> Duration {
        let scale = 1 << self.number(0..8);
        self.up_to(longest / scale)
    }

    pub fn uuid(&mut self) -> Uuid {
        Uuid::from_u128(self.0.u128(1..))
    }
}
