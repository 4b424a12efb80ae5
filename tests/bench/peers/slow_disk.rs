//! A site whose agent and keeper wait 10 ms longer for each sync.

use std::path::PathBuf;

use super::{command, compile};
use crate::harness::{BINARY, Grid, lines};
use crate::measure::seconds;

pub struct SlowDisk {
    pub grid: Grid,
    log: PathBuf,
}

impl SlowDisk {
    pub fn with_cores(cores: u32) -> Self {
        let mut grid = Grid::empty();
        let slow = compile(grid.root(), "slow_sync", include_str!("slow_sync.c"), &["-pthread"]);
        let log = grid.root().join("syncs");
        let mut probe = command(&slow);
        probe.arg(&log).arg("/bin/sync").args([&log; 10]);
        assert!(seconds(|| assert!(probe.status().unwrap().success())) >= 0.1, "syncs are not delayed");

        let mut site = grid.prepare(&["--cores", &cores.to_string()]);
        site.wrap(&format!("exec {} {} $real \"$@\"", slow.display(), log.display()));
        grid.enter(site);
        // Commands are timed without the wrapper.
        grid[0].binary = BINARY.into();
        grid.settle();
        Self { grid, log }
    }

    /// How many syncs have been delayed, for the agent and for the keeper.
    pub fn syncs(&self) -> [usize; 2] {
        let (log, site) = (lines(&self.log), &self.grid[0]);
        [site.pid(), site.keeper().unwrap()]
            .map(|pid| log.iter().filter(|line| line.parse() == Ok(pid)).count())
    }
}
