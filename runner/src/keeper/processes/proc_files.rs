//! Reads what `/proc` says about one process.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::Read;
use std::process;
use std::time::Duration;

use procfs_core::FromRead;
use procfs_core::process::{Io, Stat, StatFlags};

use super::ProcessIdentity;

/// The unit of times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

/// The parts of `/proc/PID/stat` that the keeper uses.
pub(super) struct ProcStat {
    pub process: ProcessIdentity,
    pub parent: i32,
    pub session: i32,
    /// Its CPU time, including that of the children that it has waited for.
    pub cpu: Duration,
    /// Whether it is running, or waiting for a core or a disk.
    pub is_active: bool,
    /// This is set before its children pass to another parent, and stays so.
    pub is_exiting: bool,
    pub dead: bool,
}

impl ProcStat {
    /// Reads about every process on the machine.
    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    pub fn read(pid: i32) -> Option<Self> {
        // One read gives the whole line, so there is no need for a second that finds the end of the file.
        let mut line = [0; 2048];
        let count = File::open(format!("/proc/{pid}/stat")).ok()?.read(&mut line).ok()?;
        let stat = Stat::from_read(&line[..count]).ok()?;
        let ticks = stat.utime + stat.stime + u64::try_from(stat.cutime + stat.cstime).unwrap_or(0);
        Some(Self {
            process: ProcessIdentity { pid, start: stat.starttime },
            parent: stat.ppid,
            session: stat.session,
            cpu: TICK * u32::try_from(ticks).unwrap_or(u32::MAX),
            is_active: matches!(stat.state, 'R' | 'D'),
            is_exiting: stat.flags & StatFlags::PF_EXITING.bits() != 0 || stat.state == 'Z',
            // A process whose first thread has ended shows as a zombie while its others run.
            dead: matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1,
        })
    }
}

/// The bytes that a process and the children that it has waited for have written. It is zero if the count is hidden.
pub(super) fn bytes_written(process: ProcessIdentity) -> u64 {
    Io::from_file(format!("/proc/{}/io", process.id())).map_or(0, |counts| counts.wchar)
}

/// The `NAME=VALUE` entries with which a process began.
pub(super) fn environment(pid: i32) -> Vec<Vec<u8>> {
    let bytes = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    bytes.split(|&byte| byte == 0).map(Vec::from).collect()
}

/// One of a process's files in `/proc`. Its name, which some of them hold, need not be UTF-8.
pub(in crate::keeper) fn read(pid: impl Display, file: &str) -> Option<String> {
    fs::read(format!("/proc/{pid}/{file}")).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// The first word after `name`, in a line such as `VmRSS:   1728 kB`.
///
/// `procfs_core` is not used for these files. It would build a map of every line at each sample of each process,
/// and it gives nothing at all if one field that it expects is missing.
pub(in crate::keeper) fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
}

/// The first thread's list of children. A few kernels are built without it.
pub(super) fn own_children_path() -> String {
    format!("/proc/self/task/{}/children", process::id())
}

/// Parses a list of children, for which `procfs_core` has no parser.
pub(super) fn parse_pids(list: &[u8]) -> Vec<i32> {
    String::from_utf8_lossy(list).split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}
