//! What the machine has and what else it is doing, for a site that was not told what to offer.

mod other_work;
mod speed;

use std::path::Path;
use std::{env, fs};

use common::Labels;
use rustix::fs::{Access, access};

pub use speed::speed;

pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

/// The machine's, or the lowest limit on the agent's cgroup and those above it.
pub fn memory() -> u64 {
    let machine = rustix::system::sysinfo();
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let files = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", group) => Some(("/sys/fs/cgroup", group, "memory.max")),
        ("memory", group) => Some(("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes")),
        _ => None,
    });
    let files = files.flat_map(|(mount, group, file)| {
        Path::new(group).ancestors().map(move |group| format!("{mount}{}/{file}", group.display()))
    });
    let limits = files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.fold(machine.totalram.saturating_mul(machine.mem_unit.into()), u64::min)
}

/// The tools of a cluster that scripts written for Slurm may call.
pub fn labels() -> Labels {
    let runs = |path: &Path| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    let srun = env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| runs(&dir.join("srun")));
    let module = ["MODULESHOME", "LMOD_CMD"].iter().filter_map(env::var_os).any(|value| !value.is_empty());
    let found = [("srun", srun), ("module", module)].into_iter().filter(|(_, found)| *found);
    found.map(|(tool, _)| (tool.into(), "yes".into())).collect()
}

/// Without its domain.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().split('.').next().unwrap_or_default().into()
}
