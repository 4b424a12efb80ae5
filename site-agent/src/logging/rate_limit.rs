//! Bounds the number of lines about jobs, so that a flood of small jobs cannot fill the disk with log.

use std::time::Duration;

use common::Time;

/// In the long run, one line is allowed in this time. That comes to about 20 MB a day.
const LINE_INTERVAL: Duration = Duration::from_millis(500);
/// How many lines are allowed at once after a quiet time.
pub const BURST_LINES: u32 = 1_000;
/// The least time between two reports of how much was left out.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);

/// A token bucket for log lines, which also counts its refusals.
#[derive(Default)]
pub struct LineRateLimit {
    /// When the bucket will be full again.
    full_at: Time,
    refusals: u64,
    next_report: Time,
    is_report_due: bool,
}

impl LineRateLimit {
    /// Returns whether there is room for this many more lines, and takes it if so.
    pub fn allows(&mut self, lines: u32, now: Time) -> bool {
        let full_at = self.full_at.max(now) + LINE_INTERVAL * lines;
        let is_allowed = full_at <= now + LINE_INTERVAL * BURST_LINES;
        if is_allowed {
            self.full_at = full_at;
        } else {
            self.refusals += 1;
        }
        if self.refusals > 0 && now >= self.next_report {
            self.next_report = now + REPORT_INTERVAL;
            self.is_report_due = true;
        }
        is_allowed
    }

    /// Returns the number of refusals since the last report, if it is time for another.
    pub fn take_report(&mut self) -> Option<u64> {
        if !self.is_report_due {
            return None;
        }
        self.is_report_due = false;
        Some(std::mem::take(&mut self.refusals))
    }
}
