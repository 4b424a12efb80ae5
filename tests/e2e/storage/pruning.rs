//! What pruning erases from the disk, and what it must leave.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use api::State;

use crate::harness::{Grid, Site, until};

/// Its length is a multiple of 3, so that its Base64 is the same wherever it starts a stream.
const MARKER: &str = "TOP-SECRET-MARK";

/// The files under `dir` that hold `text`: as it is, as Base64, or as a JSON list of bytes.
pub fn files_holding(dir: &Path, text: &str) -> Vec<PathBuf> {
    let listed = text.bytes().map(|byte| byte.to_string()).collect::<Vec<_>>().join(",");
    let forms = [text.into(), data_encoding::BASE64.encode(text.as_bytes()), listed];
    let mut found = Vec::new();
    // A root agent's jobs have their directories behind a link.
    for path in dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.is_dir() {
            found.extend(files_holding(&path, text));
        } else if path.metadata().is_ok_and(|file| !file.file_type().is_fifo()) {
            let bytes = fs::read(&path).unwrap_or_default();
            let contents = String::from_utf8_lossy(&bytes);
            if forms.iter().any(|form| contents.contains(form)) {
                found.push(path);
            }
        }
    }
    found
}

/// A job with the marker in its variables, arguments, script, lines and output.
fn submit_secret(site: &Site, at: &str, round: usize) -> String {
    fs::write(site.cwd.join("job.sh"), format!("# {MARKER}\necho {MARKER}; echo $KEY >&2")).unwrap();
    fs::write(site.cwd.join("lines"), format!("{MARKER} line\n").repeat(5)).unwrap();
    // Rows of many sizes, so that some overflow their pages and the trees are rebalanced.
    let variable = format!("KEY={}", MARKER.repeat(1 + round * round * 8));
    let options = ["submit", "--site", at, "--env", &variable, "--each-line", "lines", "job.sh", MARKER];
    site.ok(&options).trim().into()
}

#[test]
fn a_pruned_job_is_gone_from_the_disk_at_both_sites_while_other_jobs_go_on() {
    let mut grid = Grid::of(&[2, 3]);
    let gate = grid.gate("go");
    let mut staying = vec![grid[0].submit_running(&["--site", "b"], &gate.script())];
    for round in 0..8 {
        let ids = ["a", "b"].map(|at| submit_secret(&grid[0], at, round));
        staying.push(grid[0].submit(&["--hold"], "true"));
        grid[0].ok(&["wait", &ids[0], &ids[1]]);
    }
    assert!(!files_holding(&grid[0].dir, MARKER).is_empty());
    assert_eq!(grid[0].ok(&["prune", "--all"]), "deleted 16 ended jobs\n");
    assert_eq!(files_holding(&grid[0].dir, MARKER), Vec::<PathBuf>::new());
    until("the other site has erased its guests", || files_holding(&grid[1].dir, MARKER).is_empty());

    for at in 0..2 {
        grid[at].kill();
        grid[at].start();
    }
    gate.open();
    for id in &staying {
        grid[0].run(&["release", id]);
        grid[0].until_state(id, State::Succeeded);
    }
}

#[test]
fn a_site_that_is_killed_before_it_has_erased_a_guest_does_so_when_it_returns() {
    let mut grid = Grid::of(&[0, 1]);
    grid[0].ok(&["wait", &submit_secret(&grid[0], "b", 3)]);
    grid[0].ok(&["run", "--site", "b", "--", "true"]);
    grid[1].kill();
    grid[1].start();
    until("it has erased its guest", || files_holding(&grid[1].dir, MARKER).is_empty());
}

#[test]
fn results_that_only_the_site_has_outlast_every_prune_but_the_owners() {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "1"]);
    site.configure("keep_tasks = 1\nkeep_at_least = '1ms'");
    grid.enter(site);
    assert_eq!(grid[0].http("POST", "jobs", r#"{"script": "echo 42 > answer"}"#).0, 200);
    grid[0].ok(&["wait", "1"]);
    for _ in 0..2 {
        grid[0].ok(&["run", "--", "true"]);
    }
    // An agent prunes when it starts.
    grid[0].stop();
    grid[0].start();
    until("the second job is pruned", || grid[0].run(&["show", "2"]).code == Some(1));
    let answer = grid[0].show("1").results.unwrap().join("answer");
    assert_eq!(fs::read_to_string(&answer).unwrap(), "42\n");
    grid[0].ok(&["prune", "--all"]);
    assert!(!answer.exists());
}
