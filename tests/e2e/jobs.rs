//! Submitting and following jobs. Each story is told twice: at home, and at another site.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::process::Stdio;

use api::{JobPage, State};
use rustix::process::Signal;

use crate::harness::{Grid, is_alive, lines, signal, until};

/// `story` gets the grid and the site where jobs submitted at the first one run.
pub fn at_home_and_abroad(story: impl Fn(&mut Grid, usize)) {
    story(&mut Grid::of(&[2]), 0);
    story(&mut Grid::of(&[0, 2]), 1);
}

#[test]
fn run_gives_the_jobs_output_and_exit_code() {
    at_home_and_abroad(|grid, host| {
        let script = "echo $GRIDLB_JOB_ID $GRIDLB_TASK_ID $GRIDLB_ATTEMPT $COLOUR; echo oops >&2; exit 3";
        let ran =
            grid[0].run(&["run", "--name", "greeting", "--env", "COLOUR=red", "--", "sh", "-c", script]);
        // A slow start is remarked on.
        let stderr: Vec<_> = ran.stderr.lines().filter(|line| !line.contains("waiting to start")).collect();
        assert_eq!((ran.code, &*ran.stdout, &*stderr), (Some(3), "a-1 1 1 red\n", &["oops"][..]));
        assert_eq!(grid[0].ok(&["logs", "--stderr", "1"]), "oops\n");
        grid[0].run(&["wait", "a-1"]).failed_with("a-1");

        let job = grid[0].show("1");
        let task = &job.tasks[0];
        assert_eq!((&*job.summary.name, job.summary.state), ("greeting", State::Failed));
        assert_eq!((task.exit_code, task.attempts, task.forwarded), (Some(3), 1, host != 0));
        let page: JobPage = serde_json::from_str(&grid[0].ok(&["jobs", "--json"])).unwrap();
        assert_eq!(page.jobs, [job.summary]);
    });
}

#[test]
fn output_streams_while_the_job_runs_and_ctrl_c_cancels_it() {
    at_home_and_abroad(|grid, _| {
        let mut run = grid[0].command(&["run", "--", "sh", "-c", "echo $$; sleep 600"]);
        let mut run = run.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let pid = BufReader::new(run.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert_eq!(grid[0].ok(&["logs", "1"]).trim(), pid);
        signal(run.id() as i32, Signal::INT);
        assert_eq!(run.wait().unwrap().code(), Some(130));
        grid[0].until_state("1", State::Cancelled);
        assert!(!is_alive(pid.parse().unwrap()));
        assert_eq!(grid[0].ok(&["logs", "1"]).trim(), pid);
    });
}

#[test]
fn an_array_can_be_cancelled_task_by_task_or_whole() {
    at_home_and_abroad(|grid, _| {
        let id = grid[0].submit(&["--array", "1-1000000"], "sleep 600");
        let counts =
            || serde_json::from_str::<JobPage>(&grid[0].ok(&["jobs", "--json"])).unwrap().jobs[0].counts;
        grid[0].ok(&["cancel", "1.1", "1.500"]);
        grid[0].until_state("1.3", State::Running);
        assert_eq!(grid[0].show("1.500").summary.state, State::Cancelled);
        grid[0].ok(&["cancel", &id]);
        grid[0].run(&["wait", &id]).failed_with("cancelled");
        assert_eq!(counts().cancelled, 1_000_000);
    });
}

#[test]
fn the_files_that_a_script_creates_come_home() {
    at_home_and_abroad(|grid, _| {
        fs::write(grid[0].cwd.join("job.sh"), "mkdir out; echo $1 $GRIDLB_TASK_ID > out/result").unwrap();
        grid[0].ok(&["run", "job.sh", "plain"]);
        assert_eq!(lines(&grid[0].cwd.join("gridlb-a-1/out/result")), ["plain 1"]);
        grid[0].ok(&["run", "--array", "4,7", "--results", "sweep", "job.sh", "array"]);
        assert_eq!(lines(&grid[0].cwd.join("sweep/7/out/result")), ["array 7"]);
        grid[0].run(&["submit", "--results", "sweep", "job.sh"]).failed_with("not empty");
        grid[0].ok(&["run", "--", "true"]);
        assert!(!grid[0].cwd.join("gridlb-a-3").exists());
    });
}

#[test]
fn an_empty_results_directory_is_filled_and_not_replaced() {
    let grid = Grid::of(&[1]);
    let (private, link) = (grid[0].cwd.join("private"), grid[0].cwd.join("link"));
    fs::DirBuilder::new().mode(0o700).create(&private).unwrap();
    std::os::unix::fs::symlink("private", &link).unwrap();
    let identity = || private.metadata().map(|meta| (meta.ino(), meta.mode())).unwrap();
    let before = identity();
    grid[0].run(&[
        "run",
        "--results",
        "link",
        "--",
        "sh",
        "-c",
        "echo $GRIDLB_ATTEMPT > out; [ $GRIDLB_ATTEMPT = 2 ]",
    ]);
    assert_eq!(lines(&private.join("out")), ["1"]);
    grid[0].ok(&["retry", "1"]);
    grid[0].ok(&["wait", "1"]);
    assert_eq!((identity(), private.read_dir().unwrap().count()), (before, 1));
    assert_eq!(
        [private.join("out"), grid[0].cwd.join("link.attempt-1/out")].map(|path| lines(&path)),
        [["2"], ["1"]]
    );
}

#[test]
fn more_readers_than_streams_all_see_live_output_and_get_their_results() {
    let grid = Grid::of(&[0, 40]);
    let script = format!("echo live; {}; echo done > out", grid.gate("go").script().replace("0.05", "0.5"));
    let run = |_| {
        grid[0]
            .command(&["run", "--", "sh", "-c", &script])
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    let mut runs: Vec<_> = (0..40).map(run).collect();
    for run in &mut runs {
        assert_eq!(BufReader::new(run.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(), "live");
    }
    grid.gate("go").open();
    until("every run has ended", || {
        runs.iter_mut().all(|run| run.try_wait().unwrap().is_some_and(|end| end.success()))
    });
    assert_eq!(grid[0].cwd.read_dir().unwrap().count(), 40);
}

#[test]
fn a_killed_agent_comes_back_with_its_queue_and_adopts_what_runs() {
    at_home_and_abroad(|grid, host| {
        let (ledger, gate) = (grid.ledger("ledger"), grid.gate("go"));
        let script = format!("echo $GRIDLB_TASK_ID >> {}; {}; echo done", ledger.display(), gate.script());
        let id = grid[0].submit(&["--array", "1-5"], &script);
        until("two tasks run", || lines(&ledger).len() == 2);
        for site in &mut grid.sites {
            site.kill();
        }
        grid[host].start();
        gate.open();
        if host != 0 {
            grid[0].start();
        }
        grid[0].ok(&["wait", &id]);
        let mut ran = lines(&ledger);
        ran.sort();
        assert_eq!(ran, ["1", "2", "3", "4", "5"]);
        assert_eq!(grid[0].ok(&["logs", &id]), "done\n".repeat(5));
    });
}
