//! What each command costs, on a small input and on a large one.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::harness::{Grid, Site};
use crate::row;

const TASKS: u32 = 10_000;

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn milliseconds(case: &str, runs: usize, site: &Site, args: &[&str]) {
    row(case, "ms", (0..runs).map(|_| 1e3 * seconds(|| drop(site.ok(args)))).collect());
}

/// Takes turns with `xargs`, so that the machine's moods fall on all alike.
pub fn throughput() {
    let (home, abroad) = (Grid::of(&[4]), Grid::of(&[0, 1, 1, 1, 1]));
    let array = |site: &Site| {
        let id = site.ok(&["submit", "--array", &format!("1-{TASKS}"), "--", "/bin/true"]);
        site.ok(&["wait", id.trim()]);
    };
    let xargs = || {
        let script = format!("seq {TASKS} | xargs -P4 -n1 /bin/true");
        assert!(Command::new("sh").args(["-c", &script]).env_clear().status().unwrap().success());
    };
    let round = |_| [seconds(xargs), seconds(|| array(&home[0])), seconds(|| array(&abroad[0]))];
    let rounds: Vec<_> = (0..3).map(round).collect();
    let cases = ["by `xargs -P4`", "at one 4-core site", "as confined guests of four 1-core sites"];
    for (at, case) in cases.iter().enumerate() {
        let rates = rounds.iter().map(|round| f64::from(TASKS) / round[at]);
        row(&format!("10,000 of `/bin/true` {case}"), "a second", rates.collect());
    }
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
