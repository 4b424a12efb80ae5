//! The hard limits of one task's cgroup.

use std::io::{self, ErrorKind};

use super::cgroup_dir::CgroupDir;
use crate::Launch;

/// The kernel also counts page tables, its own buffers and the page cache. The hard limit leaves some room for
/// those, since `--memory` does not count them.
const HEADROOM_BYTES: u64 = 64 << 20;
const HEADROOM_FRACTION: u64 = 32;
/// The processes and threads that a guest may have for each of its cores.
const GUEST_PIDS_PER_CORE: u64 = 4096;
/// The kernel refuses a higher limit on processes.
const MAX_PIDS: u64 = 1 << 22;

/// All in which two tasks' cgroups may differ.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CgroupLimits {
    pub memory: Option<u64>,
    pids: Option<u64>,
}

impl CgroupLimits {
    pub fn of(launch: &Launch) -> Self {
        let resources = launch.spec.requirements.resources;
        let memory = resources.memory.saturating_add(HEADROOM_BYTES + resources.memory / HEADROOM_FRACTION);
        let pids = (GUEST_PIDS_PER_CORE * u64::from(resources.cores.max(1))).min(MAX_PIDS);
        Self {
            memory: (resources.memory > 0).then_some(memory),
            pids: launch.confinement.is_some().then_some(pids),
        }
    }

    /// Sets the limits of a new cgroup.
    pub fn apply(self, cgroup: &CgroupDir) -> io::Result<()> {
        // A script would go on after the kernel had killed one of its commands, and might then succeed.
        cgroup.write("memory.oom.group", 1)?;
        if let Some(memory) = self.memory {
            cgroup.write("memory.max", memory)?;
            write_if_present(cgroup, "memory.swap.max", 0)?;
        }
        self.pids.map_or(Ok(()), |pids| write_if_present(cgroup, "pids.max", pids))
    }
}

/// A kernel may be built or booted without some of the files.
fn write_if_present(cgroup: &CgroupDir, name: &str, value: u64) -> io::Result<()> {
    match cgroup.write(name, value) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        written => written,
    }
}
