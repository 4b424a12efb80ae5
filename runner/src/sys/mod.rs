//! The system calls that have no safe wrapper. All of the crate's `unsafe` is in this module.

mod clone_into_cgroup;
mod low_fds;
mod namespaces;
mod on_behalf;
mod private_fd_table;
mod seccomp_listener;
mod seccomp_thread;
mod spawn;
mod spawn_abort;
mod vfork;

use std::ffi::{CStr, c_int, c_long};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;
use std::{fs, io, mem, ptr};

use common::Exit;
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

pub(crate) use clone_into_cgroup::CLONE3_KEY;
pub(crate) use low_fds::LowFds;
pub(crate) use namespaces::{kill_all_in_namespace, make_tree_read_only, start_init};
pub(crate) use on_behalf::{
    SignalInfo, process_group, set_affinity, signal_process, signal_thread, unshare_working_directory,
};
pub(crate) use private_fd_table::with_private_files;
pub(crate) use seccomp_listener::{Notification, SeccompListener};
pub(crate) use seccomp_thread::{SeccompThread, load_filter};
pub(crate) use spawn::{
    ChildFds, GUEST_NICENESS, GUEST_OOM_SCORE, OutputFiles, ProcessCommand, ProcessSettings, SpawnError,
    SpawnPlan, SpawnStep, Spawner, spawn_from_init,
};
pub(crate) use spawn_abort::SpawnAbort;
pub(crate) use vfork::{ChildProcess, ChildStack};

/// The size of the kernel's signal set, which is smaller than libc's.
const SIGSET_BYTES: usize = 8;

/// What the kernel reports of a child that has been reaped.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ExitReport {
    pub exit: Exit,
    pub cpu: Duration,
    pub peak_memory: u64,
    /// The number of page faults, times the size of a page.
    pub faulted_memory: u64,
    pub disk_bytes: u64,
}

impl ExitReport {
    /// The report of a process that exited with 0 and used nothing.
    pub fn empty() -> Self {
        Self { exit: Exit::Code(0), cpu: Duration::ZERO, peak_memory: 0, faulted_memory: 0, disk_bytes: 0 }
    }
}

/// What a look for a child that has ended finds.
pub(crate) enum Reaped {
    Child(Pid, ExitReport),
    NoneEnded,
    NoChildren,
}

/// Waits for a child to end.
pub(crate) fn reap(pid: Pid) -> io::Result<ExitReport> {
    Ok(wait_for(pid.as_raw_pid(), 0)?.1)
}

/// Reaps any one child that has ended, without waiting.
pub(crate) fn reap_any() -> Reaped {
    match wait_for(-1, libc::WNOHANG | libc::__WALL) {
        Ok((Some(pid), report)) => Reaped::Child(pid, report),
        Ok((None, _)) => Reaped::NoneEnded,
        Err(_) => Reaped::NoChildren,
    }
}

fn wait_for(which: i32, options: c_int) -> Result<(Option<Pid>, ExitReport), Errno> {
    let mut status = 0;
    // SAFETY: `rusage` holds only integers.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    let pid = rustix::io::retry_on_intr(|| {
        // SAFETY: both pointers are to live locals of the right types.
        check_result(unsafe { libc::wait4(which, &mut status, options, &mut usage) }.into())
    })?;
    let span = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    let exit = if libc::WIFSIGNALED(status) {
        Exit::Signal(libc::WTERMSIG(status))
    } else {
        Exit::Code(libc::WEXITSTATUS(status))
    };
    let cpu = span(usage.ru_utime) + span(usage.ru_stime);
    // SAFETY: the call reads no memory of ours.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    let faulted_memory = (usage.ru_minflt + usage.ru_majflt).saturating_mul(page) as u64;
    // The counts are in the kernel's sectors of 512 bytes, whatever the disk's own size.
    let disk_bytes = (usage.ru_inblock + usage.ru_oublock).saturating_mul(512) as u64;
    let peak_memory = usage.ru_maxrss as u64 * 1024;
    Ok((Pid::from_raw(pid as i32), ExitReport { exit, cpu, disk_bytes, peak_memory, faulted_memory }))
}

/// Closes all that the parent left open beyond stdio. Call it before anything opens a file.
pub(crate) fn close_inherited() -> io::Result<()> {
    close_listed("/proc/self/fd", |_| false)
}

/// `table` is the directory in `/proc` that lists the calling thread's descriptors.
/// Only those that `keep` chooses, by their entry there, may have an owner.
fn close_listed(table: &str, keep: impl Fn(&Path) -> bool) -> io::Result<()> {
    let names: Vec<_> = fs::read_dir(table)?
        .flatten()
        .filter(|entry| !keep(&entry.path()))
        .map(|entry| entry.file_name())
        .collect();
    for fd in names.iter().filter_map(|name| name.to_str()?.parse().ok()).filter(|&fd: &i32| fd > 2) {
        // SAFETY: nothing owns these descriptors.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

/// Gives every signal its default action and blocks it, so that a job need only clear its mask, and no
/// handler can run in a child that shares our memory. The descriptor turns readable on the `awaited` one.
pub(crate) fn take_over_signals(awaited: c_int) -> io::Result<OwnedFd> {
    set_signal_mask(!0)?;
    let default_action = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: zeroes are the kernel's `sigaction` for SIG_DFL. It refuses KILL and STOP, harmlessly.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0usize, SIGSET_BYTES) };
    }
    let set: u64 = 1 << (awaited - 1);
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: the set is live and of the size given.
    let fd = check_result(unsafe { libc::syscall(libc::SYS_signalfd4, -1, &set, SIGSET_BYTES, flags) })?;
    // SAFETY: the descriptor is new, and ours alone.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Makes the calling thread's reads of a terminal fail in the background, where they would stop the process.
pub fn block_sigttin() {
    let _ = set_signal_mask(1 << (libc::SIGTTIN - 1));
}

/// The version of the kernel's Landlock ABI, or zero without Landlock.
pub(crate) fn landlock_abi() -> i32 {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory.
    let abi = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0usize, VERSION) };
    abi.max(0) as i32
}

/// The time since boot, in the unit of a process's start time in `/proc`.
pub(crate) fn ticks() -> u64 {
    const PER_SECOND: u64 = 100;
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live local of the right type.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut now) };
    now.tv_sec as u64 * PER_SECOND + now.tv_nsec as u64 * PER_SECOND / 1_000_000_000
}

/// Returns the mask that the thread had before.
fn set_signal_mask(mask: u64) -> Result<u64, Errno> {
    let mut before = 0u64;
    // SAFETY: both sets are live and of the size given.
    check_status(unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, &mut before, SIGSET_BYTES)
    })?;
    Ok(before)
}

fn check_result(result: c_long) -> Result<c_long, Errno> {
    if result < 0 { Err(last_errno()) } else { Ok(result) }
}

fn check_status(result: c_long) -> Result<(), Errno> {
    check_result(result).map(drop)
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

fn write_file(path: &CStr, bytes: &[u8]) -> Result<(), Errno> {
    rustix::io::write(open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, bytes).map(drop)
}
