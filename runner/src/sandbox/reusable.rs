//! The sandbox of one run directory. Building it costs a third as much as a small task, so if a guest leaves it as
//! new, the directory's next guest reuses it. Each guest still makes a Landlock domain of its own from the rules.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Rlimit;
use uuid::Uuid;

use super::{SandboxSpec, check, namespace_failed, namespaces_allowed};
use crate::sys::{ChildStack, IpcHandles, Namespaces, SandboxHandles};
use crate::{Confinement, Launch};
use files::tree;

/// A sandbox is reused only for this long, since rules and mounts hold on to what a path led to when they were made.
const MAX_REUSE_AGE: Duration = Duration::from_secs(1);

/// What a sandbox depends on, besides its run directory. Only a run with the same key may reuse it.
#[derive(Clone, PartialEq)]
pub(crate) struct SandboxKey {
    shared: Vec<PathBuf>,
    gpus: Vec<u32>,
    /// A new job must find the shared paths as its submitter has just left them.
    job: Option<Uuid>,
}

impl SandboxKey {
    pub fn new(launch: &Launch, Confinement { shared, .. }: &Confinement) -> Self {
        let job = (!shared.is_empty()).then_some(launch.spec.uuid);
        Self { shared: shared.clone(), gpus: launch.gpus.clone(), job }
    }
}

/// A sandbox that is built and ready to enter.
pub(crate) struct ReusableSandbox {
    pub handles: SandboxHandles,
    key: SandboxKey,
    built: Instant,
    /// This signals a change in the keeper's mounts. A new mount would be missing in the sandbox, or writable.
    mount_table: File,
    ipc_state: Option<IpcState>,
}

impl ReusableSandbox {
    /// Builds a sandbox. It does without namespaces if they are not wanted, or cannot be had.
    pub fn new(
        spec: &SandboxSpec,
        key: SandboxKey,
        namespace: bool,
        stack: &mut ChildStack,
    ) -> io::Result<Self> {
        check(spec.separate_account).map_err(io::Error::other)?;
        let (built, mount_table) = (Instant::now(), File::open("/proc/self/mounts")?);
        let mounts = (namespace && namespaces_allowed()).then(|| spec.mounts()).transpose()?;
        let private_shm = mounts.as_ref().is_some_and(|mounts| mounts.shm_rights.is_some());
        let ruleset = spec.ruleset(private_shm).map_err(io::Error::other)?;
        let ruleset = ruleset.ok_or_else(|| io::Error::other("Landlock is not enforced"))?;
        let made = mounts.map(|mounts| Namespaces::create(&mounts, ruleset.as_fd(), stack));
        let (namespaces, ipc_handles) = match made.transpose() {
            Ok(made) => made.unzip(),
            Err(errno) => {
                namespace_failed(errno);
                return Self::new(spec, key, false, stack);
            }
        };
        let handles = SandboxHandles { ruleset, filter: spec.filter(namespaces.is_some()), namespaces };
        Ok(Self {
            handles,
            key,
            built,
            mount_table,
            ipc_state: ipc_handles.flatten().and_then(IpcState::new),
        })
    }

    /// Whether the keeper can spare the dozen descriptors that keeping it takes, and still start later runs.
    pub fn is_affordable(&self, open_files: Rlimit) -> bool {
        open_files.maximum.is_none_or(|limit| (self.mount_table.as_raw_fd() as u64) < limit / 4)
    }

    /// Whether a run with this key may reuse the sandbox. Once this has returned false, the sandbox must be dropped.
    pub fn suits(&self, key: &SandboxKey) -> bool {
        let mut remounted = [PollFd::new(&self.mount_table, PollFlags::PRI)];
        self.key == *key
            && self.built.elapsed() < MAX_REUSE_AGE
            && poll(&mut remounted, Some(&Timespec::default())) == Ok(0)
    }

    /// Whether its guest has left nothing behind. Ask once all of the guest's processes are gone.
    pub fn is_as_new(&self) -> bool {
        match self.handles.namespaces {
            Some(_) => self.ipc_state.as_ref().is_some_and(IpcState::is_empty),
            None => !namespaces_allowed(),
        }
    }
}

/// The places in the namespaces where something can outlast a guest. It cannot change the mounts.
struct IpcState {
    shm: Option<(File, DirMetadata)>,
    queues: File,
    tables: [OwnedFd; 3],
}

impl IpcState {
    fn new(IpcHandles { shm, queues, tables }: IpcHandles) -> Option<Self> {
        let shm = match shm.map(File::from) {
            Some(dir) => Some(DirMetadata::of(&dir).map(|attributes| (dir, attributes))?),
            None => None,
        };
        Some(Self { shm, queues: queues.into(), tables })
    }

    fn is_empty(&self) -> bool {
        self.shm.iter().all(|(dir, new)| is_empty(dir) && DirMetadata::of(dir).as_ref() == Some(new))
            && is_empty(&self.queues)
            && self.tables.iter().all(has_only_a_heading)
    }
}

/// What shows that a directory was changed. Its time of change alone would miss what happens within one tick of the
/// clock.
#[derive(PartialEq)]
struct DirMetadata {
    mode: u32,
    times: [(i64, i64); 3],
    extended_bytes: usize,
}

impl DirMetadata {
    fn of(dir: &File) -> Option<Self> {
        let found = dir.metadata().ok()?;
        Some(Self {
            mode: found.mode(),
            times: [
                (found.atime(), found.atime_nsec()),
                (found.mtime(), found.mtime_nsec()),
                (found.ctime(), found.ctime_nsec()),
            ],
            extended_bytes: rustix::fs::flistxattr(dir, &mut [0u8; 0]).ok()?,
        })
    }
}

fn is_empty(mut dir: &File) -> bool {
    dir.rewind().is_ok() && tree::names(dir).is_ok_and(|names| names.is_empty())
}

fn has_only_a_heading(table: &OwnedFd) -> bool {
    let mut text = [0; 512];
    rustix::io::pread(table, &mut text, 0).is_ok_and(|count| {
        text[..count].iter().position(|&byte| byte == b'\n').is_some_and(|end| end + 1 == count)
    })
}
