//! Detects the machine's cores, memory, speed and other work, for a site that was not told what to offer.

mod other_work;
mod speed;

use std::path::Path;
use std::{env, fs};

use common::Labels;
use procfs_core::{FromRead, ProcessCGroups};

pub use other_work::sample_other_work;
pub use speed::speed;

/// Returns how many cores the agent may use.
pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

/// Returns the machine's memory in bytes, or the lowest limit on the agent's cgroup and those above it if that is
/// less.
pub fn memory() -> u64 {
    let machine = rustix::system::sysinfo();
    let mut lowest = machine.totalram.saturating_mul(machine.mem_unit.into());
    let Ok(ProcessCGroups(groups)) = ProcessCGroups::from_file("/proc/self/cgroup") else { return lowest };
    for group in groups {
        // Version 2 of cgroups has one hierarchy, which names no controller.
        let (mount, file) = match group.controllers.as_slice() {
            [] => ("/sys/fs/cgroup", "memory.max"),
            [controller] if controller == "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => continue,
        };
        for ancestor in Path::new(&group.pathname).ancestors() {
            if let Ok(text) = fs::read_to_string(format!("{mount}{}/{file}", ancestor.display()))
                && let Ok(limit) = text.trim().parse()
            {
                lowest = lowest.min(limit);
            }
        }
    }
    lowest
}

/// Returns a label for each cluster tool that is installed here, since scripts written for Slurm may call them.
pub fn labels() -> Labels {
    let search = runner::find_program("srun".as_ref(), &env::var_os("PATH").unwrap_or_default(), None);
    let srun = matches!(search, Ok(runner::ProgramSearch::Found(_)));
    let module = ["MODULESHOME", "LMOD_CMD"].iter().filter_map(env::var_os).any(|value| !value.is_empty());
    let found = [("srun", srun), ("module", module)].into_iter().filter(|(_, found)| *found);
    found.map(|(tool, _)| (tool.into(), "yes".into())).collect()
}

/// Returns the machine's name, without its domain.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().split('.').next().unwrap_or_default().into()
}
