//! Reads a waiting call's arguments out of its process: memory, descriptors and paths.
//!
//! A thread's id can pass to another once it has died. So each reading ends by checking that the caller still waits.

use std::ffi::{CStr, CString, c_long};
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::{Errno, pread};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, getpid, getuid, pidfd_getfd, pidfd_open};
use rustix::thread::{CapabilitySet, capabilities};

use super::rights::as_keeper;
use crate::sys::{Notification, SeccompListener};

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Whether the supervisor can get at a guest's descriptors. A container without `CAP_SYS_PTRACE` does not let it.
pub(super) static CAN_COPY_FDS: LazyLock<bool> = LazyLock::new(|| {
    let may_trace = capabilities(None).is_ok_and(|sets| sets.permitted.contains(CapabilitySet::SYS_PTRACE));
    let own = open_process(getpid().as_raw_pid());
    let tried = own.and_then(|own| pidfd_getfd(&own, i32::MAX, PidfdGetfdFlags::empty()));
    (may_trace || !getuid().is_root()) && !matches!(tried, Err(Errno::PERM | Errno::NOSYS))
});

/// A guest's system call, which waits for its answer.
pub(super) struct Call<'a> {
    pub listener: &'a SeccompListener,
    pub notification: Notification,
    /// How long it has been postponed.
    pub age: Duration,
}

/// What becomes of a call that is not refused.
pub(super) enum Answer {
    /// The supervisor has done it, with this result.
    Return(i64),
    /// The kernel does it.
    Continue,
    /// It would block, so it is decided again in a while.
    Later,
}

pub(super) const DONE: Answer = Answer::Return(0);

impl Call<'_> {
    pub fn number(&self) -> c_long {
        self.notification.number
    }

    pub fn thread(&self) -> i32 {
        self.notification.thread
    }

    pub fn process(&self) -> Result<i32, Errno> {
        self.confirm(process_of(self.thread()))
    }

    /// An argument of type `int`, whose upper half the kernel ignores.
    pub fn int(&self, argument: usize) -> i32 {
        self.notification.arguments[argument] as i32
    }

    pub fn long(&self, argument: usize) -> u64 {
        self.notification.arguments[argument]
    }

    pub fn is_null(&self, argument: usize) -> bool {
        self.notification.arguments[argument] == 0
    }

    /// Copies the memory to which an argument points.
    pub fn read(&self, argument: usize, bytes: &mut [u8]) -> Result<(), Errno> {
        if self.read_some(argument, bytes)? == bytes.len() { Ok(()) } else { Err(Errno::FAULT) }
    }

    pub fn path(&self, argument: usize) -> Result<CString, Errno> {
        let mut bytes = [0; libc::PATH_MAX as usize];
        let count = self.read_some(argument, &mut bytes)?;
        CStr::from_bytes_until_nul(&bytes[..count]).map(Into::into).map_err(|_| Errno::NAMETOOLONG)
    }

    /// The same open file as one of the caller's descriptors.
    pub fn copy_fd(&self, fd: i32) -> Result<OwnedFd, Errno> {
        if fd < 0 {
            return Err(Errno::BADF);
        }
        let process = open_process(self.process()?)?;
        self.confirm(as_keeper(|| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty())))
    }

    /// The first word after `name` in what `/proc` says of one of the caller's descriptors.
    pub fn fd_info(&self, fd: i32, name: &str) -> Result<String, Errno> {
        self.confirm(proc_field(&format!("/proc/{}/fdinfo/{fd}", self.thread()), name).ok_or(Errno::BADF))
    }

    /// A handle on the file behind one of the caller's descriptors, or for `AT_FDCWD` on its working directory.
    pub fn locate_fd(&self, fd: i32) -> Result<OwnedFd, Errno> {
        let entry = if fd == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
        let found = open(format!("/proc/{}/{entry}", self.thread()), HANDLE, Mode::empty());
        self.confirm(found.map_err(|errno| if errno == Errno::NOENT { Errno::BADF } else { errno }))
    }

    /// A handle on the file that the caller means by `path`, from its descriptor `dir`.
    pub fn locate(&self, dir: i32, path: &CStr, follows_link: bool) -> Result<OwnedFd, Errno> {
        // The C library names a descriptor in this way where a call has no form that takes one.
        let own_fd = path.to_str().ok().and_then(|path| path.strip_prefix("/proc/self/fd/")?.parse().ok());
        if follows_link && let Some(fd @ 0..) = own_fd {
            return self.locate_fd(fd);
        }
        let flags = if follows_link { HANDLE } else { HANDLE | OFlags::NOFOLLOW };
        // The links in `/proc` would lead to the keeper's own files.
        let resolve = ResolveFlags::NO_MAGICLINKS;
        if path.to_bytes().starts_with(b"/") {
            return openat2(CWD, path, flags, Mode::empty(), resolve);
        }
        openat2(self.locate_fd(dir)?, path, flags, Mode::empty(), resolve)
    }

    fn read_some(&self, argument: usize, bytes: &mut [u8]) -> Result<usize, Errno> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let open_memory = || open(format!("/proc/{}/mem", self.thread()), flags, Mode::empty());
        // Root in a container may read it only as the guest, and under a strict Yama only as root.
        let memory = open_memory().or_else(|_| as_keeper(open_memory))?;
        self.confirm(pread(memory, bytes, self.notification.arguments[argument]).map_err(|_| Errno::FAULT))
    }

    fn confirm<T>(&self, reading: Result<T, Errno>) -> Result<T, Errno> {
        self.listener.check_waiting(&self.notification).and(reading)
    }
}

/// The process to which a thread belongs.
pub(super) fn process_of(thread: i32) -> Result<i32, Errno> {
    proc_field(&format!("/proc/{thread}/status"), "Tgid:").and_then(|id| id.parse().ok()).ok_or(Errno::SRCH)
}

pub(super) fn open_process(process: i32) -> Result<OwnedFd, Errno> {
    pidfd_open(Pid::from_raw(process.max(0)).ok_or(Errno::SRCH)?, PidfdFlags::empty())
}

/// A path that leads to just the file that a handle is on, whatever has been renamed since.
pub(super) fn path_through(handle: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

/// Where the file is, by a path that is free of links.
pub(super) fn location(handle: &OwnedFd) -> Result<PathBuf, Errno> {
    fs::read_link(path_through(handle)).map_err(|_| Errno::ACCESS)
}

fn proc_field(path: &str, name: &str) -> Option<String> {
    // An epoll descriptor's file can be very long, and each field that is wanted comes early.
    let mut start = [0; 512];
    let count =
        pread(open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?, &mut start, 0).ok()?;
    let text = String::from_utf8_lossy(&start[..count]);
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()).map(Into::into)
}
