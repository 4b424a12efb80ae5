//! The full sandbox: a guest's own root, processes, IPC and network, made from namespaces. It works from Linux 4.18.
//!
//! Each sandbox has an init process, which is the keeper's child and process 1 inside. It builds the sandbox from a
//! plan, and then starts one task after another in it. When init ends, the kernel ends all that runs there.
//!
//! | In the keeper | In init |
//! | --- | --- |
//! | `layout` and `etc_files` plan the root | `root` mounts it, and `rules` adds Landlock and seccomp |
//! | `init_handle` starts init, and talks to it | `init` starts and reaps the tasks |
//! | `task` follows one task | `residue` sees what a task has left behind |

mod error;
mod etc_files;
mod init;
mod init_handle;
mod layout;
mod mount_flags;
mod protocol;
mod residue;
mod root;
mod rules;
mod task;

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use files::tree;
use guest_network::NetworkPolicy;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

use self::error::{BuildError, Step};
pub(crate) use self::init::init_main;
use self::init_handle::InitHandle;
pub(crate) use self::init_handle::is_init;
use self::layout::RootLayout;
pub(crate) use self::layout::TEMPORARY_DIRS;
use self::protocol::BuildPlan;
pub(crate) use self::task::SandboxedTask;
use super::{LANDLOCK, SandboxSpec, account_for};
use crate::gpu_devices::guest_device_files;
use crate::sys::{ChildFds, ProcessCommand, SpawnAbort, SpawnError, SpawnStep};

/// A full sandbox that is ready for a task.
pub(crate) struct FullSandbox {
    init: Arc<InitHandle>,
}

impl FullSandbox {
    pub(super) fn new(spec: &SandboxSpec, spawn_abort: &SpawnAbort) -> io::Result<Self> {
        // The sandbox's private directory becomes its `/tmp`. An earlier sandbox may have left mount points in it.
        tree::remove(spec.private_dir)?;
        fs::create_dir(spec.private_dir)?;
        fs::set_permissions(spec.private_dir, Permissions::from_mode(0o1777))?;
        let devices = guest_device_files(&spec.launch.gpus);
        let plan = BuildPlan {
            layout: RootLayout::for_guest(spec),
            etc_files: etc_files::generate(&spec.launch.spec.user.name, spec.account, spec.home),
            gpu_devices: devices.into_iter().map(Into::into).collect(),
            network: spec.confinement.network.clone(),
            landlock_abi: *LANDLOCK as i32,
            largest_allocation: spec.largest_allocation,
        };
        Ok(Self { init: InitHandle::start(&plan, spawn_abort)?.into() })
    }

    /// Returns once the program has begun. The sandbox's earlier task must be gone.
    pub fn spawn(
        &self,
        command: ProcessCommand,
        child_fds: ChildFds,
        spawn_abort: &SpawnAbort,
    ) -> Result<SandboxedTask, SpawnError> {
        SandboxedTask::start(self.init.clone(), command, child_fds, spawn_abort)
    }

    pub(super) fn is_alive(&self) -> bool {
        // An idle init says nothing, so its socket turns readable only when it dies.
        !self.init.has_spoken(Default::default())
    }

    pub(super) fn is_as_new(&self) -> bool {
        self.init.is_as_new()
    }
}

/// Builds a sandbox with nothing but the system in it, and takes a process through every step of a start.
pub(super) fn try_out() -> Result<(), BuildError> {
    let plan = BuildPlan {
        layout: RootLayout::for_probe(),
        etc_files: Vec::new(),
        gpu_devices: Vec::new(),
        network: NetworkPolicy::default(),
        landlock_abi: *LANDLOCK as i32,
        largest_allocation: 0,
    };
    let spawn_abort = SpawnAbort::default();
    let sandbox = FullSandbox { init: InitHandle::start(&plan, &spawn_abort)?.into() };
    let command = ProcessCommand {
        args: vec![c"/no-such-program".into()],
        dir: c"/".into(),
        account: account_for(None, true),
        ..ProcessCommand::default()
    };
    let (_, output) = pipe_with(PipeFlags::CLOEXEC).step("make a pipe")?;
    let child_fds = ChildFds { stdin: None, stdout: output.as_fd(), stderr: output.as_fd(), cgroup: None };
    match sandbox.spawn(command, child_fds, &spawn_abort) {
        Ok(_) | Err(SpawnError(SpawnStep::Exec, Errno::NOENT)) => Ok(()),
        Err(SpawnError(SpawnStep::Account, errno)) => Err(errno).step("change to the guests' account"),
        Err(SpawnError(_, errno)) => Err(errno).step("start a process in the sandbox"),
    }
}
