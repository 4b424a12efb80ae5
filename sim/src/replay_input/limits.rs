//! Sizes past which a grid's file or a trace is refused. `docs/reference/limits.md` lists them for users.

use std::time::Duration;

const YEAR: u64 = 365 * 86_400;

pub const GRID_BYTES: u64 = 16 << 20;
/// The most jobs of all sites together, whether read or generated.
pub const JOBS: u64 = 10_000_000;
/// The most bytes of all traces together, once decompressed.
pub const TRACE_BYTES: u64 = 4 << 30;
/// The most lines of all traces together, including comments, blank lines and skipped records.
pub const TRACE_LINES: u64 = 50_000_000;
pub const LINE_BYTES: u64 = 64 << 10;
/// The latest submit time or failure. It leaves room for a clock that counts from 1970.
pub const CLOCK: Duration = Duration::from_secs(100 * YEAR);
/// The longest run, estimate, failure or generated workload.
pub const SPAN: Duration = Duration::from_secs(10 * YEAR);
/// The longest delay of a link. Agents give up on answers that take seconds.
pub const DELAY: Duration = Duration::from_millis(500);
pub const INPUT_BYTES: u64 = 1 << 40;
pub const USERS: u32 = 100_000;
/// The most seeds in one experiment.
pub const SEEDS: u32 = 1_000;

/// The limit on all sites together that the input has passed.
#[derive(Debug, thiserror::Error)]
pub(super) enum TotalExceeded {
    #[error("a replay has at most {JOBS} jobs in all: cover a shorter time")]
    Jobs,
    #[error("traces hold at most {TRACE_LINES} lines and {} GiB in all: use an excerpt", TRACE_BYTES >> 30)]
    TraceSize,
}

/// Counts the jobs, bytes and lines of all sites together, to hold them to their limits.
#[derive(Debug, Default)]
pub(super) struct InputTotals {
    jobs: u64,
    bytes: u64,
    lines: u64,
}

impl InputTotals {
    pub fn add_jobs(&mut self, count: u64) -> Result<(), TotalExceeded> {
        self.jobs = self.jobs.saturating_add(count);
        if self.jobs > JOBS {
            return Err(TotalExceeded::Jobs);
        }
        Ok(())
    }

    pub fn add_line(&mut self, bytes: u64) -> Result<(), TotalExceeded> {
        self.lines += 1;
        self.bytes += bytes;
        if self.lines > TRACE_LINES || self.bytes > TRACE_BYTES {
            return Err(TotalExceeded::TraceSize);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_reached_and_not_passed() {
        let mut totals = InputTotals::default();
        assert!(totals.add_jobs(JOBS).is_ok() && totals.add_jobs(1).is_err());
        assert!(totals.add_line(TRACE_BYTES).is_ok() && totals.add_line(1).is_err());
        let mut totals = InputTotals { lines: TRACE_LINES - 1, ..InputTotals::default() };
        assert!(totals.add_line(1).is_ok() && totals.add_line(1).is_err());
    }
}
