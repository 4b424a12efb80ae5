//! `gridlb retry`: which files it runs with, and that it happens wholly or not at all.

use std::fs;
use std::path::Path;

use api::State;
use serde_json::json;

use crate::harness::{Grid, Site, lines, until};
use crate::jobs::at_home_and_abroad;

/// Leaves a file, and fails on its first attempt.
const FAILS_ONCE: &str = "echo $GRIDLB_ATTEMPT > try$GRIDLB_ATTEMPT; [ $GRIDLB_ATTEMPT != 1 ]";

fn write(site: &Site, name: &str, text: &str) {
    let path = site.cwd.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn names(dir: &Path) -> Vec<String> {
    let entries = dir.read_dir().into_iter().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Submits a job, and waits until it has failed.
#[track_caller]
fn fail(site: &Site, args: &[&str]) -> String {
    let id = site.ok(&[&["submit"], args].concat()).trim().to_owned();
    assert_eq!(site.run(&["wait", &id]).code, Some(1));
    id
}

/// What the job has printed once the retry has ended.
#[track_caller]
fn retried(site: &Site, id: &str, options: &[&str]) -> String {
    site.ok(&[&["retry", id], options].concat());
    site.run(&["wait", id]);
    site.ok(&["logs", id])
}

#[test]
fn after_an_edit_a_retry_must_say_which_files_it_runs() {
    at_home_and_abroad(|grid, _| {
        write(&grid[0], "e.sh", "echo old $GRIDLB_ATTEMPT; cat data/*; false");
        write(&grid[0], "data/a", "a\n");
        write(&grid[0], "data/b", "b\n");
        let id = fail(&grid[0], &["--input", "data", "e.sh"]);
        write(&grid[0], "data/a", "a\n");
        assert_eq!(retried(&grid[0], &id, &[]), "old 2\na\nb\n");

        write(&grid[0], "e.sh", "echo new $GRIDLB_ATTEMPT; cat data/*; false");
        write(&grid[0], "data/a", "A\n");
        fs::rename(grid[0].cwd.join("data/b"), grid[0].cwd.join("data/c")).unwrap();
        grid[0].kill();
        grid[0].start();
        let refused = grid[0].run(&["retry", &id]);
        for words in
            ["e.sh\" was edited", "data/a\" was edited", "data/b\" is gone", "data/c\" is new", "--as-now"]
        {
            refused.failed_with(words);
        }
        assert_eq!(retried(&grid[0], &id, &["--as-submitted"]), "old 3\na\nb\n");
        assert_eq!(retried(&grid[0], &id, &["--as-now"]), "new 4\nA\nb\n");
        assert_eq!(retried(&grid[0], &id, &[]), "new 5\nA\nb\n");
    });
}

#[test]
fn an_edited_script_gets_the_standard_input_again() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    write(site, "e.sh", "cat; false");
    write(site, "rows", "x\ny\n");
    let rows = fs::File::open(site.cwd.join("rows")).unwrap();
    assert_eq!(site.command(&["run", "e.sh"]).stdin(rows).output().unwrap().stdout, b"x\ny\n");
    write(site, "e.sh", "wc -l");
    assert_eq!(retried(site, "1", &["--as-now"]), "2\n");
}

#[test]
fn a_jobs_own_results_are_no_change_to_the_folder_that_it_sent() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    write(site, "data", "");
    let id = fail(site, &["--input", ".", "--", "sh", "-c", "ls; touch made; false"]);
    for options in [&[][..], &[], &["--as-now"]] {
        assert_eq!(retried(site, &id, options), "data\n");
    }
}

#[test]
fn what_only_a_submit_can_change_or_is_gone_is_refused_as_now() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    write(site, "slurm.sh", "#!/bin/sh\n#SBATCH --time=5\nfalse");
    let batch = fail(site, &["slurm.sh"]);
    write(site, "slurm.sh", "#!/bin/sh\n#SBATCH --time=50\ntrue");
    site.run(&["retry", &batch, "--as-now"]).failed_with("#SBATCH lines have changed");

    write(site, "data", "kept\n");
    let id = fail(site, &["--input", "data", "--", "sh", "-c", "cat data; false"]);
    fs::remove_file(site.cwd.join("data")).unwrap();
    site.run(&["retry", &id]).failed_with("--as-submitted");
    site.run(&["retry", &id, "--as-now"]).failed_with("cannot read the input");
    assert_eq!(retried(site, &id, &["--as-submitted"]), "kept\n");
}

#[test]
fn only_the_lines_of_the_retried_tasks_may_change() {
    let grid = Grid::of(&[2]);
    let site = &grid[0];
    write(site, "lines", "one\nbad\n");
    let id = fail(site, &["--each-line", "lines", "--", "sh", "-c", "echo $0; [ $0 != bad ]"]);
    for (text, words) in [("two\nbad\n", "the line of task 1"), ("one\nbad\nmore\n", "now has 3 lines")] {
        write(site, "lines", text);
        site.run(&["retry", &id]).failed_with("lines\" was edited");
        site.run(&["retry", &id, "--as-now"]).failed_with(words);
    }
    write(site, "lines", "one\r\n\r\ngood\r\n");
    assert_eq!(retried(site, &id, &["--as-now"]), "one\ngood\n");
}

#[test]
fn tasks_that_have_not_ended_never_get_other_files() {
    let grid = Grid::of(&[2]);
    let site = &grid[0];
    write(site, "e.sh", "[ $GRIDLB_TASK_ID = 2 ] && sleep 600");
    let id = site.ok(&["submit", "--array", "1-2", "e.sh"]).trim().to_owned();
    site.until_state(&format!("{id}.1"), State::Failed);
    write(site, "e.sh", "echo new");
    site.run(&["retry", &id, "--as-now"]).failed_with("first wait for a-1 to end, or cancel it");
    site.ok(&["cancel", &id]);
    site.run(&["wait", &id]);
    assert_eq!(retried(site, &id, &["--as-now"]), "new\nnew\n");
}

