//! A run on a replay's machine, which makes no progress while it is suspended.

use std::ops::Range;
use std::time::Duration;

use common::{Resources, Time};

pub(super) struct Process {
    /// Its origin, and its position there.
    pub job: (usize, usize),
    size: Resources,
    /// `None` until its inputs are here.
    pub start: Option<Time>,
    pub pauses: Vec<Range<Time>>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Fetching,
    Running { until: Time },
    Suspended { since: Time, left: Duration },
}

impl Process {
    pub fn new(job: (usize, usize), size: Resources) -> Self {
        Self { job, size, start: None, pauses: Vec::new(), state: State::Fetching }
    }

    pub fn begin(&mut self, now: Time, length: Duration) {
        (self.start, self.state) = (Some(now), State::Running { until: now + length });
    }

    pub fn suspend(&mut self, now: Time) {
        if let State::Running { until } = self.state {
            self.state = State::Suspended { since: now, left: until - now };
        }
    }

    /// Returns the time that it still needs, if it was suspended.
    pub fn resume(&mut self, now: Time) -> Option<Duration> {
        let State::Suspended { since, left } = self.state else { return None };
        self.pauses.push(since..now);
        self.state = State::Running { until: now + left };
        Some(left)
    }

    pub fn is_done(&self, now: Time) -> bool {
        matches!(self.state, State::Running { until } if until <= now)
    }

    pub fn holds(&self) -> Resources {
        if matches!(self.state, State::Suspended { .. }) { self.size.without_cores() } else { self.size }
    }
}
