//! Failure detection: how often to send a heartbeat, and how much silence is too much.

use std::time::Duration;

use crate::Time;

/// A link's smoothed round trip and its spread, with TCP's gains (RFC 6298).
#[derive(Clone, Copy, Debug, Default)]
pub struct Rtt {
    mean: Duration,
    deviation: Duration,
}

impl Rtt {
    /// One long stall must not slow the detection of the next real failure.
    const MAX_SAMPLE: Duration = Duration::from_secs(2);

    pub fn sample(&mut self, rtt: Duration) {
        let rtt = rtt.clamp(Duration::from_micros(1), Self::MAX_SAMPLE);
        // An answer this quick shows that what went before measured a stall, and not the link.
        if self.mean.is_zero() || self.mean > rtt * 4 + Duration::from_millis(10) {
            *self = Self { mean: rtt, deviation: Duration::ZERO };
            return;
        }
        let rtt = rtt.min(self.mean * 2 + Duration::from_millis(10));
        self.deviation = (self.deviation * 3 + self.mean.abs_diff(rtt)) / 4;
        self.mean = (self.mean * 7 + rtt) / 8;
    }

    /// Zero until measured.
    pub fn mean(self) -> Duration {
        self.mean
    }

    /// A time within which nearly every answer comes.
    pub fn bound(self) -> Duration {
        self.mean + self.deviation * 2
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeartbeatRate {
    /// Between master and backup.
    Fast,
    /// Between the master and any other site.
    Slow,
}

impl HeartbeatRate {
    /// How late a chore may be. It is then mostly done when a heartbeat has woken the site anyway.
    pub const SLACK: Duration = Duration::from_millis(120);

    pub fn interval(self, rtt: Rtt) -> Duration {
        match self {
            Self::Fast => Duration::from_millis(45).max(rtt.mean() / 2),
            Self::Slow => Duration::from_millis(330).max(rtt.mean()),
        }
    }

    /// Added to the interval after an answer on a short link, which keeps an idle pair nearly asleep.
    pub fn rest(self, rtt: Rtt) -> Duration {
        let is_near = self == Self::Fast && rtt.mean() < Duration::from_millis(10);
        if is_near { Duration::from_millis(65) } else { Duration::ZERO }
    }

    /// Four heartbeats: at 2% loss each way, all four go missing once in 400,000 tries.
    pub fn timeout(self, rtt: Rtt) -> Duration {
        self.interval(rtt) * 4 + rtt.deviation * 2
    }
}

/// Watches one site.
#[derive(Clone, Copy, Debug)]
pub struct FailureDetector {
    deadline: Time,
}

impl FailureDetector {
    pub fn new(now: Time, timeout: Duration) -> Self {
        Self { deadline: now + timeout }
    }

    pub fn deadline(self) -> Time {
        self.deadline
    }

    pub fn expired(self, now: Time) -> bool {
        now >= self.deadline
    }

    /// Discounts time in which this process did not run: that silence was its own.
    pub fn excuse(&mut self, stall: Duration) {
        self.deadline = self.deadline + stall;
    }
}
