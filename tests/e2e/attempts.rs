//! Of a task's attempts one stands, and its output and files are the only ones that anybody is given.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Stdio};

use api::State;

use crate::harness::{Grid, Ran, Site, has_processes, lines, until};
use crate::storage::on_a_small_disk;

/// Prints more than goes inline, and makes a file. Both name the attempt.
const WORK: &str = "seq -f \"$GRIDLB_ATTEMPT %g\" 5000; echo $GRIDLB_ATTEMPT > answer";

fn output_of(attempt: u32) -> String {
    (1..=5000).map(|row| format!("{attempt} {row}\n")).collect()
}

fn listing(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        dir.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn spawn(site: &Site, args: &[&str]) -> Child {
    site.command(args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

/// A script whose attempts each do `before`, note their tag, wait for the gate of their number, and do `after`.
fn gated(grid: &Grid, before: &str, after: &str) -> String {
    let (tags, gate) = (grid.ledger("tags"), grid.gate("go$GRIDLB_ATTEMPT"));
    format!("{before}; echo $GRIDLB_RUN_TAG >> {}; {}; {after}", tags.display(), gate.script())
}

fn until_started(grid: &Grid, attempts: usize) -> Vec<String> {
    let tags = grid.shared().join("tags");
    until("the attempts have started", || lines(&tags).len() >= attempts);
    lines(&tags)
}

/// Freezes the site that runs the job's first attempt, and retries the job. Returns that site.
fn freeze_and_retry(grid: &mut Grid, id: &str) -> usize {
    let site = grid[0].until_state(id, State::Running).tasks[0].site.clone().unwrap();
    let host = grid.sites.iter().position(|other| other.name == site.as_str()).unwrap();
    grid[host].freeze();
    grid[0].until_state(id, State::Unreachable);
    grid[0].ok(&["retry", id]);
    host
}

#[test]
fn an_array_that_is_retried_while_its_site_is_frozen_gets_only_its_first_results() {
    let mut grid = Grid::of(&[0, 3]);
    let script = gated(&grid, "true", WORK);
    let id = grid[0].submit(&["--site", "b", "--array", "1-3", "--results", "out"], &script);
    let tags = until_started(&grid, 3);
    until("all three are known to run", || grid[0].show(&id).summary.counts.running == 3);
    freeze_and_retry(&mut grid, &id);
    grid.gate("go1").open();
    grid.gate("go2").open();
    until("the first attempts have ended", || !tags.iter().any(|tag| has_processes(tag)));
    grid[1].thaw();
    grid[0].ok(&["wait", &id]);

    assert_eq!(listing(&grid[0].cwd), ["out"]);
    assert_eq!(listing(&grid[0].cwd.join("out")), ["1", "2", "3"]);
    for index in 1..=3 {
        let dir = grid[0].cwd.join(format!("out/{index}"));
        assert_eq!(listing(&dir), ["answer"]);
        assert_eq!(lines(&dir.join("answer")), ["1"]);
        let (_, end) = grid[0].http("GET", &format!("jobs/{id}.{index}/logs?tail=7"), "");
        assert!(end.contains("1 5000\n"), "{end}");
    }
    assert_eq!(grid[0].ok(&["logs", &id]), output_of(1).repeat(3));
}

#[test]
fn a_later_attempt_that_fails_fast_does_not_fail_the_task() {
    let mut grid = Grid::of(&[0, 1, 1]);
    let script = gated(&grid, "true", &format!("{WORK}; test $GRIDLB_ATTEMPT = 1"));
    let id = grid[0].submit(&["--results", "out"], &script);
    grid.gate("go2").open();
    let host = freeze_and_retry(&mut grid, &id);
    let reason = || grid[0].show(&id).tasks[0].reason.clone().unwrap_or_default();
    until("the task waits for its first attempt", || reason().contains("an earlier one"));
    assert_eq!(grid[0].show(&id).summary.state, State::Unreachable);

    grid[host].thaw();
    grid[0].until_state(&id, State::Running);
    grid.gate("go1").open();
    grid[0].ok(&["wait", &id]);
    assert_eq!(grid[0].ok(&["logs", &id]), output_of(1));
    assert_eq!(lines(&grid[0].cwd.join("out/answer")), ["1"]);
    assert_eq!(lines(&grid[0].cwd.join("out.attempt-2/answer")), ["2"]);
}

#[test]
fn a_cancel_ends_the_wait_for_an_earlier_attempt() {
    let mut grid = Grid::of(&[0, 1, 1]);
    let id = grid[0].submit(&[], &gated(&grid, "true", "exit 3"));
    grid.gate("go2").open();
    freeze_and_retry(&mut grid, &id);
    let reason = || grid[0].show(&id).tasks[0].reason.clone().unwrap_or_default();
    until("the task waits for its first attempt", || reason().contains("an earlier one"));
    grid[0].ok(&["cancel", &id]);
    grid[0].run(&["wait", &id]).failed_with("exit code 3");
}

#[test]
fn a_pipe_gets_only_the_attempt_that_stands() {
    let grid = Grid::of(&[1]);
    for work in ["echo row $GRIDLB_ATTEMPT", WORK] {
        let script = format!("{work}; echo try $GRIDLB_ATTEMPT >&2; test $GRIDLB_ATTEMPT = 2");
        let ran = grid[0].run(&["run", "--retries", "1", "--", "sh", "-c", &script]);
        let expected = if work == WORK { output_of(2) } else { "row 2\n".into() };
        assert_eq!((ran.code, ran.stdout), (Some(0), expected));
        assert!(ran.stderr.contains("try 2"), "{}", ran.stderr);
    }
}

#[test]
fn standard_error_is_not_repeated_after_a_wait_for_an_attempt_that_prints_nothing() {
    let mut grid = Grid::of(&[0, 1, 1]);
    let script = gated(&grid, "[ $GRIDLB_ATTEMPT = 2 ] || echo warning >&2", "true");
    let errors = grid[0].cwd.join("errors");
    let mut command = grid[0].command(&["run", "--", "sh", "-c", &script]);
    let mut run = command.stderr(fs::File::create(&errors).unwrap()).spawn().unwrap();
    let count = |words: &str| fs::read_to_string(&errors).unwrap().matches(words).count();
    until("the warning has come", || count("warning") > 0);
    let host = freeze_and_retry(&mut grid, "a-1");
    until("run waits for the second attempt", || count("going on to attempt 2") > 0);
    grid.gate("go1").open();
    grid[host].thaw();
    assert!(run.wait().unwrap().success());
    assert_eq!(count("warning"), 1);
}

#[test]
fn after_a_retry_by_hand_a_pipe_is_completed_or_run_fails() {
    for (header, is_whole) in [("echo header", true), ("echo header $GRIDLB_ATTEMPT", false)] {
        let mut grid = Grid::of(&[0, 1, 1]);
        let table = grid[0].cwd.join("table");
        let mut command = grid[0].command(&["run", "--", "sh", "-c", &gated(&grid, header, "echo row")]);
        let run = command.stdout(fs::File::create(&table).unwrap()).stderr(Stdio::piped()).spawn().unwrap();
        until("the header has come", || !lines(&table).is_empty());
        grid.gate("go2").open();
        freeze_and_retry(&mut grid, "a-1");
        let ran = finish(run);
        if is_whole {
            assert_eq!((ran.code, lines(&table)), (Some(0), vec!["header".into(), "row".into()]));
        } else {
            ran.failed_with("an attempt that does not stand");
        }
    }
}

#[test]
fn results_that_find_their_folder_taken_make_wait_and_run_fail() {
    let grid = Grid::of(&[2]);
    let (site, script) = (&grid[0], gated(&grid, "true", "echo mine > f"));
    let run = spawn(site, &["run", "--array", "1-2", "--results", "out", "--", "sh", "-c", &script]);
    until_started(&grid, 2);
    fs::create_dir_all(site.cwd.join("out/2")).unwrap();
    fs::write(site.cwd.join("out/2/f"), "other\n").unwrap();
    grid.gate("go1").open();

    let place = site.cwd.join("out/2.2");
    for ran in [finish(run), site.run(&["wait", "a-1"]), site.run(&["wait", "a-1.2"])] {
        ran.failed_with(&format!("a-1.2: its files are in {}", place.display()));
    }
    site.ok(&["wait", "a-1.1"]);
    assert_eq!(lines(&place.join("f")), ["mine"]);
    assert_eq!(lines(&site.cwd.join("out/2/f")), ["other"]);
    assert_eq!(site.show("a-1").tasks[1].notes[0].code, "results-displaced");
    assert!(site.ok(&["show", "a-1"]).contains("taken after the submit"));
}

#[test]
fn a_job_in_place_does_not_follow_one_whose_results_went_elsewhere() {
    let grid = Grid::of(&[2]);
    let site = &grid[0];
    let parent = site.submit(&["--results", "out"], &gated(&grid, "true", "echo mine > f"));
    let child = site.submit(&["--after", &parent, "--workdir", "."], "cat out/f");
    fs::create_dir_all(site.cwd.join("out")).unwrap();
    fs::write(site.cwd.join("out/f"), "other\n").unwrap();
    grid.gate("go1").open();

    site.run(&["wait", &child]).failed_with("had to put its results elsewhere");
    let late = site.run(&["submit", "--after", &parent, "--workdir", ".", "--", "cat", "out/f"]);
    late.failed_with("had to put its results elsewhere");
    fs::rename(site.cwd.join("out.2/f"), site.cwd.join("out/f")).unwrap();
    site.ok(&["retry", &child]);
    site.ok(&["wait", &child]);
    assert_eq!(site.ok(&["logs", &child]), "mine\n");
}

#[test]
fn a_task_that_waits_for_an_earlier_attempt_lets_the_rest_of_its_array_run() {
    let mut grid = Grid::of(&[0, 1, 1]);
    let script = gated(&grid, "test $GRIDLB_TASK_ID = 2 && exit", "exit 3");
    let id = grid[0].submit(&["--array", "1-2", "--at-once", "1"], &script);
    grid.gate("go2").open();
    freeze_and_retry(&mut grid, &id);
    grid[0].ok(&["wait", &format!("{id}.2")]);
    assert_eq!(grid[0].show(&id).tasks[0].state, State::Unreachable);
}

#[test]
fn a_results_folder_that_is_named_with_a_last_slash_keeps_failed_attempts_beside_it() {
    let grid = Grid::of(&[1]);
    let results = format!("{}/out/", grid[0].cwd.display());
    let script = "echo $GRIDLB_ATTEMPT > answer; test $GRIDLB_ATTEMPT = 2";
    let job = serde_json::json!({"script": script, "retries": 1, "results": results});
    grid[0].http("POST", "jobs", &job.to_string());
    grid[0].ok(&["wait", "a-1"]);
    assert_eq!(listing(&grid[0].cwd), ["out", "out.attempt-1"]);
}

#[test]
fn output_that_is_longer_than_the_origin_keeps_is_no_success() {
    let mut grid = Grid::empty();
    let mut origin = grid.prepare(&["--cores", "0"]);
    origin.configure("output_limit = \"20 KiB\"");
    grid.enter(origin);
    grid.add(&["--cores", "1"]);
    grid.settle();
    let ran = grid[0].run(&["run", "--", "sh", "-c", WORK]);
    ran.failed_with("output_limit");
    assert_eq!(grid[0].ok(&["logs", "a-1"]), output_of(1)[..20 << 10]);
    assert_eq!(lines(&grid[0].cwd.join("gridlb-a-1/answer")), ["1"]);
}

#[test]
fn output_that_is_deleted_at_its_site_is_no_success() {
    let grid = Grid::of(&[0, 1]);
    let id = grid[0].submit(&[], &gated(&grid, "seq 100000", "true"));
    until_started(&grid, 1);
    for entry in grid[1].dir.join("keeper/spool").read_dir().unwrap() {
        fs::remove_file(entry.unwrap().path()).unwrap();
    }
    grid.gate("go1").open();
    grid[0].run(&["wait", &id]).failed_with("only 0 of the 588895 bytes of its stdout");
}

#[test]
fn the_folders_that_results_come_in_have_the_submitters_umask() {
    let grid = Grid::of(&[1]);
    for (umask, mode) in [(0o077, 0o700), (0o002, 0o775)] {
        let dir = grid[0].cwd.join(format!("{mode:o}"));
        let job = serde_json::json!({
            "command": ["touch", "f"], "array": "1", "results": dir, "process": {"umask": umask}
        });
        let (_, answer) = grid[0].http("POST", "jobs", &job.to_string());
        grid[0].ok(&["wait", &serde_json::from_str::<api::Submitted>(&answer).unwrap().id.to_string()]);
        for dir in [dir.join("1"), dir] {
            assert_eq!(dir.metadata().unwrap().permissions().mode() & 0o777, mode);
        }
    }
}

#[test]
fn a_log_that_does_not_fit_at_home_leaves_nothing_and_its_task_can_be_cancelled() {
    let Some((mut grid, filler)) = on_a_small_disk() else { return };
    grid.add(&["--cores", "1"]);
    grid.settle();
    let id = grid[0].submit(&["--site", "b"], "head -c 20000000 /dev/zero");
    let reason = || grid[0].show(&id).tasks[0].reason.clone().unwrap_or_default();
    until("the task says why it has not ended", || reason().contains("no room for its output"));
    grid[0].ok(&["cancel", &id]);
    grid[0].run(&["wait", &id]).failed_with("no room for its output");
    assert_eq!(listing(&filler.with_file_name("logs")), [""; 0]);
    grid[0].ok(&["run", "--", "true"]);
}

#[test]
fn a_failed_attempts_folder_has_its_number_as_the_job_saw_it_and_the_mode_of_the_results() {
    let Some((mut grid, filler)) = on_a_small_disk() else { return };
    grid.add(&["--cores", "0"]);
    grid.settle();
    let (site, open) = (&grid[1], fs::Permissions::from_mode(0o777));
    fs::create_dir(site.cwd.join("out")).unwrap();
    fs::set_permissions(site.cwd.join("out"), open).unwrap();
    assert!(fs::write(&filler, vec![0; 64 << 20]).is_err());
    let script = "echo $GRIDLB_ATTEMPT > answer; test $GRIDLB_ATTEMPT = 3";
    let id = site.submit(&["--site", "a", "--retries", "1", "--results", "out"], script);
    until("the full site has given it back", || site.show(&id).tasks[0].unstarted > 0);
    fs::remove_file(&filler).unwrap();
    site.until_state(&id, State::Failed);
    site.ok(&["retry", &id]);
    site.ok(&["wait", &id]);

    assert_eq!(listing(&site.cwd), ["out", "out.attempt-1", "out.attempt-2"]);
    for attempt in ["1", "2"] {
        let dir = site.cwd.join(format!("out.attempt-{attempt}"));
        assert_eq!(lines(&dir.join("answer")), [attempt]);
        assert_eq!(dir.metadata().unwrap().permissions().mode() & 0o777, 0o777);
    }
}

#[test]
fn a_failed_attempts_transfer_that_was_cut_short_leaves_nothing_beside_the_results() {
    let grid = Grid::of(&[1]);
    let (site, uuid) = (&grid[0], uuid::Uuid::new_v4());
    // As an agent that died would have left it.
    let litter = site.cwd.join(format!("out.attempt-1/.gridlb-incoming-{}-1-1", uuid.simple()));
    fs::create_dir_all(&litter).unwrap();
    fs::write(litter.join("answer"), "cut").unwrap();
    let job = serde_json::json!({
        "command": ["sh", "-c", "test $GRIDLB_ATTEMPT = 2 && touch answer"],
        "array": "1", "retries": 1, "results": site.cwd.join("out"), "uuid": uuid
    });
    assert_eq!(site.http("POST", "jobs", &job.to_string()).0 / 100, 2);
    site.ok(&["wait", "a-1"]);
    assert_eq!(listing(&site.cwd), ["out"]);
}
