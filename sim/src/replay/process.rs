//! A run on a replay's machine, which makes no progress while it is suspended.

use std::ops::Range;
use std::time::Duration;

use common::{Resources, Time};

/// The progress of one run.
pub(super) struct ReplayProcess {
    /// The job's origin, and its position in that site's trace.
    pub job: (usize, usize),
    size: Resources,
    /// This is `None` until the job's inputs have arrived.
    pub start: Option<Time>,
    pub pauses: Vec<Range<Time>>,
    state: ProcessState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ProcessState {
    Fetching,
    Running { until: Time },
    Suspended { since: Time, left: Duration },
}

impl ReplayProcess {
    pub fn new(job: (usize, usize), size: Resources) -> Self {
        Self { job, size, start: None, pauses: Vec::new(), state: ProcessState::Fetching }
    }

    pub fn begin(&mut self, now: Time, length: Duration) {
        self.start = Some(now);
        self.state = ProcessState::Running { until: now + length };
    }

    pub fn suspend(&mut self, now: Time) {
        if let ProcessState::Running { until } = self.state {
            self.state = ProcessState::Suspended { since: now, left: until - now };
        }
    }

    /// Returns the time that the run still needs, if it was suspended.
    pub fn resume(&mut self, now: Time) -> Option<Duration> {
        let ProcessState::Suspended { since, left } = self.state else { return None };
        self.pauses.push(since..now);
        self.state = ProcessState::Running { until: now + left };
        Some(left)
    }

    pub fn is_done(&self, now: Time) -> bool {
        matches!(self.state, ProcessState::Running { until } if until <= now)
    }

    pub fn holds(&self) -> Resources {
        if matches!(self.state, ProcessState::Suspended { .. }) {
            self.size.without_cores()
        } else {
            self.size
        }
    }
}
