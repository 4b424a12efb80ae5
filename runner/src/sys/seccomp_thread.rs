//! A thread under the guests' seccomp filter, which starts them so that they inherit it.
//!
//! The kernel takes a fifth as long to load a filter as to run a small program. No thread can shed one, so
//! this one does nothing else. It never enters a Landlock domain, which its guests would then share.

use std::ffi::{c_long, c_ulong};
use std::sync::mpsc::{self, Receiver, Sender};
use std::{mem, thread};

use libc::sock_filter;
use rustix::io::Errno;
use rustix::thread::set_no_new_privs;

use super::{SeccompListener, check_result, set_signal_mask};

type BorrowedTask<'a> = &'a mut (dyn FnMut() + Send);

/// A handle on the thread. It must outlive the processes that it starts, or they would pass for leftovers.
pub(crate) struct SeccompThread {
    tasks: Sender<BorrowedTask<'static>>,
    finished: Receiver<()>,
}

impl SeccompThread {
    /// Also returns the listener for the calls that the filter holds back.
    pub fn new(filter: &[sock_filter]) -> Result<(Self, SeccompListener), Errno> {
        let ((tasks, asked), (finish, finished)) = (mpsc::channel::<BorrowedTask>(), mpsc::channel());
        let serve = move || {
            for task in asked {
                task();
                let _ = finish.send(());
            }
        };
        thread::Builder::new().spawn(serve).map_err(|_| Errno::AGAIN)?;
        let mut seccomp_thread = Self { tasks, finished };
        // No handler may run in a child that shares our memory, and the agent has handlers when it probes.
        let listener =
            seccomp_thread.call(|| set_signal_mask(!0).and_then(|_| SeccompListener::load(filter)))??;
        Ok((seccomp_thread, listener))
    }

    /// Does `work` on the thread, and waits for it.
    pub fn call<T: Send>(&mut self, mut work: impl FnMut() -> T + Send) -> Result<T, Errno> {
        let mut result = None;
        let mut task = || result = Some(work());
        // SAFETY: only the lifetime changes, and this waits until the thread is done with it, or has ended.
        let task = unsafe { mem::transmute::<BorrowedTask<'_>, BorrowedTask<'static>>(&mut task) };
        if self.tasks.send(task).is_ok() {
            let _ = self.finished.recv();
        }
        result.ok_or(Errno::SRCH)
    }
}

/// Loads the filter, for the calling thread alone.
pub(crate) fn load_filter(filter: &[sock_filter]) -> Result<(), Errno> {
    load_filter_with(filter, 0).map(drop)
}

pub(super) fn load_filter_with(filter: &[sock_filter], flags: c_ulong) -> Result<c_long, Errno> {
    set_no_new_privs(true)?;
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // Older kernels would otherwise slow the job down with Spectre mitigations that others do without.
    let flags = flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the program is live, and the kernel only reads it.
    check_result(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })
}
