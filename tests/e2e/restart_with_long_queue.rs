//! A restart with more waiting jobs than the site reads before it serves.

use std::fs;
use std::path::Path;

use api::State;

use crate::harness::{Grid, Site, lines, until};

/// So many that the last are still unread while a test acts on them.
const JOBS: usize = 40;

/// Job 1 holds the only core until the gate `go` opens. Each job notes its id.
fn queue(count: usize) -> (Grid, String) {
    let grid = Grid::of(&[1]);
    let note = format!("echo $GRIDLB_JOB_ID >> {}", grid.ledger("ledger").display());
    let first = grid[0].submit(&[], &format!("{note}; {}", grid.gate("go").script()));
    grid[0].until_state(&first, State::Running);
    (1..count).for_each(|_| drop(grid[0].submit(&[], &note)));
    (grid, note)
}

/// With `pace`, it reads that many jobs at once, and as many each second.
fn restart(site: &mut Site, pace: Option<usize>) {
    site.kill();
    site.agent_env = pace.map(|jobs| ("GRIDLB_SLOW_START".into(), jobs.to_string())).into_iter().collect();
    site.start();
}

fn ran(grid: &Grid) -> Vec<usize> {
    lines(&grid.shared().join("ledger")).iter().map(|id| id[2..].parse().unwrap()).collect()
}

#[test]
fn jobs_run_once_and_in_order_whenever_they_are_read() {
    let (mut grid, note) = queue(12);
    grid[0].submit(&["--priority", "1"], &note);
    restart(&mut grid[0], Some(4));
    let last = grid[0].submit(&[], &note);
    grid[0].show("11");
    grid.gate("go").open();
    grid[0].ok(&["wait", &last]);
    assert_eq!(ran(&grid), [1, 13, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14]);
}

#[test]
fn commands_act_on_jobs_that_have_not_been_read() {
    let (mut grid, note) = queue(JOBS);
    let child = grid[0].submit(&["--after", "40"], &note);
    restart(&mut grid[0], Some(1));
    let site = &grid[0];
    assert!(site.ok(&["jobs", "--before", "40", "--limit", "1"]).contains("starting up"));
    assert_eq!(site.ok(&["cancel", "39", "40"]), "a-39: cancelled 1 task\na-40: cancelled 1 task\n");
    assert_eq!(site.show(&child).summary.state, State::Cancelled);
    assert_eq!(site.ok(&["hold", "38"]), "a-38: held 1 task\n");
    assert_eq!(site.ok(&["retry", "37"]), "a-37 has no task to retry\n");
    let follower = site.submit(&["--after", "36"], &note);
    site.ok(&["priority", "36", "1"]);
    site.ok(&["priority", &follower, "1"]);
    grid.gate("go").open();
    site.ok(&["wait", &follower]);

    restart(&mut grid[0], Some(20));
    grid[0].ok(&["wait", "37", &grid[0].submit(&[], "true")]);
    assert_eq!(ran(&grid), [1, 36, 42].into_iter().chain(2..36).chain([37]).collect::<Vec<_>>());
}

#[test]
fn a_job_is_retried_after_a_parent_that_has_not_been_read() {
    let (mut grid, note) = queue(JOBS);
    let child = grid[0].submit(&["--after", "40"], &note);
    grid[0].ok(&["cancel", &child]);
    restart(&mut grid[0], Some(1));
    grid[0].ok(&["retry", &child]);
    assert_eq!(grid[0].show(&child).summary.reason.unwrap(), "waiting for a-40 to succeed");
    assert_eq!(grid[0].show(&child).summary.reason_code.unwrap(), "waiting-for-parents");
}

#[test]
fn an_unread_job_keeps_its_results_folder() {
    let (mut grid, note) = queue(3);
    grid[0].submit(&["--results", "out"], &note);
    restart(&mut grid[0], Some(2));
    grid[0].run(&["submit", "--results", "out", "--", "true"]).failed_with("the results of job 4");
}

#[test]
fn a_rollback_holds_the_unread_jobs_even_if_the_agent_dies_before_it_has_read_them() {
    let (mut grid, note) = queue(JOBS);
    grid[0].kill();
    let files = ["store.db", "store.db-wal"].map(|name| grid[0].dir.join(name));
    let saved = files.each_ref().map(|path| fs::read(path).unwrap());
    grid[0].start();
    grid[0].submit(&[], &note);
    grid[0].kill();
    files.iter().map(Path::new).zip(saved).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());

    restart(&mut grid[0], Some(1));
    let fresh = grid[0].submit(&[], "true");
    restart(&mut grid[0], Some(20));
    grid.gate("go").open();
    grid[0].ok(&["wait", &fresh]);
    grid[0].ok(&["retry", "40"]);
    until("the released job has run", || ran(&grid).len() > 1);
    restart(&mut grid[0], None);
    assert_eq!(grid[0].ok(&["jobs"]).matches("held").count(), JOBS - 2);
    assert_eq!(ran(&grid), [1, 40]);
}
