//! Follows one task in a full sandbox, through what the sandbox's init reports.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::Exit;
use rustix::io::Errno;
use rustix::process::Pid;

use super::init_handle::InitHandle;
use super::protocol::{InitReport, InitRequest};
use crate::sys::{ChildFds, ExitReport, ProcessCommand, SpawnAbort, SpawnError, SpawnStep};

/// A task that a sandbox's init has started. Its processes are all the descendants of init.
pub(crate) struct SandboxedTask {
    init: Arc<InitHandle>,
    exit: Option<ExitReport>,
    is_gone: bool,
    /// Whether the task has ended with data still on its way out of the sandbox.
    pub has_unsent_data: bool,
}

impl SandboxedTask {
    pub(super) fn start(
        init: Arc<InitHandle>,
        command: ProcessCommand,
        child_fds: ChildFds,
        spawn_abort: &SpawnAbort,
    ) -> Result<Self, SpawnError> {
        init.set_as_new(false);
        let fds: Vec<_> = [child_fds.stdout, child_fds.stderr]
            .into_iter()
            .chain(child_fds.stdin)
            .chain(child_fds.cgroup)
            .collect();
        let answer = init.while_abortable(spawn_abort, || {
            init.send(&InitRequest::Start { command, has_cgroup: child_fds.cgroup.is_some() }, &fds)?;
            Ok(init.receive())
        });
        let mut task = Self { init, exit: None, is_gone: false, has_unsent_data: false };
        match answer {
            Ok(Ok(InitReport::Started)) => {}
            Ok(Ok(InitReport::NotStarted(step, errno))) => {
                return Err(SpawnError(step, Errno::from_raw_os_error(errno)));
            }
            // Init had the request when it died, so the program may have begun, and must not be started again.
            Ok(_) => task.lose_init(),
            Err(error) => {
                // Another try gets a new sandbox.
                let errno = Errno::from_io_error(&error).filter(|&errno| errno != Errno::PIPE);
                return Err(SpawnError(SpawnStep::Process, errno.unwrap_or(Errno::AGAIN)));
            }
        }
        Ok(task)
    }

    /// The id that init has outside its sandbox.
    pub fn init_pid(&self) -> Pid {
        self.init.pid()
    }

    /// This turns readable when the main process exits.
    pub fn exit_fd(&self) -> BorrowedFd<'_> {
        self.init.socket()
    }

    pub fn has_exited(&mut self) -> bool {
        if self.exit.is_none() {
            self.take_report(Duration::ZERO);
        }
        self.exit.is_some()
    }

    /// Whether all of its processes are gone, or go within `timeout`.
    pub fn is_gone_within(&mut self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        while !self.is_gone && self.take_report(deadline.saturating_duration_since(Instant::now())) {}
        self.is_gone
    }

    pub fn shared_memory_bytes(&self) -> u64 {
        if self.init.is_as_new() { 0 } else { self.init.shared_memory_bytes() }
    }

    /// Kills all that is left, and waits for the main process. Also returns whether the rest went within `timeout`.
    pub fn finish(&mut self, timeout: Duration) -> (ExitReport, bool) {
        if !self.is_gone && self.init.send(&InitRequest::KillAll, &[]).is_err() {
            self.lose_init();
        }
        loop {
            let is_gone = self.is_gone_within(timeout);
            if let Some(exit) = &self.exit {
                return (exit.clone(), is_gone);
            }
        }
    }

    /// Returns whether there was a report within `timeout`.
    fn take_report(&mut self, timeout: Duration) -> bool {
        if !self.init.has_spoken(timeout) {
            return false;
        }
        let Ok(InitReport::Ended { main, all }) = self.init.receive() else {
            self.lose_init();
            return true;
        };
        self.exit = self.exit.take().or(main);
        if let Some(vacated) = all {
            self.is_gone = true;
            self.has_unsent_data = !vacated.has_sent_all;
            self.init.set_as_new(vacated.is_as_new);
        }
        true
    }

    /// Init's death kills the whole task. Even if the main process had succeeded, the others were cut off.
    fn lose_init(&mut self) {
        self.init.kill_and_wait();
        let exit = Exit::Signal(libc::SIGKILL);
        self.exit = Some(ExitReport { exit, ..self.exit.take().unwrap_or_else(ExitReport::empty) });
        self.is_gone = true;
    }
}
