//! Samples the machine's other work: the CPU time that is neither idle, nor the agent's, nor its jobs'.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::DirEntryExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::Load;
use policy::BackgroundForecaster;
use procfs_core::FromRead;
use procfs_core::process::Stat;
use runner::KeeperDirs;
use rustix::thread::{CpuSet, sched_getaffinity};
use scheduler::Event;

use crate::blocking;
use crate::core::AgentCore;

/// Samples for ever, and gives the scheduler each new forecast. `cores` is the number that the machine has.
pub async fn sample_other_work(core: Arc<AgentCore>, dirs: KeeperDirs, cores: u32, interval: Duration) {
    let mut owners = ProcessOwners::default();
    let mut forecaster = BackgroundForecaster::default();
    let mut last: Option<(Instant, CpuTicks)> = None;
    loop {
        let dirs = dirs.clone();
        let ticks;
        (owners, ticks) = blocking(move || {
            let ticks = CpuTicks::read(owners.own_ticks(&dirs));
            (owners, ticks)
        })
        .await;
        if let Some(((then, earlier), ticks)) = last.zip(ticks)
            && let Some(load) = ticks.others_since(earlier, cores)
            && let Some(forecast) = forecaster.sample(then.elapsed(), load)
        {
            tracing::debug!(forecast.next, forecast.usual, "other work, in thousandths of a core");
            core.handle(Event::Background(forecast));
        }
        last = ticks.map(|ticks| (Instant::now(), ticks));
        tokio::time::sleep(interval).await;
    }
}

/// CPU time in clock ticks, summed over the processors that the agent may use.
#[derive(Clone, Copy, Default)]
struct CpuTicks {
    processors: u64,
    all: u64,
    idle: u64,
    /// The time used by the agent, the keeper and the site's jobs.
    own: u64,
}

impl CpuTicks {
    fn read(own: u64) -> Option<Self> {
        let allowed = sched_getaffinity(None).ok();
        let is_allowed = |cpu| allowed.is_none_or(|set| cpu < CpuSet::MAX_CPU && set.is_set(cpu));
        Some(Self { own, ..Self::parse(&fs::read_to_string("/proc/stat").ok()?, is_allowed)? })
    }

    /// Parses `/proc/stat`. This is done by hand because procfs-core drops each processor's number, which the
    /// affinity mask refers to, and the numbers have gaps when a processor is offline.
    fn parse(stat: &str, is_allowed: impl Fn(usize) -> bool) -> Option<Self> {
        let mut ticks = Self::default();
        let lines = stat.lines().filter_map(|line| line.strip_prefix("cpu")?.split_once(' '));
        for (_, line) in lines.filter(|(cpu, _)| cpu.parse().is_ok_and(&is_allowed)) {
            // user, nice, system, idle, iowait, irq, softirq and steal. Later fields repeat the first two.
            let fields: Vec<u64> = line.split(' ').take(8).map_while(|field| field.parse().ok()).collect();
            ticks.processors += 1;
            ticks.all += fields.iter().sum::<u64>();
            ticks.idle += fields.get(3)? + fields.get(4)?;
        }
        Some(ticks)
    }

    /// Returns how much of `cores` other work took, in thousandths of a core. Under a CPU quota, other work is
    /// counted against the spare processors first.
    ///
    /// Returns `None` if a total fell, as when a process ends while it is being counted.
    fn others_since(self, earlier: Self, cores: u32) -> Option<u64> {
        let ours = self.idle.saturating_sub(earlier.idle) + self.own.checked_sub(earlier.own)?;
        let ours = (ours * self.processors * Load::CORE).checked_div(self.all.checked_sub(earlier.all)?)?;
        Some((self.processors.min(cores.into()) * Load::CORE).saturating_sub(ours))
    }
}

/// Remembers whether each process belongs to the site, so that a sample reads only those that do. A process is
/// known by its id and its inode in `/proc`.
#[derive(Default)]
struct ProcessOwners(HashMap<(i32, u64), ProcessOwner>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum ProcessOwner {
    Site,
    /// The process has been looked at once. It gets a second look, since a keeper is not recognised until its
    /// `exec`.
    Undecided,
    Other,
}

impl ProcessOwners {
    /// Returns the CPU time of the agent, the keeper and all jobs. A process that ends passes its time to its
    /// parent.
    fn own_ticks(&mut self, dirs: &runner::KeeperDirs) -> u64 {
        let known = std::mem::take(&mut self.0);
        let mut total = 0;
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse::<i32>().ok()) else {
                continue;
            };
            let owner = match known.get(&(pid, entry.ino())) {
                Some(&sure @ (ProcessOwner::Site | ProcessOwner::Other)) => sure,
                _ if pid.cast_unsigned() == std::process::id() => ProcessOwner::Site,
                _ if runner::is_job(dirs, pid) == Some(true) => ProcessOwner::Site,
                Some(ProcessOwner::Undecided) => ProcessOwner::Other,
                None => ProcessOwner::Undecided,
            };
            if owner == ProcessOwner::Site {
                total += ticks_of(pid).unwrap_or(0);
            }
            self.0.insert((pid, entry.ino()), owner);
        }
        total
    }
}

/// Returns the user and system time of a process, and of the children that it has reaped.
fn ticks_of(pid: i32) -> Option<u64> {
    let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    (stat.utime + stat.stime).checked_add_signed(stat.cutime + stat.cstime)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of four processors, the first three were busy throughout, and the site's own work took one.
    fn others(is_allowed: fn(usize) -> bool, cores: u32) -> Option<u64> {
        let stat = "cpu  250 0 50 90 10 0 0 0 0 0\ncpu0 100 0 0 0 0 0 0 0 0 0\ncpu1 50 0 50 0 0 0 0 0 0 0\n\
                    cpu2 100 0 0 0 0 0 0 0 0 0\ncpu3 0 0 0 90 10 0 0 0 0 0\nintr 7 0\n";
        CpuTicks { own: 100, ..CpuTicks::parse(stat, is_allowed)? }.others_since(CpuTicks::default(), cores)
    }

    #[test]
    fn the_sites_own_work_is_not_the_owners() {
        assert_eq!(others(|_| true, 4), Some(2_000));
    }

    #[test]
    fn an_idle_processor_helps_under_a_quota_but_not_outside_the_agents_affinity() {
        assert_eq!(others(|_| true, 2), Some(0));
        assert_eq!(others(|cpu| cpu < 2, 2), Some(1_000));
    }
}
