//! The demo, to its end and interrupted.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::{BINARY, Grid, Ran};

fn demo(scratch: &Path) -> Command {
    let mut command = Command::new(BINARY);
    command.arg("demo").env("TMPDIR", scratch).process_group(0);
    command
}

#[track_caller]
fn assert_nothing_is_left(scratch: &Path) {
    assert_eq!(scratch.read_dir().unwrap().count(), 0);
    let lines =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read(entry.ok()?.path().join("cmdline")).ok());
    let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
    assert_eq!(lines.filter(|line| line.contains(scratch.to_str().unwrap())).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_demo_fails_over_and_proves_each_task_ran_once() {
    let grid = Grid::empty();
    let ran = Ran::from(demo(&grid.shared()).output().unwrap());
    assert_eq!(ran.code, Some(0), "{ran:#?}");
    assert!(ran.stdout.contains("ran exactly once") && ran.stdout.contains("took over"), "{ran:#?}");
    assert!(ran.stdout.contains("Watch it in a browser: http://127.0.0.1:"), "{ran:#?}");
    assert_nothing_is_left(&grid.shared());
}

#[test]
fn ctrl_c_in_the_demo_leaves_nothing_behind() {
    let grid = Grid::empty();
    let mut child = demo(&grid.shared()).stdout(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(progress.any(|line| line.unwrap().contains("took over")));
    kill_process_group(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_nothing_is_left(&grid.shared());
}
