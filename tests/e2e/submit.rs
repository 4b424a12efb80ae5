//! What `submit` and `run` make of lines and local files, and what `run` and `wait` live through.

use std::fs::{self, File};
use std::process::{Child, Stdio};

use api::State;
use rustix::process::Signal;

use crate::harness::{Grid, Site, install, signal, until, until_some};

/// A command in the background, with its standard error in a file. It is stopped on drop.
struct Background(Child);

impl Background {
    fn start(site: &Site, args: &[&str]) -> Self {
        let log = File::create(site.home().join("stderr")).unwrap();
        Self(site.command(args).stdout(Stdio::null()).stderr(log).spawn().unwrap())
    }

    fn code(&mut self) -> Option<i32> {
        until_some("the command ends", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_hang_up_on_run_leaves_the_job_running() {
    let grid = Grid::of(&[1]);
    let gate = grid.gate("gate");
    let mut run =
        Background::start(&grid[0], &["run", "--", "sh", "-c", &format!("echo on; {}", gate.script())]);
    until("the job has begun", || grid[0].run(&["logs", "1"]).stdout == "on\n");
    grid[0].until_state("1", State::Running);
    signal(run.0.id() as i32, Signal::HUP);
    assert_ne!(run.code(), Some(0));
    assert_eq!(grid[0].show("1").summary.state, State::Running);
    gate.open();
    grid[0].ok(&["wait", "1"]);
}

#[test]
fn wait_rides_out_a_restart_of_the_agent() {
    let mut grid = Grid::of(&[1]);
    let gate = grid.gate("gate");
    let id = grid[0].submit(&[], &gate.script());
    grid[0].until_state(&id, State::Running);
    // Nothing shows when `wait` has reached the agent, and one that never did gives up.
    let mut wait = until_some("a wait has seen the agent go", || {
        let mut wait = Background::start(&grid[0], &["wait", &id]);
        for _ in 0..5 {
            grid[0].status();
        }
        grid[0].kill();
        let said = || fs::read_to_string(grid[0].home().join("stderr")).unwrap();
        until("it notices", || said().contains("lost the agent") || wait.0.try_wait().unwrap().is_some());
        let is_patient = said().contains("lost the agent");
        grid[0].start();
        is_patient.then_some(wait)
    });
    gate.open();
    assert_eq!(wait.code(), Some(0));
}

#[test]
fn lines_saved_on_windows_or_piped_in_give_the_clean_files_tasks() {
    let grid = Grid::of(&[1]);
    let file = grid[0].cwd.join("lines");
    fs::write(&file, "\u{feff}a b\r\n\r\n  \r\n'c' $d\r\n").unwrap();
    for source in ["lines", "-"] {
        let mut run =
            grid[0].command(&["run", "--each-line", source, "--at-once", "1", "--", "printf", "[%s]"]);
        assert_eq!(run.stdin(File::open(&file).unwrap()).output().unwrap().stdout, b"[a b]['c' $d]");
    }
}

#[test]
fn lines_that_name_files_here_run_in_place() {
    let grid = Grid::of(&[1]);
    fs::write(grid[0].cwd.join("lines"), "lines\n").unwrap();
    let ran = grid[0].run(&["run", "--each-line", "lines", "--", "cat"]);
    assert!(ran.stdout == "lines\n" && ran.stderr.contains("runs in this directory"), "{ran:#?}");
}

#[test]
fn a_job_with_inputs_takes_its_program_and_the_files_that_it_names_abroad() {
    let grid = Grid::of(&[0, 1]);
    install(&grid[0].cwd.join("show"), "#!/bin/sh\ncat \"$@\"");
    fs::write(grid[0].cwd.join("forgotten"), "found\n").unwrap();
    let ran = grid[0].run(&["run", "--input", "show", "--", "./show", "forgotten"]);
    assert!(ran.stdout == "found\n" && ran.stderr.contains("travels with it"), "{ran:#?}");
}

#[test]
fn a_malformed_or_missing_request_queues_nothing() {
    let grid = Grid::of(&[1]);
    fs::write(grid[0].cwd.join("blank"), "\n").unwrap();
    for (option, value, code, words) in [
        ("--memory", "4", 2, "4G"),
        ("--array", "1-9%0", 2, "1-100%10"),
        ("--require", "big", 2, "KEY=VALUE"),
        ("--at-once", "2", 1, "--array"),
        ("--each-line", "blank", 1, "no lines"),
        ("--each-line", "absent", 1, "absent"),
        ("--input", "absent", 1, "absent"),
        ("--output", "../out", 1, "outside"),
    ] {
        let ran = grid[0].run(&["submit", option, value, "--", "true"]);
        assert!(ran.code == Some(code) && ran.stderr.contains(words), "{option}: {ran:#?}");
    }
    grid[0].run(&["show", "1"]).failed_with("no job");
}

#[test]
fn a_script_does_not_move_to_where_env_would_find_another_interpreter() {
    let mut grid = Grid::of(&[1]);
    grid.add(&["--cores", "1", "--share", grid.shared().to_str().unwrap()]);
    grid.settle();
    let (own, common) = (grid[0].cwd.join("bin"), grid.shared().join("bin"));
    for dir in [&own, &common] {
        fs::create_dir(dir).unwrap();
        install(&dir.join("snake"), "#!/bin/sh\n");
    }
    fs::write(grid[0].cwd.join("job"), "#!/usr/bin/env -S snake -u\n").unwrap();
    let path = format!("PATH={}:{}", own.display(), common.display());
    let id = grid[0].ok(&["submit", "--hold", "--site", "b", "--env", &path, "job"]);
    // The sites share a file system, so this is how one of them comes to lack it.
    fs::remove_file(own.join("snake")).unwrap();
    grid[0].ok(&["release", id.trim()]);
    let cause = format!("{}/snake does not exist", own.display());
    until("the other site has refused", || grid[0].ok(&["explain", id.trim()]).contains(&cause));
}
