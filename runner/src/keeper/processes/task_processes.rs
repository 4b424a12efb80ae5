//! The processes of one started run, wherever they were started.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use super::{
    EXIT_POLL_INTERVAL, EXIT_WAIT_TIMEOUT, LeftoverProcess, ProcessIdentity, Reaper, tree, tree_pids,
};
use crate::sandbox::full::SandboxedTask;
use crate::sys::{self, ChildProcess, ExitReport};

/// A run's main process, and all that it has started.
pub(in crate::keeper) enum TaskProcesses<'a> {
    /// The keeper started the main process itself.
    Direct(DirectChild<'a>),
    /// The init of a full sandbox started it.
    Sandboxed(SandboxedTask),
}

/// A main process that is the keeper's own child.
pub(in crate::keeper) struct DirectChild<'a> {
    child: ChildProcess,
    identity: Option<ProcessIdentity>,
    reaper: &'a Reaper,
    /// Whether the main process has been seen to exit.
    has_exited: bool,
    /// Whether all of the job's other processes have gone too.
    has_gone: bool,
}

impl<'a> TaskProcesses<'a> {
    pub fn direct((child, identity): (ChildProcess, Option<ProcessIdentity>), reaper: &'a Reaper) -> Self {
        Self::Direct(DirectChild { child, identity, reaper, has_exited: false, has_gone: false })
    }

    /// The process from which the next keeper can find the rest, if this one dies. A sandbox ends with its keeper.
    pub fn to_record(&self) -> Option<ProcessIdentity> {
        match self {
            Self::Direct(direct) => direct.identity,
            Self::Sandboxed(_) => None,
        }
    }

    /// The process from which all of the run's descend, for as long as its main process lives.
    pub fn root(&self) -> Pid {
        match self {
            Self::Direct(direct) => direct.child.pid,
            Self::Sandboxed(task) => task.init_pid(),
        }
    }

    /// A descriptor that turns readable when the main process exits. Without one, the caller must look now and then.
    pub fn exit_fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Direct(direct) => direct.child.pidfd.as_ref().map(AsFd::as_fd),
            Self::Sandboxed(task) => Some(task.exit_fd()),
        }
    }

    /// Whether the main process has exited.
    pub fn has_exited(&mut self) -> bool {
        match self {
            Self::Direct(direct) => direct.check_exit(),
            Self::Sandboxed(task) => task.has_exited(),
        }
    }

    /// The processes that the run has left, the oldest first. Call it once the main process has exited.
    pub fn leftovers(&mut self) -> Vec<LeftoverProcess> {
        match self {
            Self::Direct(direct) => {
                let leftovers = direct.reaper.leftovers(direct.child.pid);
                direct.has_gone = leftovers.is_empty();
                leftovers
            }
            Self::Sandboxed(task) => {
                let found = in_sandbox(task).into_iter();
                found.map(|process| LeftoverProcess { process, is_shared: false }).collect()
            }
        }
    }

    /// The processes that are certainly the run's. The main process comes before the others.
    pub fn all(&mut self) -> Vec<ProcessIdentity> {
        match (self.has_exited(), &mut *self) {
            (_, Self::Sandboxed(task)) => in_sandbox(task),
            (false, Self::Direct(direct)) => tree(direct.child.pid),
            (true, Self::Direct(_)) => {
                let own = self.leftovers().into_iter().filter(|leftover| !leftover.is_shared);
                own.map(|leftover| leftover.process).collect()
            }
        }
    }

    /// The ids of its processes. This costs less than [`Self::all`], and may miss one that is being born.
    pub fn pids(&self) -> Vec<i32> {
        match self {
            Self::Direct(direct) if direct.has_exited => direct
                .reaper
                .leftovers(direct.child.pid)
                .iter()
                .map(|leftover| leftover.process.id())
                .collect(),
            Self::Direct(direct) => tree_pids(direct.child.pid),
            Self::Sandboxed(task) => {
                let mut pids = tree_pids(task.init_pid());
                pids.retain(|&pid| pid != task.init_pid().as_raw_pid());
                pids
            }
        }
    }

    /// The bytes in a `/dev/shm` that is the run's own.
    pub fn shared_memory_bytes(&self) -> u64 {
        match self {
            Self::Direct(_) => 0,
            Self::Sandboxed(task) => task.shared_memory_bytes(),
        }
    }

    /// Whether a guest has ended before all that it sent could leave its sandbox.
    pub fn has_unsent_data(&self) -> bool {
        matches!(self, Self::Sandboxed(task) if task.has_unsent_data)
    }

    /// Kills all that is left, and reaps the main process. Also returns whether every process is gone.
    pub fn reap(&mut self) -> (io::Result<ExitReport>, bool) {
        match self {
            Self::Direct(direct) => direct.reap(),
            Self::Sandboxed(task) => {
                let (report, is_gone) = task.finish(EXIT_WAIT_TIMEOUT);
                (Ok(report), is_gone)
            }
        }
    }
}

impl DirectChild<'_> {
    fn check_exit(&mut self) -> bool {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.has_exited = self.has_exited || !matches!(waitid(WaitId::Pid(self.child.pid), peek), Ok(None));
        self.has_exited
    }

    fn reap(&mut self) -> (io::Result<ExitReport>, bool) {
        // Until it is reaped, the main process keeps its id, its group's and its session's from being used again.
        let main = self.child.pid;
        let _ = kill_process_group(main, Signal::KILL);
        if !self.has_exited {
            let _ = kill_process(main, Signal::KILL);
            let _ = waitid(WaitId::Pid(main), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            self.has_exited = true;
        }
        let has_gone = self.has_gone || self.reaper.kill_leftovers(main);
        let reaped = sys::reap(main);
        self.reaper.release(main);
        (reaped, has_gone)
    }
}

/// The task's processes, the oldest first. The list is empty only once init has said that none is left, since
/// processes that are born and end while `/proc` is read can be missed.
fn in_sandbox(task: &mut SandboxedTask) -> Vec<ProcessIdentity> {
    let mut pause = Duration::ZERO;
    while !task.is_gone_within(pause) {
        let mut found =
            ProcessIdentity::find(task.init_pid()).map(|init| init.descendants()).unwrap_or_default();
        if !found.is_empty() {
            found.sort_by_key(ProcessIdentity::start_order);
            return found;
        }
        pause = EXIT_POLL_INTERVAL;
    }
    Vec::new()
}
