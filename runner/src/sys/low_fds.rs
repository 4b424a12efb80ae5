//! Spares a child the copying and closing of all the keeper's descriptors, which grow with its runs.
//!
//! The child shares the keeper's table at first, and then copies only as much of it as holds its pipes.
//! So those wait at one of a few low numbers, which are set aside for it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{LazyLock, Mutex};

use rustix::io::{DupFlags, Errno, dup3, fcntl_dupfd_cloexec};
use rustix::stdio::stdin;

use super::check_status;

const PAIRS: usize = 8;
/// Copying this many descriptors costs no more than moving the pipes to low numbers.
const LOW_FD_LIMIT: i32 = 64;

/// Whether a child can copy just part of the table. It can since Linux 5.9, unless a container forbids it.
pub(super) static CAN_COPY_PART: LazyLock<bool> = LazyLock::new(|| close_from(u32::MAX, 0).is_ok());

/// Pairs of descriptors with low numbers, which are set aside for a child's stdout and stderr.
pub(crate) struct LowFds(Vec<Mutex<[OwnedFd; 2]>>);

impl LowFds {
    /// Call it while few files are open.
    pub fn new() -> Self {
        let reserve = || fcntl_dupfd_cloexec(stdin(), 0).ok();
        Self((0..PAIRS).filter_map(|_| Some(Mutex::new([reserve()?, reserve()?]))).collect())
    }

    /// Gives `spawn` the same pipes, under low numbers if it can.
    pub fn with<T>(&self, pipes: [BorrowedFd; 2], spawn: impl FnOnce([BorrowedFd; 2]) -> T) -> T {
        if pipes.iter().all(|pipe| pipe.as_raw_fd() <= LOW_FD_LIMIT) {
            return spawn(pipes);
        }
        let Some(mut pair) = self.0.iter().find_map(|pair| pair.try_lock().ok()) else {
            return spawn(pipes);
        };
        let fill = |pair: &mut [OwnedFd; 2], fds: [BorrowedFd; 2]| {
            pair.iter_mut().zip(fds).all(|(place, fd)| dup3(fd, place, DupFlags::CLOEXEC).is_ok())
        };
        let is_moved = fill(&mut pair, pipes);
        let result = spawn(if is_moved { pair.each_ref().map(AsFd::as_fd) } else { pipes });
        fill(&mut pair, [stdin(); 2]);
        result
    }
}

/// Gives a child that shares the keeper's table one of its own, with nothing above `pipes`.
pub(super) fn copy_up_to(pipes: [BorrowedFd; 3]) -> Result<(), Errno> {
    let last = pipes.iter().map(AsRawFd::as_raw_fd).fold(0, i32::max);
    close_from(last as u32 + 1, libc::CLOSE_RANGE_UNSHARE)
}

pub(super) fn close_from(first: u32, flags: u32) -> Result<(), Errno> {
    // SAFETY: the range is either empty, or closed in a new table whose descriptors nothing owns.
    check_status(unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, flags) })
}
