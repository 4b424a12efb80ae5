//! The keeper's handle on a sandbox's init process: starts it, talks to it, and ends it.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::fstatvfs;
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::error::{BuildError, Step};
use super::protocol::{self, BuildPlan, InitReport, InitRequest};
use crate::keeper::lock;
use crate::sys::{self, SpawnAbort};

/// The inits that have not been reaped yet.
static INITS: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

/// Whether this child of the keeper is a sandbox's init. One that outlives the thread that started it passes to the
/// keeper's first thread, where it must not be taken for a job's leftover.
pub(crate) fn is_init(pid: i32) -> bool {
    lock(&INITS).contains(&pid)
}

/// A running init. Dropping this kills it, and with it all that runs in its sandbox.
pub(super) struct InitHandle {
    pid: Pid,
    socket: UnixStream,
    /// The sandbox's `/dev/shm`.
    shared_memory: Option<OwnedFd>,
    is_as_new: AtomicBool,
}

impl InitHandle {
    /// Returns once the sandbox is built. A mount can hang, so `spawn_abort` may kill init meanwhile.
    pub fn start(plan: &BuildPlan, spawn_abort: &SpawnAbort) -> Result<Self, BuildError> {
        let (socket, theirs) = UnixStream::pair().step("make a socket")?;
        let pid = sys::start_init(theirs.as_fd()).or_else(|(step, errno)| Err(errno).step(step))?;
        lock(&INITS).insert(pid.as_raw_pid());
        drop(theirs);
        let mut init = Self { pid, socket, shared_memory: None, is_as_new: true.into() };
        let answer = init.while_abortable(spawn_abort, || {
            protocol::send(&init.socket, plan, &[])?;
            protocol::receive::<Result<(), BuildError>>(&init.socket)
        });
        let (built, mut fds) = answer.step("reach the sandbox's first process")?;
        built?;
        // The kernel drops a descriptor for which the receiver has no room.
        init.shared_memory = Some(fds.pop().ok_or(Errno::MFILE).step("open the sandbox's /dev/shm")?);
        Ok(init)
    }

    /// Lets `spawn_abort` kill init during `work`.
    pub fn while_abortable<T>(
        &self,
        spawn_abort: &SpawnAbort,
        work: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        spawn_abort.announce(self.pid)?;
        let result = work();
        spawn_abort.withdraw(self.pid);
        result
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// This turns readable when init has something to report, or has died.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn send(&self, request: &InitRequest, fds: &[BorrowedFd]) -> io::Result<()> {
        protocol::send(&self.socket, request, fds)
    }

    pub fn receive(&self) -> io::Result<InitReport> {
        Ok(protocol::receive(&self.socket)?.0)
    }

    /// Waits at most `timeout` for the socket to turn readable.
    pub fn has_spoken(&self, timeout: Duration) -> bool {
        let mut socket = [PollFd::new(&self.socket, PollFlags::IN)];
        poll(&mut socket, timeout.try_into().ok().as_ref()).is_ok_and(|ready| ready > 0)
    }

    /// Kills init, and waits until the kernel has ended all else in its sandbox.
    pub fn kill_and_wait(&self) {
        self.set_as_new(false);
        let _ = kill_process(self.pid, Signal::KILL);
        let _ =
            retry_on_intr(|| waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
    }

    /// The bytes that the files in the sandbox's `/dev/shm` hold.
    pub fn shared_memory_bytes(&self) -> u64 {
        let Some(Ok(found)) = self.shared_memory.as_ref().map(fstatvfs) else { return 0 };
        found.f_blocks.saturating_sub(found.f_bfree) * found.f_frsize
    }

    pub fn is_as_new(&self) -> bool {
        self.is_as_new.load(Ordering::Relaxed)
    }

    pub fn set_as_new(&self, is_as_new: bool) {
        self.is_as_new.store(is_as_new, Ordering::Relaxed);
    }
}

impl Drop for InitHandle {
    fn drop(&mut self) {
        let pid = self.pid;
        let _ = kill_process(pid, Signal::KILL);
        let reap = move || {
            // The id leaves the list while no new process can have it.
            let _ = retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
            let mut inits = lock(&INITS);
            let _ = sys::reap(pid);
            inits.remove(&pid.as_raw_pid());
        };
        // The kernel takes milliseconds to take the namespaces down, and for ever if a process is stuck on a mount.
        if thread::Builder::new().spawn(reap).is_err() {
            reap();
        }
    }
}
