//! The standard input of `gridlb run`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use api::State;
use common::limits::{STDIN_AHEAD_BYTES, STDIN_KEPT_BYTES};
use rustix::io::ioctl_fionread;
use rustix::process::Signal;

use crate::harness::{Grid, Ran, Site, UNPRIVILEGED, is_root, owners, signal, until};

/// A `gridlb run` whose standard input and output the test holds.
struct Session {
    child: Child,
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
}

impl Session {
    fn start(site: &Site, options: &[&str], script: &str) -> Self {
        let mut command = site.command(&[&["run"], options, &["--", "sh", "-c", script]].concat());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { input: child.stdin.take(), output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    fn send(&mut self, text: &str) {
        self.input.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        until("the job prints", || {
            !self.output.buffer().is_empty() || ioctl_fionread(self.output.get_ref()).unwrap() > 0
        });
        self.output.read_line(&mut line).unwrap();
        line
    }

    fn wait(&mut self) -> Ran {
        until("run exits", || self.child.try_wait().unwrap().is_some());
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.output.read_to_string(&mut stdout).unwrap();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        Ran { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs a shell's command line as the site's user. It finds the program in `$G`.
fn shell(site: &Site, line: &str) -> Ran {
    let mut shell = Command::new("sh");
    shell.args(["-c", line]).current_dir(&site.cwd).stdin(Stdio::null()).env_clear();
    shell.env("PATH", "/usr/bin:/bin").env("GRIDLB_DIR", &site.dir).env("G", &site.binary);
    shell.output().unwrap().into()
}

#[track_caller]
fn prints(ran: Ran, expected: &str) {
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(0), expected), "{ran:#?}");
}

fn bytes_under(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_under(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |found| found.len()),
    }
}

fn spooled(site: &Site) -> u64 {
    bytes_under(&site.dir.join("stdin")) + bytes_under(&site.dir.join("keeper/stdin"))
}

fn explains_cut(site: &Site, id: &str, cause: &str) {
    site.until_state(id, State::Failed);
    let shown = site.ok(&["show", id]);
    assert!(shown.contains("standard input was cut off") && shown.contains(cause), "{shown}");
}

#[test]
fn a_job_reads_every_byte_that_is_piped_to_run_at_home_and_as_a_guest() {
    for owner in owners() {
        let mut grid = Grid::empty();
        grid.add_as(owner, &["--cores", "1"]);
        grid.add_as(owner, &["--cores", "1"]);
        grid.settle();
        let a = &grid[0];
        let sum = shell(a, "head -c 20000000 /dev/urandom > data; cksum < data").stdout;
        for site in ["a", "b"] {
            prints(shell(a, &format!("seq 100 | $G run --site {site} -- wc -l")), "100\n");
            prints(shell(a, &format!("$G run --site {site} -- sh -c 'cat /dev/stdin | cksum' < data")), &sum);
            prints(shell(a, &format!("yes | $G run --site {site} -- head -1")), "y\n");
        }
        until("the inputs of jobs that succeeded are gone", || spooled(a) + spooled(&grid[1]) == 0);
    }
}

#[test]
fn each_line_is_answered_before_the_next_is_sent_while_both_agents_restart() {
    let mut grid = Grid::of(&[1, 1]);
    let mut run = Session::start(&grid[0], &["--site", "b"], "while read l; do echo got $l; done; echo end");
    run.send("one\n");
    assert_eq!(run.line(), "got one\n");
    for site in [0, 1] {
        grid[site].kill();
        run.send(&format!("{site}\n"));
        grid[site].start();
        assert_eq!(run.line(), format!("got {site}\n"));
    }
    run.input = None;
    prints(run.wait(), "end\n");
}

#[test]
fn run_with_n_and_submit_leave_the_input_to_the_next_command() {
    let grid = Grid::of(&[1]);
    prints(shell(&grid[0], "seq 2 | { $G run -n -- wc -l; $G submit -- cat > id; cat; }"), "0\n1\n2\n");
    prints(shell(&grid[0], "$G run -- wc -l; $G run -- wc -l <&-"), "0\n0\n");
    assert!(!grid[0].dir.join("stdin").exists());
}

#[test]
fn a_job_that_does_not_read_ends_while_the_pipe_is_open_and_silent() {
    let grid = Grid::of(&[1]);
    prints(Session::start(&grid[0], &[], "echo done").wait(), "done\n");
    let array = Session::start(&grid[0], &["--array", "1-2"], "wc -l").wait();
    assert!(array.stderr.contains("standard input is still open"), "{array:#?}");
    prints(array, "0\n0\n");
}

#[test]
fn an_array_refuses_an_input_with_data_and_fails_over_data_that_comes_late() {
    let grid = Grid::of(&[2]);
    let a = &grid[0];
    shell(a, "seq 2 > lines; $G run --array 1-2 -- cat < lines").failed_with("cannot share standard input");
    assert!(!a.ok(&["jobs"]).contains("a-1"));
    prints(shell(a, "$G run --each-line /dev/stdin -- echo < lines"), "1\n2\n");

    let gate = grid.gate("gate");
    let mut run = Session::start(a, &["--array", "1-2"], &format!("echo started; {}", gate.script()));
    assert_eq!(run.line(), "started\n");
    run.send("late\n");
    gate.open();
    run.wait().failed_with("got none of it");
}

#[test]
fn the_producer_is_held_back_while_the_job_waits() {
    let grid = Grid::of(&[1]);
    let a = &grid[0];
    let (code, body) = a.http("POST", "jobs", r#"{"command": ["wc", "-c"], "stdin": true, "held": true}"#);
    assert_eq!(code, 200, "{body}");
    let (part, mut offset) = ("x".repeat(1 << 20), 0);
    loop {
        let (_, body) = a.http("POST", &format!("jobs/1/stdin?offset={offset}"), &part);
        let receipt: api::StdinReceipt = serde_json::from_str(&body).unwrap();
        if receipt.received == offset {
            break;
        }
        offset = receipt.received;
        assert!(offset <= STDIN_AHEAD_BYTES);
    }
    assert_eq!(a.http("POST", &format!("jobs/1/stdin?offset={}", offset + 1), "").0, 409);
    assert_eq!(a.http("POST", &format!("jobs/1/stdin?offset={offset}&end=true"), "").0, 200);
    a.ok(&["release", "1"]);
    assert_eq!(a.ok(&["logs", "-f", "1"]), format!("{STDIN_AHEAD_BYTES}\n"));
}

#[test]
fn a_retry_reads_the_same_input_which_is_private_and_goes_when_the_job_is_pruned() {
    let mut grid = Grid::of(&[1]);
    let third = "$G run --retries 1 -- sh -c 'wc -l; [ $GRIDLB_ATTEMPT = 3 ]'";
    assert_eq!(shell(&grid[0], &format!("seq 100 | {third}")).code, Some(1));
    until("the end is on disk", || {
        fs::read_dir(grid[0].dir.join("stdin")).unwrap().all(|dir| dir.unwrap().path().join("end").exists())
    });
    grid[0].kill();
    grid[0].start();
    let a = &grid[0];
    a.ok(&["retry", "1"]);
    a.until_state("1", State::Succeeded);
    assert_eq!(a.ok(&["logs", "1"]), "100\n");

    assert_eq!(shell(a, "echo secret | $G run -- sh -c 'cat; false'").code, Some(1));
    assert!(spooled(a) > 0);
    assert_eq!(a.dir.join("stdin").metadata().unwrap().mode() & 0o077, 0);
    a.ok(&["prune", "--all"]);
    until("no input is left", || spooled(a) == 0);
}

#[test]
fn an_input_too_large_to_keep_passes_whole_and_its_retry_does_not_succeed() {
    let grid = Grid::of(&[1]);
    let (a, size) = (&grid[0], STDIN_KEPT_BYTES + 4 * STDIN_AHEAD_BYTES);
    let line = format!("head -c {size} /dev/zero | $G run -- sh -c 'wc -c; [ $GRIDLB_ATTEMPT = 2 ]'");
    assert_eq!(shell(a, &line).stdout, format!("{size}\n"));
    assert!(spooled(a) < STDIN_KEPT_BYTES);
    a.ok(&["retry", "1"]);
    explains_cut(a, "1", "not kept for another attempt");
}

#[test]
fn when_run_is_killed_only_the_task_that_reads_up_to_the_cut_does_not_succeed() {
    let grid = Grid::of(&[3, 1]);
    let (a, gate) = (&grid[0], grid.gate("gate"));
    let mut stopped = Session::start(a, &["--site", "a"], "echo started; cat");
    assert_eq!(stopped.line(), "started\n");
    stopped.send("first\n");
    assert_eq!(stopped.line(), "first\n");
    signal(stopped.child.id() as i32, Signal::STOP);

    let uninterested = format!("head -1; {}", gate.script());
    for (site, script) in [("a", uninterested.as_str()), ("b", "cat")] {
        let mut run = Session::start(a, &["--site", site], script);
        run.send("line\n");
        assert_eq!(run.line(), "line\n");
    }
    explains_cut(a, "3", "its sender went away");
    gate.open();
    a.until_state("2", State::Succeeded);

    // A command that was only stopped, as by Ctrl-Z, has not cut its input off in all that time.
    signal(stopped.child.id() as i32, Signal::CONT);
    stopped.send("last\n");
    stopped.input = None;
    prints(stopped.wait(), "last\n");
}

#[test]
fn a_terminal_is_read_only_in_the_foreground_and_never_stops_a_background_run() {
    let grid = Grid::of(&[1]);
    let a = &grid[0];
    let session = "set -m\n\
        $G run -- sh -c 'echo background' > first & wait $!; echo $? >> first\n\
        $G run -- sh -c 'read l; echo got $l' > second\n";
    fs::write(a.cwd.join("session"), session).unwrap();
    let mut script = Command::new("script");
    script.args(["-qec", "sh session", "/dev/null"]).current_dir(&a.cwd).env("SHELL", "/bin/sh");
    script.env("GRIDLB_DIR", &a.dir).env("G", &a.binary).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut terminal = script.spawn().unwrap();
    terminal.stdin.as_mut().unwrap().write_all(b"typed\n").unwrap();
    until("the session ends", || terminal.try_wait().unwrap().is_some());
    let read = |name| std::io::read_to_string(File::open(a.cwd.join(name)).unwrap()).unwrap();
    assert_eq!([read("first"), read("second")], ["background\n0\n", "got typed\n"]);
}

#[test]
fn only_a_single_task_of_the_callers_own_takes_input() {
    let mut grid = Grid::empty();
    grid.add_as(None, &["--cores", "1"]);
    let a = &grid[0];
    assert_eq!(a.http("POST", "jobs", r#"{"command": ["cat"], "stdin": true, "array": "1-2"}"#).0, 400);
    let plain = a.submit(&["--hold"], "cat");
    assert_eq!(a.http("POST", &format!("jobs/{plain}/stdin"), "x").0, 400);
    if is_root() {
        let theirs = a.run_as(UNPRIVILEGED, &["submit", "--hold", "--", "cat"]).stdout;
        assert_eq!(a.http("POST", &format!("jobs/{}/stdin", theirs.trim()), "x").0, 403);
    }
}
