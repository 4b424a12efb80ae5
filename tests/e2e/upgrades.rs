//! An agent that is replaced by another binary while its jobs run.

use std::fs;
use std::process::Command;

use api::State;
use rustix::process::Signal;

use crate::harness::{BINARY, Grid, Site, is_alive, lines, signal, until, until_some};

/// Restarts the site from a new copy of the program.
fn upgrade(site: &mut Site, name: &str) {
    site.stop();
    site.binary = site.home().join(name);
    assert!(Command::new("cp").arg(BINARY).arg(&site.binary).status().unwrap().success());
    site.start();
}

/// Starts a job that prints its keeper's id and then runs `script`. Returns the job's id and the keeper's.
fn start(site: &Site, options: &[&str], script: &str) -> (String, i32) {
    let id = site.submit_running(options, &format!("echo $PPID; {script}"));
    let keeper = until_some("the job prints", || site.ok(&["logs", &id]).trim().parse().ok());
    (id, keeper)
}

#[test]
fn after_an_upgrade_the_new_binary_starts_new_jobs_and_the_old_keeper_leaves_with_its_last() {
    let mut grid = Grid::of(&[3]);
    let (first, second) = (grid.gate("first"), grid.gate("second"));
    let script = |gate: String| format!("seq 10000 > early; {gate}; seq 10000; echo done > late");
    let (kept, old) = start(&grid[0], &["--results", "old"], &script(first.script()));
    let (cancelled, _) = start(&grid[0], &[], "exec sleep 999");
    upgrade(&mut grid[0], "next");

    let site = &grid[0];
    let (later, new) = start(site, &["--results", "new"], &script(second.script()));
    assert_eq!(fs::read_link(format!("/proc/{new}/exe")).unwrap(), site.binary.canonicalize().unwrap());
    let crowded_out = site.submit(&[], "true");
    assert_eq!(site.show(&crowded_out).summary.state, State::Pending);
    site.ok(&["cancel", &cancelled]);
    site.until_state(&cancelled, State::Cancelled);
    site.ok(&["wait", &crowded_out]);
    assert!(is_alive(old));
    first.open();
    until("the old keeper has left", || !is_alive(old));

    second.open();
    site.ok(&["wait", &kept, &later]);
    for (id, folder) in [(kept, "old"), (later, "new")] {
        assert_eq!(site.ok(&["logs", &id]).lines().count(), 10_001);
        assert_eq!(lines(&site.cwd.join(folder).join("early")).len(), 10_000);
        assert_eq!(lines(&site.cwd.join(folder).join("late")), ["done"]);
    }
}

#[test]
fn the_death_of_an_old_keeper_loses_only_its_own_jobs() {
    let mut grid = Grid::of(&[2]);
    let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
    let script = format!("echo $GRIDLB_JOB_ID >> {}; {}", ledger.display(), gate.script());
    let (doomed, old) = start(&grid[0], &[], &script);
    upgrade(&mut grid[0], "next");
    let (safe, _) = start(&grid[0], &[], &script);
    until("both have begun", || lines(&ledger).len() == 2);
    let waiting = grid[0].submit(&[], &script);

    grid[0].kill();
    signal(old, Signal::KILL);
    grid[0].start();
    grid[0].until_state(&doomed, State::Lost);
    gate.open();
    grid[0].ok(&["wait", &safe, &waiting]);
    assert_eq!(lines(&ledger), [doomed, safe, waiting]);
}
