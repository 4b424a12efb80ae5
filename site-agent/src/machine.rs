//! What the machine has and what else it is doing, for a site that was not told what to offer.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use common::{Labels, Load};
use rustix::fs::{Access, access};
use scheduler::Event;

use crate::agent::Agent;

const PERIOD: Duration = Duration::from_secs(1);
/// Work counts once it has lasted this many samples, so that a flicker sends no report.
const LASTING: usize = 3;
const STEP: u64 = Load::CORE / 2;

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

/// Totals of the first line of `/proc/stat`, and how many processors they are for.
#[derive(Clone, Copy)]
struct Ticks {
    idle: u64,
    all: u64,
    processors: u64,
}

impl Ticks {
    fn read() -> Option<Self> {
        let text = fs::read_to_string("/proc/stat").ok()?;
        // user, nice, system, idle, iowait, irq, softirq and steal. Later fields repeat the first two.
        let fields: Vec<u64> =
            text.split_whitespace().skip(1).take(8).map_while(|field| field.parse().ok()).collect();
        let processors = text.lines().skip(1).take_while(|line| line.starts_with("cpu")).count() as u64;
        Some(Self { idle: fields.get(3)? + fields.get(4)?, all: fields.iter().sum(), processors })
    }

    /// In thousandths of a core.
    fn idle_since(self, earlier: Self) -> Option<u64> {
        (self.idle.saturating_sub(earlier.idle) * self.processors * Load::CORE)
            .checked_div(self.all.saturating_sub(earlier.all))
    }
}

impl Agent {
    pub async fn sample_machine(self: Arc<Self>) -> Option<()> {
        let (mut last, mut samples, mut background) = (Ticks::read()?, [0; LASTING], 0);
        loop {
            tokio::time::sleep(PERIOD).await;
            let ticks = Ticks::read()?;
            let load =
                self.view(|site| site.members().find(|view| view.site == self.id).map(|view| view.load))?;
            let idle = ticks.idle_since(std::mem::replace(&mut last, ticks)).unwrap_or(load.capacity);
            samples.rotate_left(1);
            // Whatever is neither idle nor given to jobs is someone else's.
            samples[0] = load.capacity.saturating_sub(idle).saturating_sub(load.demand - background);
            let lasting = (samples.iter().min()? + STEP / 2) / STEP * STEP;
            if std::mem::replace(&mut background, lasting) != lasting {
                self.handle(Event::Background(common::Background::steady(lasting)));
            }
        }
    }
}
