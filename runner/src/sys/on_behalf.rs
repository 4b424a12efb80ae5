//! The calls that the keeper makes on a guest's behalf, with arguments that no safe wrapper takes.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;

use super::{check_result, check_status};

/// The bytes of a `siginfo_t`.
pub(crate) type SignalInfo = [u8; 128];

pub(crate) fn signal_process(pidfd: BorrowedFd, signal: i32, info: &SignalInfo) -> Result<(), Errno> {
    // SAFETY: the kernel only reads the information, which has the size that it expects.
    check_status(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal, info, 0) })
}

pub(crate) fn signal_thread(process: i32, thread: i32, signal: i32, info: &SignalInfo) -> Result<(), Errno> {
    // SAFETY: the kernel only reads the information, which has the size that it expects.
    check_status(unsafe { libc::syscall(libc::SYS_rt_tgsigqueueinfo, process, thread, signal, info) })
}

/// The wrapper in rustix cannot return the group of a kernel thread, which is zero.
pub(crate) fn process_group(process: i32) -> Result<i32, Errno> {
    // SAFETY: the call reads no memory.
    check_result(unsafe { libc::getpgid(process) }.into()).map(|group| group as i32)
}

pub(crate) fn set_affinity(thread: i32, mask: &[u8]) -> Result<(), Errno> {
    // SAFETY: the mask is live and of the size given.
    check_status(unsafe { libc::syscall(libc::SYS_sched_setaffinity, thread, mask.len(), mask.as_ptr()) })
}

/// Gives the calling thread a working directory and a umask of its own.
pub(crate) fn unshare_working_directory() -> Result<(), Errno> {
    // SAFETY: the call reads no memory, and leaves the descriptors shared.
    check_status(unsafe { libc::unshare(libc::CLONE_FS) }.into())
}
