//! A machine is kept awake while tasks run. A script on the agent's `PATH` stands in for each program that does that.

use std::fs;
use std::path::PathBuf;

use crate::harness::{Grid, install, is_alive, lines, until};

/// Starts a site whose stand-ins refuse any call that matches `refused`. Each notes its process id and its arguments
/// in the file that is returned, and then runs the command, as the real programs do.
fn with_stand_ins(grid: &mut Grid, refused: &str, options: &[&str]) -> PathBuf {
    let (calls, bin) = (grid.ledger("calls"), grid.root().join("bin"));
    fs::create_dir(&bin).unwrap();
    let script = format!(
        r#"#!/bin/sh
case "$*" in
    --help) echo --no-ask-password; exit;;
    {refused}) echo 'Failed to inhibit: Access denied' >&2; exit 1;;
esac
echo "$$ $*" >> {}
for command; do :; done
"$command"
"#,
        calls.display()
    );
    for name in ["systemd-inhibit", "gnome-session-inhibit"] {
        install(&bin.join(name), &script);
    }
    let mut site = grid.prepare(&[&["--cores", "2"], options].concat());
    site.agent_env.push(("PATH".into(), format!("{}:/usr/bin:/bin", bin.display())));
    site.agent_env.push(("XDG_RUNTIME_DIR".into(), grid.root().display().to_string()));
    grid.enter(site);
    calls
}

fn is_held(call: &str) -> bool {
    is_alive(call.split(' ').next().unwrap().parse().unwrap())
}

/// On a laptop, a root agent takes only the lock against idleness.
fn may_block_sleep() -> bool {
    !(crate::harness::is_root() && fs::exists("/proc/acpi/button/lid").unwrap())
}

#[test]
fn one_lock_serves_many_tasks_and_goes_when_the_site_is_idle() {
    let mut grid = Grid::empty();
    let calls = with_stand_ins(&mut grid, "never", &[]);
    let gate = grid.gate("go");
    let long = grid[0].submit_running(&[], &gate.script());
    until("the locks are taken", || lines(&calls).len() == 2);
    grid[0].ok(&["run", "-n", "--array", "1-20", "--", "true"]);
    let [logind, gnome] = &lines(&calls)[..] else { panic!("{:?}", lines(&calls)) };
    assert_eq!(logind.contains("--what=sleep --mode=block "), may_block_sleep());
    assert!(logind.contains("--no-ask-password") && gnome.contains("--inhibit suspend "));
    assert!(is_held(logind) && is_held(gnome) && !grid[0].status().notices.concat().contains("asleep"));

    gate.open();
    grid[0].ok(&["wait", &long]);
    until("the locks are released", || !is_held(logind) && !is_held(gnome));
}

#[test]
fn a_refusal_is_one_notice_and_the_lesser_lock_goes_with_a_killed_agent() {
    let mut grid = Grid::empty();
    let calls = with_stand_ins(&mut grid, "*sleep*|*suspend*", &[]);
    grid[0].submit_running(&[], &grid.gate("go").script());
    until("a lock is taken", || lines(&calls).len() == 1);
    let idle = &lines(&calls)[0];
    assert!(idle.contains("--what=idle ") && is_held(idle));
    if may_block_sleep() {
        assert!(grid[0].status().notices.concat().contains("Access denied"));
        assert_eq!(grid[0].log().matches("may fall asleep").count(), 1);
    }
    grid[0].kill();
    until("the lock is released", || !is_held(idle));

    // The next agent takes the lock for the task that it adopts.
    grid[0].start();
    until("a lock is taken again", || lines(&calls).len() == 2);
}

#[test]
fn a_site_that_is_not_to_be_kept_awake_takes_no_lock() {
    let mut grid = Grid::empty();
    let calls = with_stand_ins(&mut grid, "never", &["--keep-awake", "off"]);
    grid[0].ok(&["run", "-n", "--", "sleep", "1.5"]);
    assert_eq!(lines(&calls), [""; 0]);
}
