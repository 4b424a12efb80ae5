//! Failure detection: how often to send a heartbeat, and how much silence is too much.

use std::time::Duration;

use crate::Time;

/// A connection's smoothed round-trip time and its deviation, estimated as TCP does (RFC 6298).
#[derive(Clone, Copy, Debug, Default)]
pub struct Rtt {
    mean: Duration,
    deviation: Duration,
}

impl Rtt {
    /// Samples are capped, so that one long stall does not slow the detection of the next real failure.
    const MAX_SAMPLE: Duration = Duration::from_secs(2);

    pub fn sample(&mut self, rtt: Duration) {
        let rtt = rtt.clamp(Duration::from_micros(1), Self::MAX_SAMPLE);
        // An answer this quick shows that the earlier samples measured a stall, and not the network.
        if self.mean.is_zero() || self.mean > rtt * 4 + Duration::from_millis(10) {
            *self = Self { mean: rtt, deviation: Duration::ZERO };
            return;
        }
        let rtt = rtt.min(self.mean * 2 + Duration::from_millis(10));
        self.deviation = (self.deviation * 3 + self.mean.abs_diff(rtt)) / 4;
        self.mean = (self.mean * 7 + rtt) / 8;
    }

    /// The mean is zero until the first sample.
    pub fn mean(self) -> Duration {
        self.mean
    }

    /// A time within which nearly every answer comes.
    pub fn bound(self) -> Duration {
        self.mean + self.deviation * 2
    }
}

/// How often two sites exchange heartbeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeartbeatRate {
    /// The rate between the master and the backup.
    Fast,
    /// The rate between the master and any other site.
    Slow,
}

impl HeartbeatRate {
    /// How late a background timer may fire. It then mostly fires when a heartbeat has woken the site anyway.
    pub const SLACK: Duration = Duration::from_millis(120);

    pub fn interval(self, rtt: Rtt) -> Duration {
        match self {
            Self::Fast => Duration::from_millis(45).max(rtt.mean() / 2),
            Self::Slow => Duration::from_millis(330).max(rtt.mean()),
        }
    }

    /// The extra pause after an answered heartbeat on a short link, which lets an idle pair wake less often.
    pub fn rest(self, rtt: Rtt) -> Duration {
        let is_near = self == Self::Fast && rtt.mean() < Duration::from_millis(10);
        if is_near { Duration::from_millis(65) } else { Duration::ZERO }
    }

    /// The silence after which a site is suspected. It spans four heartbeats: at 2% loss each way, all four go
    /// missing once in 400,000 tries.
    pub fn timeout(self, rtt: Rtt) -> Duration {
        self.interval(rtt) * 4 + rtt.deviation * 2
    }
}

/// The deadline by which one site must be heard from.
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

    /// Extends the deadline by a time in which this process did not run, since it could not have heard anything
    /// then.
    pub fn extend(&mut self, stall: Duration) {
        self.deadline = self.deadline + stall;
    }
}
