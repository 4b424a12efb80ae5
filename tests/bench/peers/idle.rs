//! What a site costs while it has nothing to do.

use std::time::Duration;

use super::resource_usage::{agent_and_keeper, fine_cpu, memory, rates_over};
use super::results_table::{Target, state};
use crate::harness::{BINARY, Grid};
use crate::measure::{Samples, scaled};

/// For the work of starting and joining to end.
pub const QUIET: Duration = Duration::from_secs(4);
pub const WINDOW: Duration = Duration::from_secs(3);

pub fn roles() {
    let mut grid = Grid::empty();
    for _ in 0..3 {
        // With no `--cores` or `--speed`, it watches its machine as a user's agent does.
        let mut site = grid.prepare(&[]);
        site.measures_speed = true;
        // Sites that shared one program file would each be charged a third of it.
        site.binary = site.home().join("gridlb");
        std::fs::copy(BINARY, &site.binary).unwrap();
        grid.enter(site);
    }
    let (master, backup) = grid.settle();
    let backup = backup.unwrap();
    let sites = [master, backup, 3 - master - backup].map(|at| agent_and_keeper(&grid[at]));
    std::thread::sleep(QUIET);
    let read = || sites.iter().map(|pids| 100.0 * fine_cpu(pids)).collect();
    let windows: Vec<_> = (0..scaled(3)).map(|_| rates_over(WINDOW, read)).collect();
    for (at, role) in ["master", "backup", "member"].iter().enumerate() {
        let size = |kind| Samples::from_iter([memory(&sites[at], kind)]);
        state(&format!("an idle {role} with its keeper: PSS"), " MiB", &size("Pss"), Target::AtMost(15.0));
        state("RSS, which counts their shared pages twice", " MiB", &size("Rss"), Target::None);
        state("CPU, of one core", "%", &windows.iter().map(|cpu| cpu[at]).collect(), Target::AtMost(0.5));
    }
}
