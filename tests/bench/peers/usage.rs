//! What processes use, from `/proc`.

use std::fs;

use crate::harness::Grid;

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
