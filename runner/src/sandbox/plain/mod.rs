//! The plain sandbox, for systems that refuse namespaces: a Landlock domain, a seccomp filter and a supervisor.
//!
//! Landlock (`ruleset`) decides what a guest may open and trace. The `filter` refuses what Landlock does not cover, or
//! passes it to the `supervisor`, a thread of the keeper's. That reads the `call`, and decides by its kind:
//!
//! | Module | What a guest may do |
//! | --- | --- |
//! | `signals`, `affinity` | act on the processes that carry its task's `mark` |
//! | `metadata` | change the modes, owners and times of files that it may write |
//! | `watches` | watch files that it may read |
//! | `sockets`, with `tcp`, `listeners` and `unix` | connect to its own sockets, and to the allowed ports |
//! | `allocation` | take a bounded amount of the disk in one call |
//! | `shared_memory` | use names in a `/dev/shm` of its own |
//!
//! A guest's other threads can change its memory and descriptors while a call waits. So the supervisor copies what it
//! judges, and then does the act itself, with the guest's `rights`. It lets a call continue only on the strength of
//! the registers, or where Landlock will judge the call anyway.

// The calls are matched by libc's names for them.
#![allow(non_upper_case_globals)]

mod affinity;
mod allocation;
mod call;
mod environment;
mod filter;
mod listeners;
mod mark;
mod metadata;
mod rights;
mod ruleset;
mod shared_memory;
mod signals;
mod sockets;
mod supervisor;
mod tcp;
mod unix;
mod watches;

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use guest_network::NetworkPolicy;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

pub(crate) use self::environment::adapt_environment;
pub(crate) use self::mark::TaskMark;
pub(crate) use self::supervisor::Supervisor;
use super::{SandboxSpec, account_for};
use crate::sys::{
    ChildFds, OutputFiles, ProcessCommand, SpawnAbort, SpawnError, SpawnPlan, SpawnStep, Spawner,
};

/// A plain sandbox that is ready to enter. Each guest makes a Landlock domain of its own from its ruleset.
pub(crate) struct PlainSandbox {
    pub ruleset: OwnedFd,
    grants: Arc<Grants>,
}

/// What the supervisor allows a sandbox's guests. All paths are free of links.
#[derive(Default)]
struct Grants {
    run_dir: PathBuf,
    /// The directory that stands for `/dev/shm`. It is made when it is first needed.
    shared_memory_dir: PathBuf,
    /// The system's paths, without what is hidden in them.
    readable: Vec<PathBuf>,
    /// The shared paths, without what is hidden in them.
    writable: Vec<PathBuf>,
    network: NetworkPolicy,
    largest_allocation: u64,
}

impl Grants {
    fn may_read(&self, place: &Path) -> bool {
        self.may_change(place) || self.readable.iter().any(|root| place.starts_with(root))
    }

    fn may_change(&self, place: &Path) -> bool {
        // The mode of the run directory itself keeps other accounts out.
        let is_own = place.starts_with(&self.run_dir) && place != self.run_dir;
        is_own || self.writable.iter().any(|root| place.starts_with(root))
    }
}

impl PlainSandbox {
    pub(super) fn new(spec: &SandboxSpec) -> io::Result<Self> {
        let grants = Grants {
            run_dir: spec.run_dir.into(),
            shared_memory_dir: spec.private_dir.into(),
            readable: spec.allowed_paths.readable().collect(),
            writable: spec.allowed_paths.writable().collect(),
            network: spec.confinement.network.clone(),
            largest_allocation: spec.largest_allocation,
        };
        let ruleset = ruleset::for_guest(&grants)?;
        Ok(Self { ruleset, grants: grants.into() })
    }

    /// Whether its guest has left nothing behind.
    pub(super) fn is_as_new(&self) -> bool {
        let found = fs::symlink_metadata(&self.grants.shared_memory_dir);
        found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }
}

/// Takes a process through every step of a start, in a sandbox that allows nothing.
pub(super) fn try_out() -> io::Result<()> {
    let grants = Grants::default();
    let sandbox = PlainSandbox { ruleset: ruleset::for_guest(&grants)?, grants: grants.into() };
    // The start fails at this file, which is before the child would unblock signals that the caller may handle.
    let files = OutputFiles { stdout: c"".into(), stderr: None, append: true, keep: [false; 2] };
    let command = ProcessCommand {
        args: vec![c"".into()],
        dir: c"/".into(),
        files: Some(files),
        account: account_for(None, true),
        ..ProcessCommand::default()
    };
    let (_, output) = pipe_with(PipeFlags::CLOEXEC)?;
    let child_fds = ChildFds { stdin: None, stdout: output.as_fd(), stderr: output.as_fd(), cgroup: None };
    let plan = SpawnPlan {
        command: &command,
        child_fds,
        sandbox: Some(&sandbox),
        spawn_abort: &SpawnAbort::default(),
    };
    let (step, errno) = match Spawner::new().spawn(&plan) {
        Ok(_) | Err(SpawnError(SpawnStep::Output(_), _)) => return Ok(()),
        Err(SpawnError(_, errno)) if files::is_shortage(&errno.into()) => return Err(errno.into()),
        Err(SpawnError(SpawnStep::Sandbox, Errno::BUSY)) => {
            return Err(io::Error::other("another program already supervises this one's system calls"));
        }
        Err(SpawnError(SpawnStep::Sandbox, errno)) => ("set up seccomp and Landlock", errno),
        Err(SpawnError(SpawnStep::Account, errno)) => ("change to the guests' account", errno),
        Err(SpawnError(_, errno)) => ("start a process with its own limit on file locks", errno),
    };
    Err(io::Error::other(format!("cannot {step}: {errno}")))
}
