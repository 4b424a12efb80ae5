//! What each command costs, on a small input and on a large one.

use std::fs;
use std::process::Stdio;

use crate::harness::{Grid, Site};
use crate::measure::seconds;
use crate::row;

fn milliseconds(case: &str, runs: usize, site: &Site, args: &[&str]) {
    row(case, "ms", (0..runs).map(|_| 1e3 * seconds(|| drop(site.ok(args)))).collect());
}

pub fn commands() {
    let grid = Grid::of(&[4, 4]);
    let site = &grid[0];
    milliseconds("`run -- true`", 100, site, &["run", "--", "true"]);
    milliseconds("`run -- true` at another site", 100, site, &["run", "--site", "b", "--", "true"]);
    milliseconds("`submit`", 100, site, &["submit", "--hold", "--", "true"]);
    milliseconds("`status`", 100, site, &["status"]);
    milliseconds("`jobs`", 100, site, &["jobs"]);

    let million = ["submit", "--hold", "--array", "1-1000000", "--", "true"];
    milliseconds("`submit` of a million-task array", 9, site, &million);
    let id = site.ok(&million);
    for command in ["show", "explain", "cancel"] {
        milliseconds(
            &format!("`{command}` of it"),
            if command == "cancel" { 1 } else { 3 },
            site,
            &[command, id.trim()],
        );
    }
    fs::write(
        site.cwd.join("lines"),
        (0..1_000_000).map(|line| format!("--seed {line}\n")).collect::<String>(),
    )
    .unwrap();
    milliseconds(
        "`submit --each-line` of a million lines",
        3,
        site,
        &["submit", "--hold", "--each-line", "lines", "--", "true"],
    );
}

pub fn workloads() {
    let grid = Grid::of(&[4, 4]);
    let site = &grid[0];
    let timed = |case: &str, args: &[&str]| {
        let run = || {
            assert!(
                site.command(args).stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success()
            )
        };
        row(case, "s", vec![seconds(run)]);
    };
    let first = site.submit(&["--hold"], "true");
    let last = (1..1_000).fold(first.clone(), |parent, _| site.submit(&["--after", &parent], "true"));
    site.ok(&["release", &first]);
    timed("A chain of 1,000 jobs, from its release", &["wait", &last]);
    timed(
        "1,000 tasks that each create a file, on two sites",
        &["run", "--array", "1-1000", "--", "sh", "-c", "echo $$ > out"],
    );
    timed(
        "1 GB of output from another site",
        &["run", "--site", "b", "--", "head", "-c", "1000000000", "/dev/zero"],
    );

    fs::create_dir(site.cwd.join("data")).unwrap();
    (0..10_000)
        .for_each(|file| fs::write(site.cwd.join(format!("data/{file}")), format!("{file:1000}")).unwrap());
    timed(
        "10,000 input files of 1 kB, to another site",
        &["run", "--site", "b", "--input", "data", "--", "true"],
    );
    timed("The same input for 100 more tasks", &["run", "--array", "1-100", "--input", "data", "--", "true"]);
}
