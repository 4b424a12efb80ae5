//! Tells from `/proc` whether a process is at work, or merely alive.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::time::Duration;

use rustix::io::ioctl_fionread;

use super::proc_files::bytes_written;
use crate::keeper::processes::{self, ProcessIdentity};

/// A process that takes less than a core divided by this is only polling.
const BUSY_CORE_DIVISOR: u32 = 10;

/// What some processes have done over a span of time.
#[derive(Default)]
pub(super) struct ActivityTracker {
    samples: u32,
    seen: BTreeMap<ProcessIdentity, ActivityCounters>,
}

/// One process's counters. They start from their values at the first sample, or from zero for a process that began
/// later.
#[derive(Default)]
struct ActivityCounters {
    cpu: Duration,
    written: u64,
    /// In how many samples it was running, or waiting for a core or a disk.
    active: u32,
}

impl ActivityTracker {
    pub fn sample(&mut self, processes: impl Iterator<Item = ProcessIdentity>) {
        for process in processes {
            let Some(stat) = process.stat() else { continue };
            let record = self.seen.entry(process).or_default();
            record.active += u32::from(stat.is_active);
            if self.samples == 0 {
                (record.cpu, record.written) = (stat.cpu, bytes_written(process));
            }
        }
        self.samples += 1;
    }

    /// Whether a process has computed or written in the `span` since the first sample.
    pub fn has_worked(&self, process: ProcessIdentity, span: Duration) -> bool {
        let Some((record, stat)) = self.seen.get(&process).zip(process.stat()) else { return false };
        // On a loaded machine a process may want a core for the whole span, and hardly get one.
        record.active * 2 > self.samples
            || stat.cpu.saturating_sub(record.cpu) >= span / BUSY_CORE_DIVISOR
            || bytes_written(process) > record.written && !is_server(process)
    }
}

/// A pipe that is a process's standard input.
pub(in crate::keeper) struct InputPipe {
    /// It is opened with `O_PATH`, since the process could put a device in its place at any time.
    handle: File,
    pub id: FileId,
}

/// A device and an inode.
pub type FileId = (u64, u64);

impl InputPipe {
    pub fn of(pid: i32) -> Option<Self> {
        let path = format!("/proc/{pid}/fd/0");
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
        let found = handle.metadata().ok()?;
        found.file_type().is_fifo().then(|| Self { handle, id: file_id(&found) })
    }

    pub fn id_of(pipe: BorrowedFd) -> Option<FileId> {
        rustix::fs::fstat(pipe).ok().map(|found| (found.st_dev, found.st_ino))
    }

    pub fn has_unread_data(&self) -> bool {
        let path = format!("/proc/self/fd/{}", self.handle.as_raw_fd());
        let pipe = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        pipe.is_ok_and(|pipe| ioctl_fionread(pipe).is_ok_and(|count| count > 0))
    }
}

/// Whether a process has begun to write a file, and has not closed it. A log, which is appended to or takes
/// standard error, has no end to wait for, and nor do a server's files.
pub(super) fn has_unfinished_file(process: ProcessIdentity) -> bool {
    let pid = process.id();
    let stderr = fs::metadata(format!("/proc/{pid}/fd/2")).ok().as_ref().map(file_id);
    let has_written = bytes_written(process) > 0;
    let is_unfinished = |(fd, target): &(String, String)| {
        let info = processes::read(pid, &format!("fdinfo/{fd}")).unwrap_or_default();
        let flags = processes::field(&info, "flags:").and_then(|octal| i32::from_str_radix(octal, 8).ok());
        // No descriptor that closes on exec was inherited. Its file may be empty only because the data is in a buffer.
        let is_own = flags.is_some_and(|flags| flags & libc::O_CLOEXEC != 0);
        flags.is_some_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY && flags & libc::O_APPEND == 0)
            && !target.starts_with("/dev/")
            && fs::metadata(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|file| {
                let is_begun = is_own || has_written && file.len() > 0;
                file.is_file() && file.nlink() > 0 && is_begun && Some(file_id(&file)) != stderr
            })
    };
    descriptors(pid).iter().any(is_unfinished) && !is_server(process)
}

/// Whether it sleeps for a set time, and so will go on by itself.
pub(super) fn is_pausing(process: ProcessIdentity) -> bool {
    let call = processes::read(process.id(), "syscall").unwrap_or_default();
    let mut words = call.split_ascii_whitespace();
    let is_asleep = match words.next().and_then(|number| number.parse().ok()) {
        Some(libc::SYS_nanosleep | libc::SYS_clock_nanosleep) => true,
        // Python before 3.11 sleeps by waiting for no descriptors.
        Some(libc::SYS_pselect6) => words.next() == Some("0x0"),
        _ => false,
    };
    is_asleep && !is_server(process)
}

/// Whether it listens on a socket. Such a process never ends by itself, and writes even when it has no work.
fn is_server(process: ProcessIdentity) -> bool {
    let pid = process.id();
    let open = descriptors(pid);
    let inode = |target: &str| Some(target.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned());
    let sockets: Vec<_> = open.iter().filter_map(|(_, target)| inode(target)).collect();
    if sockets.is_empty() {
        return false;
    }
    // These are parsed by hand, because `procfs_core` drops the flag that marks a Unix socket as listening.
    // Each entry is a table, what its fourth column holds for a listener, and the column of the inode.
    let tables = [("net/tcp", "0A", 9), ("net/tcp6", "0A", 9), ("net/unix", "00010000", 6)];
    tables.into_iter().any(|(table, listening, column)| {
        processes::read(pid, table).unwrap_or_default().lines().any(|line| {
            let columns: Vec<_> = line.split_ascii_whitespace().collect();
            columns.get(3) == Some(&listening)
                && columns.get(column).is_some_and(|found| sockets.iter().any(|socket| socket == found))
        })
    })
}

/// Each open descriptor's number, and what it leads to.
fn descriptors(pid: i32) -> Vec<(String, String)> {
    let mut open = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
        if let Ok(target) = fs::read_link(entry.path()) {
            open.push((entry.file_name().to_string_lossy().into(), target.to_string_lossy().into()));
        }
    }
    open
}

fn file_id(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}
