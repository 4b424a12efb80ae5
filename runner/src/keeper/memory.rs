//! Measures the memory that a job's processes hold, without cgroups.
//!
//! The sum of their resident sizes is cheap, but counts a shared page once for each sharer. It decides
//! when to pay for proportional sizes, which take a walk through every page table.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Pid;

use super::procs;
use crate::sys::Reaped;

/// Between samples of a job with a limit.
const PERIOD: Duration = Duration::from_millis(100);
/// A slow sample stretches the pause to this many times its own length.
const THRIFT: u32 = 20;
/// The pauses of a job without a limit grow by this factor, and end once the kernel's own count will do.
const BACKOFF: u32 = 4;

pub(super) struct Gauge {
    main: Pid,
    limit: Option<u64>,
    pause: Duration,
    due: Option<Instant>,
    peak: u64,
    /// The last proportional sum, if the last sample took one.
    last_sum: u64,
}

impl Gauge {
    /// A limit of zero is none.
    pub fn new(main: Pid, limit: u64) -> Self {
        let (limit, due) = (Some(limit).filter(|&limit| limit > 0), Some(Instant::now() + PERIOD));
        Self { main, limit, pause: PERIOD, due, peak: 0, last_sum: 0 }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn is_over(&self) -> bool {
        self.limit.is_some_and(|limit| self.peak > limit)
    }

    pub fn sample_if_due(&mut self) {
        let began = Instant::now();
        if self.due.is_none_or(|due| began < due) {
            return;
        }
        let (pids, mut resident) = (procs::family(self.main), 0);
        for status in pids.iter().filter_map(|pid| read(pid, "status")) {
            resident += size(&status, "VmRSS:");
            self.peak = self.peak.max(size(&status, "VmHWM:"));
        }
        if self.limit.is_none() {
            self.pause = self.pause.saturating_mul(BACKOFF);
            self.due = began.checked_add(self.pause).filter(|_| could_be_keepers(self.peak));
            return;
        }
        let sum = if resident > self.peak { pids.iter().map(proportional).sum() } else { 0 };
        // A sum counts when it is seen twice: one taken across a `vfork` or an exit has pages twice over.
        self.peak = self.peak.max(sum.min(self.last_sum));
        self.last_sum = sum;
        self.due = Some(Instant::now() + PERIOD.max(began.elapsed() * THRIFT));
    }

    /// Takes in the kernel's count, which misses no peak of a single process, and gives the job's peak.
    pub fn conclude(&mut self, reaped: &Reaped) -> u64 {
        if !could_be_keepers(reaped.peak_memory) {
            self.peak = self.peak.max(reaped.peak_memory);
        }
        // A job too small for that count and too short for a sample leaves only an estimate.
        if self.peak == 0 { reaped.faulted_memory.min(reaped.peak_memory) } else { self.peak }
    }
}

/// A job begins in the keeper's memory, so the kernel's count of its peak is never below the keeper's.
fn could_be_keepers(peak: u64) -> bool {
    static CEILING: AtomicU64 = AtomicU64::new(0);
    peak <= CEILING.load(Ordering::Relaxed) || {
        let own = read(&"self", "status").map_or(0, |status| size(&status, "VmHWM:"));
        // The kernel's counters are approximate.
        let ceiling = own + own / 4;
        peak <= CEILING.fetch_max(ceiling, Ordering::Relaxed).max(ceiling)
    }
}

/// A process that hides its mappings counts in full. Before Linux 4.14 the kernel does not add them up.
fn proportional(pid: &i32) -> u64 {
    let shared_out = read(pid, "smaps_rollup").or_else(|| read(pid, "smaps")).map(|text| size(&text, "Pss:"));
    shared_out.or_else(|| read(pid, "status").map(|status| size(&status, "VmRSS:"))).unwrap_or(0)
}

/// A process's name need not be UTF-8.
fn read(pid: &impl std::fmt::Display, file: &str) -> Option<String> {
    fs::read(format!("/proc/{pid}/{file}")).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// In bytes, over all lines such as `VmRSS:   1728 kB`.
fn size(text: &str, field: &str) -> u64 {
    let values = text.lines().filter_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    values.filter_map(|kib| kib.parse::<u64>().ok()).sum::<u64>() << 10
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn the_shares_of_all_mappings_add_up() {
        let smaps = "1000-2000 r-xp\nRss: 8 kB\nPss: 4 kB\nSwapPss: 1 kB\n2000-3000 rw-p\nPss: 3 kB\nPss_Dirty: 3 kB\n";
        assert_eq!(size(smaps, "Pss:"), 7 << 10);
    }
}
