//! Runs code in a child process that borrows the keeper's memory.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::sync::LazyLock;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use super::clone_into_cgroup::{clone_into_cgroup, enter_cgroup};
use super::last_errno;

/// Polling came with `pidfd_open`. Linux 5.2 gives a pidfd that is always readable. A sandbox's init has no use for one,
/// since it waits for any child.
static WANTS_PIDFD: LazyLock<bool> = LazyLock::new(|| {
    getpid() != Pid::INIT && !matches!(pidfd_open(getpid(), PidfdFlags::empty()), Err(Errno::NOSYS))
});

/// A child that has been started, and has yet to be reaped.
pub(crate) struct ChildProcess {
    pub pid: Pid,
    /// This is readable once the child has ended. It is absent before Linux 5.3.
    pub pidfd: Option<OwnedFd>,
}

/// The child's stack.
pub(crate) struct ChildStack(Box<[MaybeUninit<u128>]>);

impl ChildStack {
    pub fn new() -> Self {
        Self(Box::new_uninit_slice((128 << 10) / size_of::<u128>()))
    }
}

/// Returns once `work` has exec'd or returned. `flags` are added to those of `clone`.
///
/// # Safety
///
/// `work` must not allocate, lock or panic.
pub(super) unsafe fn vfork(
    flags: c_int,
    cgroup: Option<BorrowedFd>,
    stack: &mut ChildStack,
    work: &mut dyn FnMut(),
) -> Result<ChildProcess, Errno> {
    extern "C" fn child_main(work: *mut c_void) -> c_int {
        // SAFETY: `vfork` passes just this, and waits.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        127
    }
    let cgroup_to_enter = Cell::new(None);
    let mut work: &mut dyn FnMut() = &mut || {
        // A child that cannot enter is still held to its limits by sampling.
        let _ = cgroup_to_enter.get().map(enter_cgroup);
        work();
    };
    let argument = (&raw mut work).cast();
    let watched = if *WANTS_PIDFD { libc::CLONE_PIDFD } else { 0 };
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | watched | flags;
    let mut pidfd: c_int = -1;
    // SAFETY: CLONE_VFORK suspends this thread until the child has exec'd or exited, so `work` and the
    // stack outlive its use of them, and it has them to itself.
    let pid = unsafe {
        match cgroup
            .map(|cgroup| clone_into_cgroup(cgroup, flags, &mut stack.0, (child_main, argument), &mut pidfd))
        {
            Some(Ok(pid)) => pid,
            None | Some(Err(_)) => {
                cgroup_to_enter.set(cgroup);
                let top = stack.0.as_mut_ptr_range().end;
                libc::clone(child_main, top.cast(), flags | libc::SIGCHLD, argument, &raw mut pidfd)
            }
        }
    };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(last_errno)?;
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(ChildProcess { pid, pidfd: (pidfd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(pidfd) }) })
}
