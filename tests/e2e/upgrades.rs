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

#[test]
#[ignore = "needs a released binary in GRIDLB_RELEASED; `.ci/run upgrade` builds one"]
fn a_grid_of_an_earlier_release_is_upgraded_under_running_waiting_and_held_jobs() {
    let released = std::env::var_os("GRIDLB_RELEASED").expect("GRIDLB_RELEASED names the binary");
    let mut grid = Grid::empty();
    let shared = grid.shared();
    for _ in 0..2 {
        let mut site = grid.prepare(&["--cores", "1", "--share", shared.to_str().unwrap()]);
        site.binary = released.clone().into();
        grid.enter(site);
    }
    grid.settle();
    fs::write(grid[0].cwd.join("input"), "given\n").unwrap();
    let (starts, gate) = (grid.ledger("starts"), grid.gate("go"));
    let script = format!(
        "echo $GRIDLB_JOB_ID >> {}; seq 9000; {}; cat input > made; echo end",
        starts.display(),
        gate.script()
    );
    let options = |folder, option, value| ["--input", "input", "--results", folder, option, value];
    let jobs = [
        ("home", grid[0].submit_running(&options("home", "--site", "a"), &script)),
        ("guest", grid[0].submit_running(&options("guest", "--site", "b"), &script)),
        ("waiting", grid[0].submit(&options("waiting", "--site", "b"), &script)),
        ("held", grid[0].submit(&options("held", "--hold", "--cores=1"), &script)),
    ];

    upgrade(&mut grid[0], "next");
    until("the sites refuse each other", || grid[0].status().notices.concat().contains("protocol"));
    upgrade(&mut grid[1], "next");
    // The newcomer must verify the joins that the earlier release signed.
    grid.add(&["--cores", "0"]);
    grid.settle();
    assert_eq!(grid[2].status().sites.len(), 3);

    gate.open();
    let (site, held) = (&grid[0], &jobs[3].1);
    site.ok(&["wait", &jobs[0].1, &jobs[1].1, &jobs[2].1]);
    assert_eq!(site.show(held).summary.state, State::Pending);
    site.ok(&["release", held]);
    site.ok(&["wait", held]);
    for (folder, id) in &jobs {
        assert_eq!(site.ok(&["logs", id]).lines().count(), 9_001, "{folder}");
        assert_eq!(lines(&site.cwd.join(folder).join("made")), ["given"], "{folder}");
    }
    assert_eq!(lines(&starts).len(), jobs.len());
}
