//! Shares of a contended site, mixed classes, and reservations.

use std::thread::sleep;
use std::time::Duration;

use api::{Reservation, State};

use crate::harness::{Grid, Site, UNPRIVILEGED, is_root};
use crate::measure::{milliseconds, scaled, seconds};
use crate::row;

const SPLIT: &str = "grace = \"1s\"\n[queues.a]\nquota = 70\n[queues.b]\nquota = 30\n";
const MANY: &str = "1-1000000";
const CONTENTION: Duration = Duration::from_secs(15);

pub fn sharing() {
    [10, 4].into_iter().for_each(split);
    if is_root() {
        lone_job();
    }
    [0, 3].into_iter().for_each(budgets);
    reservations();
    short_tasks();
    classes();
}

fn site_with(cores: u32, config: &str) -> Grid {
    let mut grid = Grid::empty();
    let mut site = grid.prepare_as(None, &["--cores", &cores.to_string()]);
    site.configure(config);
    grid.enter(site);
    grid
}

/// The core-seconds that each job gets while all wait, given the length of its tasks.
fn core_seconds<const N: usize>(jobs: [(&Site, &str, f64); N]) -> [f64; N] {
    let done = || jobs.map(|(site, id, length)| site.show(id).summary.counts.succeeded as f64 * length);
    sleep(Duration::from_secs(2));
    let before = done();
    sleep(CONTENTION);
    let after = done();
    std::array::from_fn(|at| after[at] - before[at])
}

fn split(cores: u32) {
    let grid = site_with(cores, SPLIT);
    let flood = |queue, length: f64| {
        grid[0].submit(&["--queue", queue, "--array", "1-5000"], &format!("sleep {length}"))
    };
    let b = flood("b", 0.5);
    let [alone] = core_seconds([(&grid[0], &b, 0.5)]);
    let used = 100.0 * alone / CONTENTION.as_secs_f64() / f64::from(cores);
    row(&format!("{cores} cores: used by the 30% queue while the other is idle"), "%", vec![used]);
    let [a, b] = core_seconds([(&grid[0], &flood("a", 0.2), 0.2), (&grid[0], &b, 0.5)]);
    row(&format!("{cores} cores: the 70% queue's share under contention"), "%", vec![100.0 * a / (a + b)]);
}

fn lone_job() {
    let grid = site_with(4, "[queues.default]\nquota = 100\n");
    grid[0].submit(&["--array", MANY], "sleep 0.2");
    let run =
        |_| milliseconds(|| assert_eq!(grid[0].run_as(UNPRIVILEGED, &["run", "--", "true"]).code, Some(0)));
    row(
        "one user's `run -- true` beside another's million tasks of 200 ms",
        "ms",
        (0..10).map(run).collect(),
    );
}

/// The three jobs come from the site itself, or from so many `others`.
fn budgets(others: usize) {
    let grid = Grid::of(&[vec![6], vec![0; others]].concat());
    let user = grid[0].show(&grid[0].submit(&[], "true")).summary.user;
    let jobs = [1, 2, 3].map(|part| {
        let (origin, budget) = (&grid[part.min(others)], (part * 100).to_string());
        grid[0].ok(&["credits", "grant", &format!("{user}@{}", origin.name), "1000"]);
        (origin, origin.submit(&["--array", "1-5000", "--budget", &budget, "--deadline", "1h"], "sleep 0.3"))
    });
    let got = core_seconds(jobs.each_ref().map(|(site, id)| (*site, id.as_str(), 0.3)));
    let from = if others == 0 { "at one site" } else { "from three sites" };
    for (part, own) in (1..).zip(got) {
        row(
            &format!("budgets of 1:2:3 {from}: the share of {part}"),
            "%",
            vec![100.0 * own / got.iter().sum::<f64>()],
        );
    }
}

fn reservations() {
    let mut grid = Grid::of(&[2]);
    for _ in 0..2 {
        let mut willing = grid.prepare(&["--cores", "2"]);
        willing.configure("[reservations]\nothers_may_suspend = true");
        grid.enter(willing);
    }
    grid.settle();
    let reserve = |options: &[&str]| {
        let args =
            [&["reserve", "--json", "--cores", "2", "--for", "1s", "--site", "b", "--site", "c"], options]
                .concat();
        serde_json::from_str::<Reservation>(&grid[0].ok(&args)).unwrap()
    };
    row(
        "`reserve` at two other sites",
        "ms",
        (0..20).map(|_| milliseconds(|| reserve(&["--from", "1d"]))).collect(),
    );
    grid[1].submit(&["--site", "b", "--array", MANY], "sleep 600");
    let lateness = |_| {
        let made = reserve(&["--from", "1s"]);
        let job =
            grid[0].submit(&["--reservation", &made.id.to_string(), "--site", "b", "--cores", "2"], "true");
        let started = grid[0].until_state(&job, State::Succeeded).tasks[0].started.unwrap();
        started.duration_since(made.start).as_secs_f64() * 1e3
    };
    row("from a reservation's start to its job's, at a full site", "ms", (0..5).map(lateness).collect());
}

fn short_tasks() {
    let tasks = scaled(5_000);
    for (case, config) in [("without queues", ""), ("with queues", SPLIT)] {
        let grid = site_with(4, config);
        let rate = |_| {
            tasks as f64
                / seconds(|| drop(grid[0].ok(&["run", "--array", &format!("1-{tasks}"), "--", "true"])))
        };
        row(&format!("tasks of `true` on 4 cores, {case}"), "/s", (0..3).map(rate).collect());
    }
}

fn classes() {
    let scripts = [
        "dd if=/dev/zero of=$TMPDIR/data bs=16M count=24 oflag=direct,dsync status=none",
        "awk 'BEGIN { for (i = 0; i < 1e7; i++) sum += i }'",
    ];
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..3 {
        for (config, times) in ["", "[classes]"].into_iter().zip(&mut times) {
            let grid = site_with(2, config);
            let [disk, cpu] =
                scripts.map(|script| grid[0].submit(&["--array", &format!("1-{}", scaled(20))], script));
            times.push(seconds(|| drop(grid[0].ok(&["wait", &disk, &cpu]))));
        }
    }
    for (case, times) in ["in turn", "mixed, by learned classes"].into_iter().zip(times) {
        row(&format!("20 tasks that write and 20 that compute, on 2 cores: {case}"), "s", times);
    }
}
