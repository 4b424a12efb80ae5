//! Measures the memory that a job's processes hold. It needs no cgroup, and goes on beneath a cgroup's higher limit.
//!
//! Anonymous and shared memory count, and so does a `/dev/shm` of the job's own.
//! The pages of a mapped file do not, since the kernel can drop them.
//! The sum of the processes' resident sizes is cheap, but counts a shared page once for each sharer. It decides
//! when to pay for proportional sizes, which take a walk through every page table.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::processes::{TaskProcesses, field, read};
use crate::sys::ExitReport;

/// The pause between samples of a job with a limit.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// A slow sample stretches the pause to this many times its own length.
const PAUSE_PER_SAMPLE_TIME: u32 = 20;
/// The pauses of a job without a limit grow by this factor.
const BACKOFF: u32 = 4;
/// The prefixes of the names of shared memory in `smaps`.
const SHARED_MEMORY: [&str; 4] = ["/dev/zero", "/dev/shm/", "/SYSV", "/memfd:"];

/// Samples one job's memory, and keeps its peak.
pub(super) struct MemoryMonitor {
    limit: Option<u64>,
    pause: Duration,
    due: Option<Instant>,
    peak: u64,
    /// The last proportional sum, if the last sample took one.
    last_sum: u64,
    /// The most that one process was seen to hold of mapped files.
    mapped: u64,
}

