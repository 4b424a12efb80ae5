//! The agent's source of the times that it gives to the scheduler.

use std::time::{Duration, Instant, SystemTime};

use common::{Now, Time};

/// Counts the scheduler's [`Time`] from the agent's start.
#[derive(Clone, Copy)]
pub struct AgentClock(Instant);

impl AgentClock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Now {
        Now { time: Time(0) + self.0.elapsed(), wall: SystemTime::now().into() }
    }

    pub(super) fn instant_of(self, time: Time) -> Instant {
        self.0 + Duration::from_micros(time.0)
    }
}
