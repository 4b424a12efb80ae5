//! Whether `gridlb sim` tells the truth: the same compressed workload, on real agents and replayed.

use std::fmt::Write;
use std::fs;
use std::time::{Duration, Instant};

use api::State;

use crate::harness::{Grid, Site};
use crate::measure::{figure, scaled};

const ARRIVAL_SECONDS: usize = 32;
/// Cores, and the work that arrives over what they can do.
const SITES: [(u32, f64); 4] = [(4, 3.2), (8, 0.6), (6, 0.5), (2, 0.7)];
/// Each user's usual seconds, estimate and widths.
const USERS: [(f64, u32, &[u32]); 5] =
    [(0.25, 1, &[1]), (0.4, 10, &[1, 2]), (0.8, 2, &[1, 1, 2]), (1.0, 6, &[2, 4]), (2.0, 5, &[1])];
const TOLERANCE: f64 = 0.15;

struct Job {
    site: usize,
    /// In seconds, as is `run`.
    submit: f64,
    run: f64,
    estimate: u32,
    cores: u32,
    user: usize,
}

struct Figures {
    mean_wait: f64,
    moved: u64,
    /// Mean seconds that a job ran beyond its length. `sim` has none, and in a swamped grid they add up.
    overrun: f64,
}

pub fn compare() {
    println!(
        "| Seed | Jobs | Moved: real, `sim` | Real overrun | Real mean wait | In `sim` | Ratio | Within 15% |"
    );
    println!("| --- | --- | --- | --- | --- | --- | --- | --- |");
    for seed in 1..=scaled(3) as u64 {
        let (jobs, grid) = (workload(seed), Grid::of(&SITES.map(|site| site.0)));
        let (replayed, real) = (replay(&grid, &jobs), perform(&grid, &jobs));
        let ratio = replayed.mean_wait / real.mean_wait;
        let result = if (ratio - 1.0).abs() <= TOLERANCE { "met" } else { "missed" };
        let moved = format!("{}, {}", real.moved, replayed.moved);
        let [overrun, real, replayed, ratio] =
            [1e3 * real.overrun, real.mean_wait, replayed.mean_wait, ratio].map(figure);
        let count = jobs.len();
        println!(
            "| {seed} | {count} | {moved} | {overrun} ms | {real} s | {replayed} s | {ratio} | {result} |"
        );
    }
}

/// In order of arrival. Each site draws jobs until it has its share of work.
fn workload(seed: u64) -> Vec<Job> {
    let (mut dice, mut jobs) = (fastrand::Rng::with_seed(seed), Vec::new());
    let span = scaled(ARRIVAL_SECONDS) as f64;
    for (site, (size, load)) in SITES.into_iter().enumerate() {
        let mut work = f64::from(size) * load * span;
        while work > 0.0 {
            let user = dice.usize(..USERS.len());
            let (usual, estimate, widths) = USERS[user];
            let (cores, run) = (widths[dice.usize(..widths.len())].min(size), usual * (0.5 + dice.f64()));
            jobs.push(Job { site, submit: span * dice.f64(), run, estimate, cores, user });
            work -= run * f64::from(cores);
        }
    }
    jobs.sort_by(|a, b| a.submit.total_cmp(&b.submit));
    jobs
}

fn replay(grid: &Grid, jobs: &[Job]) -> Figures {
    let (dir, mut model) = (&grid[0].cwd, String::new());
    for (at, Site { name, .. }) in grid.sites.iter().enumerate() {
        let mut trace = String::new();
        for (number, job) in (1..).zip(jobs.iter().filter(|job| job.site == at)) {
            let Job { submit, run, estimate, cores, user, .. } = job;
            let known =
                format!("{number} {submit:.3} -1 {run:.3} {cores} -1 -1 {cores} {estimate} -1 1 {user}");
            writeln!(trace, "{known}{}", " -1".repeat(6)).unwrap();
        }
        fs::write(dir.join(format!("{name}.swf")), trace).unwrap();
        writeln!(model, "[[site]]\nname = '{name}'\ncores = {}\ntrace = '{name}.swf'", SITES[at].0).unwrap();
    }
    fs::write(dir.join("grid.toml"), model).unwrap();
    let report = grid[0].ok(&["sim", "grid.toml", "--policy", "default", "--json"]);
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let policy = &report["policies"][0];
    assert!(report["jobs"] == jobs.len() && policy["could_not_run"] == 0, "{report}");
    Figures {
        mean_wait: policy["mean_wait_s"].as_f64().unwrap(),
        moved: policy["moved"].as_u64().unwrap(),
        overrun: 0.0,
    }
}

fn perform(grid: &Grid, jobs: &[Job]) -> Figures {
    let start = Instant::now();
    // A thread for each, so that a slow submit delays no other.
    let ids: Vec<_> = std::thread::scope(|scope| {
        let mut submits = Vec::new();
        for job in jobs {
            std::thread::sleep(Duration::from_secs_f64(job.submit).saturating_sub(start.elapsed()));
            submits.push(scope.spawn(|| submit(&grid[job.site], job)));
        }
        submits.into_iter().map(|submit| submit.join().unwrap()).collect()
    });
    let all = || jobs.iter().zip(&ids).map(|(job, id)| (&grid[job.site], id));
    // From the last, so that few commands compete with the jobs that remain.
    all().rev().for_each(|(site, id)| drop(site.ok(&["wait", id])));
    let mut figures = Figures { mean_wait: 0.0, moved: 0, overrun: 0.0 };
    for (job, planned) in all().map(|(site, id)| site.show(id)).zip(jobs) {
        assert_eq!(job.summary.state, State::Succeeded);
        let wait = job.tasks[0].started.unwrap().duration_since(job.summary.submitted);
        figures.mean_wait += wait.as_secs_f64() / jobs.len() as f64;
        figures.overrun += (job.tasks[0].elapsed_seconds.unwrap() - planned.run) / jobs.len() as f64;
        figures.moved += u64::from(job.tasks[0].forwarded);
    }
    figures
}

/// The length goes in a variable. As an argument, agents could learn from it what `sim` is never told.
fn submit(site: &Site, job: &Job) -> String {
    let Job { run, estimate, cores, user, .. } = job;
    let options = format!("--name user{user} --cores {cores} --estimate {estimate}s --env LENGTH={run:.3}");
    site.submit(&options.split(' ').collect::<Vec<_>>(), "exec sleep $LENGTH")
}