impl MemoryMonitor {
    /// A `limit` of zero means that there is no limit.
    pub fn new(limit: u64) -> Self {
        let (limit, due) = (Some(limit).filter(|&limit| limit > 0), Some(Instant::now() + SAMPLE_INTERVAL));
        Self { limit, pause: SAMPLE_INTERVAL, due, peak: 0, last_sum: 0, mapped: 0 }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn is_over(&self) -> bool {
        self.limit.is_some_and(|limit| self.peak > limit)
    }

    pub fn count_at_least(&mut self, bytes: u64) {
        self.peak = self.peak.max(bytes);
    }

    pub fn sample(&mut self, processes: &TaskProcesses) {
        let began = Instant::now();
        let (pids, in_files) = (processes.pids(), processes.shared_memory_bytes());
        self.count_at_least(in_files);
        let mut total = in_files;
        for &pid in &pids {
            let ResidentSize { own, mapped } = ResidentSize::of(pid);
            total += own;
            self.peak = self.peak.max(own);
            self.mapped = self.mapped.max(mapped);
        }
        if self.limit.is_none() {
            self.pause = self.pause.saturating_mul(BACKOFF);
            self.due = began.checked_add(self.pause);
            return;
        }
        let sum = if total > self.peak { proportional_sum(&pids, in_files) } else { 0 };
        // A sum counts when it is seen twice: one taken across a `vfork` or an exit has pages twice over.
        self.peak = self.peak.max(sum.min(self.last_sum));
        self.last_sum = sum;
        self.due = Some(Instant::now() + SAMPLE_INTERVAL.max(began.elapsed() * PAUSE_PER_SAMPLE_TIME));
    }

    /// Takes in the kernel's count, which misses no peak of a single process, and gives the job's peak.
    /// That count includes mapped files, so it fails a job only if it is evidently not made of them.
    pub fn conclude(&mut self, reaped: &ExitReport) -> u64 {
        if !could_be_keepers(reaped.peak_memory) {
            let peak = reaped.peak_memory.saturating_sub(self.mapped);
            if self.limit.is_none_or(|limit| peak <= limit) || self.is_anonymous(reaped) {
                self.peak = self.peak.max(peak);
            }
        }
        if self.peak > 0 {
            return self.peak;
        }
        // A job too short for a sample leaves only an estimate.
        reaped.faulted_memory.min(reaped.peak_memory).min(self.limit.unwrap_or(u64::MAX))
    }

    /// Anonymous memory takes a fault for each page. A cached file is read in runs of 16 pages or more, and a
    /// page that is fetched or written counts as traffic to the disk.
    fn is_anonymous(&self, reaped: &ExitReport) -> bool {
        let (peak, faulted) = (reaped.peak_memory, reaped.faulted_memory.saturating_sub(reaped.disk_bytes));
        self.mapped <= peak / 8 && faulted.abs_diff(peak) <= peak / 4
    }
}

/// One process's resident size, in its two parts.
struct ResidentSize {
    own: u64,
    mapped: u64,
}

impl ResidentSize {
    fn of(pid: i32) -> Self {
        let status = read(pid, "status").unwrap_or_default();
        let all = size(&status, "VmRSS:").unwrap_or(0);
        let own = match size(&status, "RssFile:") {
            Some(mapped) => all.saturating_sub(mapped),
            // Before Linux 4.5 only the mappings tell. A process that hides them counts in full.
            None => read(pid, "smaps").map_or(all, |smaps| {
                let held = without_files(&smaps, "Rss:");
                held.anonymous + held.shared
            }),
        };
        Self { own, mapped: all.saturating_sub(own) }
    }
}

/// A job begins in the keeper's memory, so the kernel's count of its peak is never below the keeper's.
fn could_be_keepers(peak: u64) -> bool {
    static CEILING: AtomicU64 = AtomicU64::new(0);
    peak <= CEILING.load(Ordering::Relaxed) || {
        let own = read("self", "status").and_then(|status| size(&status, "VmHWM:")).unwrap_or(0);
        // The kernel's counters are approximate.
        let ceiling = own + own / 4;
        peak <= CEILING.fetch_max(ceiling, Ordering::Relaxed).max(ceiling)
    }
}

/// Adds up the processes' shares. Their shared memory and the `in_files` bytes of their `/dev/shm` may be the same
/// pages, so only the larger counts.
fn proportional_sum(pids: &[i32], in_files: u64) -> u64 {
    let (mut anonymous, mut shared) = (0, 0);
    for &pid in pids {
        let held = proportional(pid);
        anonymous += held.anonymous;
        shared += held.shared;
    }
    anonymous + shared.max(in_files)
}

/// The memory of one process that the kernel cannot drop.
#[derive(Debug, Default, PartialEq)]
struct HeldMemory {
    anonymous: u64,
    shared: u64,
}

/// Before Linux 5.3 the kernel does not add the shares up by kind.
fn proportional(pid: i32) -> HeldMemory {
    let rollup = read(pid, "smaps_rollup").unwrap_or_default();
    if let Some((anonymous, shared)) = size(&rollup, "Pss_Anon:").zip(size(&rollup, "Pss_Shmem:")) {
        return HeldMemory { anonymous, shared };
    }
    match read(pid, "smaps") {
        Some(smaps) => without_files(&smaps, "Pss:"),
        None => HeldMemory { anonymous: ResidentSize::of(pid).own, shared: 0 },
    }
}

/// Adds up one size over all mappings, leaving out the pages that belong to files.
/// It parses by hand, because `procfs_core` would build a map for each of thousands of mappings, at every sample.
fn without_files(smaps: &str, name: &str) -> HeldMemory {
    let (mut total, mut held, mut is_shared_memory) = (HeldMemory::default(), 0, false);
    for line in smaps.lines() {
        let mut words = line.split_ascii_whitespace();
        if words.next().is_some_and(|first| !first.ends_with(':')) {
            let path = words.nth(4).unwrap_or_default();
            is_shared_memory = SHARED_MEMORY.iter().any(|prefix| path.starts_with(prefix));
        } else if let Some(bytes) = size(line, name) {
            held = bytes;
        } else if let Some(anonymous) = size(line, "Anonymous:") {
            // This line comes after the other sizes. A private mapping of a file has anonymous pages too.
            if is_shared_memory { total.shared += held } else { total.anonymous += held.min(anonymous) }
        }
    }
    total
}

/// Reads a size in bytes from a line such as `VmRSS:   1728 kB`.
fn size(text: &str, name: &str) -> Option<u64> {
    field(text, name)?.parse::<u64>().ok().map(|kib| kib << 10)
}

#[cfg(test)]
mod tests {
    use super::{HeldMemory, without_files};

    #[test]
    fn on_an_old_kernel_the_mappings_add_up_without_the_pages_of_files() {
        let mapping = |head: &str, [rss, pss, anonymous]: [u32; 3]| {
            format!(
                "1000-2000 {head}\nRss: {rss} kB\nPss: {pss} kB\nPss_Dirty: 7 kB\nAnonymous: {anonymous} kB\n"
            )
        };
        let smaps = [
            mapping("r--s 00000000 08:01 12 /data/my genome", [9000, 9000, 0]),
            mapping("rw-p 00000000 08:01 13 /usr/lib/libc.so.6", [8, 8, 4]),
            mapping("rw-p 00000000 00:00 0", [40, 20, 40]),
            mapping("rw-s 00000000 00:04 14 /dev/zero (deleted)", [200, 100, 0]),
        ];
        assert_eq!(
            without_files(&smaps.concat(), "Rss:"),
            HeldMemory { anonymous: 44 << 10, shared: 200 << 10 }
        );
        assert_eq!(
            without_files(&smaps.concat(), "Pss:"),
            HeldMemory { anonymous: 24 << 10, shared: 100 << 10 }
        );
    }
}