#[test]
fn an_input_that_a_parent_made_is_compared_too() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    let parent = site.submit(&["--hold", "--results", "made"], "echo first > r");
    let child = site.submit(&["--after", &parent, "--input", "made"], "cat made/r; false");
    site.ok(&["release", &parent]);
    site.run(&["wait", &child]);
    assert_eq!(retried(site, &child, &[]), "first\n");
    write(site, "made/r", "mended\n");
    site.run(&["retry", &child]).failed_with("made/r\" was edited");
    assert_eq!(retried(site, &child, &["--as-now"]), "mended\n");
}

#[test]
fn over_the_api_inline_files_stay_and_a_repeated_submit_is_still_the_same_job() {
    let grid = Grid::of(&[1]);
    let (site, web) = (&grid[0], grid[0].web("client", "full"));
    write(site, "data", "old\n");
    let job = json!({
        "uuid": "5f0c6f0e-8f43-4b53-9d53-0c1f6f6b7a11",
        "script": "cat sent data; false",
        "files": [{"name": "sent", "content": "inline\n"}],
        "inputs": [{"source": site.cwd.join("data"), "name": "data"}],
    });
    assert_eq!(web.post("jobs", job.clone())["id"], "a-1");
    site.run(&["wait", "1"]);
    assert_eq!(web.send("POST", "jobs/1/retry", "").json()["tasks"], 1);
    site.run(&["wait", "1"]);
    write(site, "data", "new\n");
    web.send("POST", "jobs/1/retry", "").refused(409, "was edited");
    assert_eq!(web.send("POST", "jobs/1/retry?files=as_now", "").json()["tasks"], 1);
    site.run(&["wait", "1"]);
    assert_eq!(site.ok(&["logs", "1"]), "inline\nnew\n");
    assert_eq!(web.post("jobs", job)["id"], "a-1");
}

#[test]
fn a_retry_leaves_alone_a_folder_that_another_job_or_the_user_has_taken() {
    let grid = Grid::of(&[1]);
    let (site, out) = (&grid[0], grid[0].cwd.join("out"));
    let id = fail(site, &["--results", "out", "--", "sh", "-c", FAILS_ONCE]);
    fs::rename(&out, site.cwd.join("first")).unwrap();
    let other = site.submit(&["--hold", "--results", "out"], "echo theirs > try1");
    site.run(&["retry", &id]).failed_with("a-2, which has not ended");
    site.ok(&["release", &other]);
    site.ok(&["wait", &other]);
    site.run(&["retry", &id]).failed_with("out/try1");
    assert_eq!(lines(&out.join("try1")), ["theirs"]);

    fs::remove_dir_all(&out).unwrap();
    fs::rename(site.cwd.join("first"), &out).unwrap();
    write(site, "out/notes", "mine");
    site.run(&["retry", &id]).failed_with("out/notes");
    assert_eq!(names(&site.cwd), ["out"]);
    fs::remove_file(out.join("notes")).unwrap();
    retried(site, &id, &[]);
    assert_eq!([names(&out), names(&site.cwd.join("out.attempt-1"))], [["try2"], ["try1"]]);
}

#[test]
fn a_retry_that_cannot_move_every_tasks_files_moves_none() {
    let grid = Grid::of(&[2]);
    let site = &grid[0];
    let id = fail(
        site,
        &["--array", "1-2", "--results", "out", "--", "sh", "-c", "touch try$GRIDLB_ATTEMPT; false"],
    );
    retried(site, &format!("{id}.2"), &[]);
    write(site, "out.attempt-2", "in the way");
    site.run(&["retry", &id]).failed_with("out.attempt-2");
    let listed = ["out/1", "out/2", "out.attempt-1"].map(|dir| names(&site.cwd.join(dir)));
    assert_eq!(listed, [["try1"], ["try2"], ["2"]]);
    assert_eq!(site.show(&id).summary.counts.failed, 2);
}

#[test]
fn a_retry_happens_wholly_or_not_at_all_if_its_caller_or_the_agent_dies() {
    const TASKS: usize = 100;
    for agent_dies in [false, true] {
        let mut grid = Grid::of(&[4]);
        let (out, aside) = (grid[0].cwd.join("out"), grid[0].cwd.join("out.attempt-1"));
        let id = fail(
            &grid[0],
            &["--array", &format!("1-{TASKS}"), "--results", "out", "--", "sh", "-c", FAILS_ONCE],
        );
        let count = |dir: &Path, name: &str| {
            (1..=TASKS).filter(|task| names(&dir.join(task.to_string())) == [name]).count()
        };
        let mut retry = grid[0].command(&["retry", &id]).spawn().unwrap();
        until("the first files have moved", || !names(&aside).is_empty());
        retry.kill().unwrap();
        if agent_dies {
            grid[0].kill();
            grid[0].start();
        }
        retry.wait().unwrap();
        until("the retry is settled", || names(&grid[0].dir.join("retries")).is_empty());
        if agent_dies && grid[0].show(&id).summary.state == State::Failed {
            assert_eq!((count(&out, "try1"), aside.exists()), (TASKS, false));
            grid[0].ok(&["retry", &id]);
        }
        grid[0].ok(&["wait", &id]);
        assert_eq!((count(&out, "try2"), count(&aside, "try1")), (TASKS, TASKS));
    }
}
