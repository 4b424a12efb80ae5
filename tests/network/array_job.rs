//! An array that fills the grid and waits there, and whose tasks record their own starts.

use std::path::PathBuf;

use crate::harness::{Gate, Grid, lines, until};

const TASKS: usize = 40;

pub struct Flood {
    origin: usize,
    id: String,
    ledger: PathBuf,
    gate: Gate,
}

impl Flood {
    /// Returns once every core of every running site has a task, and no other task is on offer.
    /// An offer that a partition leaves unanswered holds its task until the healing.
    pub fn hold(grid: &Grid, origin: usize) -> Self {
        let name = uuid::Uuid::new_v4().to_string();
        let (ledger, gate) = (grid.ledger(&name), grid.gate(&format!("{name}.open")));
        let script =
            format!("echo $GRIDLB_TASK_ID $GRIDLB_SITE | tee -a {}; {}", ledger.display(), gate.script());
        let id = grid[origin].submit(&["--array", &format!("1-{TASKS}")], &script);
        let cores = 2 * grid.sites.iter().filter(|site| site.is_running()).count();
        until("every core is busy", || lines(&ledger).len() == cores);
        // A site announces room before it reports the starts that fill it, so no offer can follow.
        until("every offer is answered", || {
            let tasks = grid[origin].show(&id).tasks;
            let placed: Vec<_> = tasks.iter().filter(|task| task.site.is_some()).collect();
            placed.len() == cores && placed.iter().all(|task| task.state == api::State::Running)
        });
        Self { origin, id, ledger, gate }
    }

    /// Returns once every task has started.
    pub fn release(&self) {
        self.gate.open();
        until("every task has started", || lines(&self.ledger).len() >= TASKS);
    }

    /// Each task started once, and its output came home.
    pub fn finish(self, grid: &Grid) {
        self.release();
        let origin = &grid[self.origin];
        origin.until_state(&self.id, api::State::Succeeded);
        let mut printed: Vec<_> = origin.ok(&["logs", &self.id]).lines().map(String::from).collect();
        assert_eq!(printed.len(), TASKS);
        let mut started = lines(&self.ledger);
        printed.sort();
        started.sort();
        assert_eq!(started, printed);
    }
}
