//! The sandbox of one run directory. Building it costs several times as much as a small task, so if a guest leaves it
//! as new, the same submitter's next guest reuses it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{JobSpec, Sandbox, SiteId};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Rlimit;

use super::full::FullSandbox;
use super::plain::PlainSandbox;
use super::{SandboxSpec, try_probe};
use crate::sys::SpawnAbort;
use crate::{Confinement, Launch};

/// A sandbox is reused only for this long, since rules and mounts hold on to what a path led to when they were made.
const MAX_REUSE_AGE: Duration = Duration::from_secs(1);

/// A sandbox of either kind.
pub(crate) enum BuiltSandbox {
    Full(FullSandbox),
    Plain(PlainSandbox),
}

/// A sandbox that is built and ready to enter, and what it was built for.
pub(crate) struct ReusableSandbox {
    pub built: BuiltSandbox,
    origin: SiteId,
    job: Arc<JobSpec>,
    confinement: Confinement,
    gpus: Vec<u32>,
    built_at: Instant,
    /// This signals a change in the keeper's mounts. A new mount might be missing in the sandbox.
    mount_table: File,
}

impl ReusableSandbox {
    /// Builds the best sandbox that this machine can give.
    pub fn new(spec: &SandboxSpec, spawn_abort: &SpawnAbort) -> io::Result<Self> {
        let (built_at, mount_table) = (Instant::now(), File::open("/proc/self/mounts")?);
        let built = match try_probe()? {
            Sandbox::Full => BuiltSandbox::Full(FullSandbox::new(spec, spawn_abort)?),
            Sandbox::Plain { .. } => BuiltSandbox::Plain(PlainSandbox::new(spec)?),
            Sandbox::None(why) => return Err(io::Error::other(why)),
        };
        Ok(Self {
            built,
            origin: spec.launch.run.origin,
            job: spec.launch.spec.clone(),
            confinement: spec.confinement.clone(),
            gpus: spec.launch.gpus.clone(),
            built_at,
            mount_table,
        })
    }

    /// Whether the keeper can spare the descriptors that keeping it takes, and still start later runs.
    pub fn is_affordable(&self, open_files: Rlimit) -> bool {
        open_files.maximum.is_none_or(|limit| (self.mount_table.as_raw_fd() as u64) < limit / 4)
    }

    /// Whether it was built for the user and the site that this run comes from.
    pub fn has_submitter_of(&self, launch: &Launch) -> bool {
        self.origin == launch.run.origin && self.job.user == launch.spec.user
    }

    /// Whether this run may reuse the sandbox. Once this has returned false, the sandbox must be dropped.
    pub fn suits(&self, launch: &Launch) -> bool {
        let mut remounted = [PollFd::new(&self.mount_table, PollFlags::PRI)];
        self.has_submitter_of(launch)
            && launch.confinement.as_deref() == Some(&self.confinement)
            && launch.gpus == self.gpus
            // A new job must find the shared paths as its submitter has just left them.
            && (self.confinement.shared.is_empty() || launch.spec.uuid == self.job.uuid)
            && self.built_at.elapsed() < MAX_REUSE_AGE
            && poll(&mut remounted, Some(&Timespec::default())) == Ok(0)
            && match &self.built {
                BuiltSandbox::Full(sandbox) => sandbox.is_alive(),
                BuiltSandbox::Plain(_) => true,
            }
    }

    /// Whether its guest has left nothing behind. Ask once all of the guest's processes are gone.
    pub fn is_as_new(&self) -> bool {
        match &self.built {
            BuiltSandbox::Full(sandbox) => sandbox.is_as_new(),
            BuiltSandbox::Plain(sandbox) => sandbox.is_as_new(),
        }
    }
}
