//! What processes use, from `/proc`.

use std::fs;
use std::time::{Duration, Instant};

use crate::harness::{Grid, Site, lines};

/// `/proc` counts a hundred ticks a second on every kernel.
const TICK_SECONDS: f64 = 0.01;

/// CPU seconds so far: of the agents, of the keepers, and of the jobs that the keepers have reaped.
pub fn cpu_by_part(grid: &Grid) -> [f64; 3] {
    grid.sites.iter().fold([0.0; 3], |[agents, keepers, jobs], site| {
        let (keeper, reaped) = site.keeper().map_or((0.0, 0.0), cpu);
        [agents + cpu(site.pid()).0, keepers + keeper, jobs + reaped]
    })
}

/// A process's own seconds, and its children's.
fn cpu(pid: i32) -> (f64, f64) {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(4);
    let times: Vec<_> = fields.map(|ticks| ticks.parse::<f64>().unwrap() * TICK_SECONDS).collect();
    (times[0] + times[1], times[2] + times[3])
}

pub fn agent_and_keeper(site: &Site) -> Vec<i32> {
    vec![site.pid(), site.keeper().expect("the keeper runs")]
}

/// MiB of `Pss` or `Rss`, over these processes.
pub fn memory(pids: &[i32], kind: &str) -> f64 {
    let kib = |pid| {
        let totals = lines(format!("/proc/{pid}/smaps_rollup").as_ref());
        let value = totals.iter().find_map(|line| line.strip_prefix(kind)?.strip_prefix(':'));
        value.unwrap().trim_end_matches("kB").trim().parse::<f64>().unwrap()
    };
    pids.iter().map(kib).sum::<f64>() / 1024.0
}

/// Sleeps, and gives each counter's rise for each second.
pub fn rates_over(span: Duration, read: impl Fn() -> Vec<f64>) -> Vec<f64> {
    let (before, start) = (read(), Instant::now());
    std::thread::sleep(span);
    let seconds = start.elapsed().as_secs_f64();
    read().iter().zip(before).map(|(now, then)| (now - then) / seconds).collect()
}

/// CPU seconds, finer than ticks, which an idle process hardly gathers. Threads that have ended are missed.
pub fn fine_cpu(pids: &[i32]) -> f64 {
    let threads = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten());
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum()
}

/// UDP datagrams received on the whole machine, since the kernel keeps no count for a process.
pub fn datagrams() -> f64 {
    let counters = lines("/proc/net/snmp".as_ref());
    counters.iter().find_map(|line| line.strip_prefix("Udp: ")?.split(' ').next()?.parse().ok()).unwrap()
}
