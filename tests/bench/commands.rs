//! What each command costs on a tiny input, at the usual size, and at ten times that.

use std::fs;
use std::process::Stdio;

use api::{Client, NewJob, State};

use crate::harness::{Grid, Site};
use crate::measure::{milliseconds, scaled, seconds};
use crate::row;

/// The usual size, and ten times it.
fn sizes(usual: usize) -> [usize; 2] {
    [scaled(usual), scaled(usual * 10)]
}

fn quietly(site: &Site, args: &[&str]) {
    let status = site.command(args).stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap();
    assert!(status.success(), "{} failed", args[0]);
}

fn quick(case: &str, runs: usize, site: &Site, args: &[&str]) {
    row(case, "ms", (0..runs).map(|_| milliseconds(|| quietly(site, args))).collect());
}

fn slow(case: &str, site: &Site, args: &[&str]) {
    row(case, "s", vec![seconds(|| quietly(site, args))]);
}

/// Submits jobs of `/bin/true` without starting a process for each. `vary` is given the ids so far.
fn submit_many(site: &Site, count: usize, vary: impl Fn(&[String]) -> NewJob) -> Vec<String> {
    let (client, mut ids) = (Client::new(&site.dir), Vec::new());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for _ in 0..count {
        let job =
            NewJob { command: vec!["/bin/true".into()], submit_dir: Some(site.cwd.clone()), ..vary(&ids) };
        ids.push(runtime.block_on(client.submit(&job)).unwrap().id.to_string());
    }
    ids
}

fn with_ids<'a>(command: &'a str, ids: &'a [String]) -> Vec<&'a str> {
    [command].into_iter().chain(ids.iter().map(String::as_str)).collect()
}

pub fn commands() {
    let grid = Grid::of(&[4, 4]);
    let site = &grid[0];
    quick("`run -- true`", 100, site, &["run", "--", "true"]);
    quick("`run -- true` at another site", 100, site, &["run", "--site", "b", "--", "true"]);
    quick("`submit`", 100, site, &["submit", "--hold", "--", "true"]);
    quick("`status`", 100, site, &["status"]);
    quick("`jobs`", 100, site, &["jobs"]);

    for lines in sizes(100_000) {
        let text: String = (0..lines).map(|line| format!("--seed {line}\n")).collect();
        fs::write(site.cwd.join("lines"), text).unwrap();
        let args = ["submit", "--hold", "--each-line", "lines", "--", "true"];
        quick(&format!("`submit --each-line` of {lines} lines"), 3, site, &args);
    }
    let million = ["submit", "--hold", "--array", "1-1000000", "--", "true"];
    quick("`submit` of a million-task array", 9, site, &million);
    inspect(site, site.ok(&million).trim(), "it");
    for tasks in sizes(2_000) {
        let id = site.ok(&["submit", "--site", "a", "--array", "1-1000000", "--", "ls", "/nonesuch"]);
        site.run(&["wait", &format!("{}.{tasks}", id.trim())]);
        site.ok(&["hold", id.trim()]);
        inspect(site, id.trim(), &format!("one with {tasks} failed"));
    }
}

fn inspect(site: &Site, id: &str, what: &str) {
    for (command, runs) in [("show", 3), ("explain", 3), ("logs", 3), ("retry", 1), ("cancel", 1)] {
        quick(&format!("`{command}` of {what}"), runs, site, &[command, id]);
    }
}

pub fn workloads() {
    sizes(500).into_iter().for_each(graphs);
    sizes(500).into_iter().for_each(shapes);
    for tasks in sizes(500) {
        let args = ["run", "--array", &format!("1-{tasks}"), "--", "sh", "-c", "echo $$ > out"];
        slow(&format!("{tasks} tasks that each create a file, on two sites"), &Grid::of(&[4, 4])[0], &args);
    }
    for megabytes in sizes(100) {
        let (grid, bytes) = (Grid::of(&[4, 4]), format!("{megabytes}MB"));
        for (site, place) in [("a", "at home"), ("b", "from another site")] {
            let args = ["run", "--site", site, "--", "head", "-c", &bytes, "/dev/zero"];
            slow(&format!("{megabytes} MB of output {place}"), &grid[0], &args);
        }
    }
    // Each core copies the files once, so the larger input gets fewer tasks.
    sizes(10_000).into_iter().zip([100, 10]).for_each(|(files, tasks)| inputs(files, tasks));
}

fn graphs(jobs: usize) {
    let grid = Grid::of(&[4]);
    let site = &grid[0];
    let link = |ids: &[String]| {
        let after = ids.last().map(|parent| parent.parse().unwrap()).into_iter().collect();
        NewJob { held: ids.is_empty(), after, ..NewJob::default() }
    };
    let chain = submit_many(site, jobs, link);
    site.ok(&["release", &chain[0]]);
    slow(&format!("A chain of {jobs} jobs, from its release"), site, &["wait", &chain[jobs - 1]]);

    let parents = submit_many(site, jobs, |_| NewJob { held: true, ..NewJob::default() });
    let after: Vec<_> = parents.iter().map(|parent| parent.parse().unwrap()).collect();
    let child = submit_many(site, 1, |_| NewJob { after: after.clone(), ..NewJob::default() });
    let both = || {
        quietly(site, &with_ids("release", &parents));
        quietly(site, &with_ids("wait", &child));
    };
    row(&format!("A fan-in of {jobs} jobs, with their release"), "s", vec![seconds(both)]);
}

fn shapes(jobs: usize) {
    let grid = Grid::of(&[8]);
    let site = &grid[0];
    let plug = site.submit(&["--cores", "8"], "exec sleep 3600");
    site.until_state(&plug, State::Running);
    let ids = submit_many(site, jobs, |ids| NewJob {
        cores: Some(1 + ids.len() as u32 * 5 % 8),
        memory_bytes: (50 << 20) + ids.len() as u64 * 4_096,
        estimate_seconds: Some((1 + ids.len() * 37 % 1_000) as f64),
        ..NewJob::default()
    });
    site.ok(&["cancel", &plug]);
    slow(&format!("{jobs} jobs of 1 to 8 cores, no two alike"), site, &with_ids("wait", &ids));
}

fn inputs(files: usize, tasks: usize) {
    let grid = Grid::of(&[0, 2]);
    let (site, data) = (&grid[0], grid[0].cwd.join("data"));
    fs::create_dir(&data).unwrap();
    (0..files).for_each(|file| fs::write(data.join(file.to_string()), format!("{file:1000}")).unwrap());
    slow(
        &format!("{files} input files of 1 kB, to another site"),
        site,
        &["run", "--input", "data", "--", "true"],
    );
    let args = ["run", "--array", &format!("1-{tasks}"), "--input", "data", "--", "true"];
    slow(&format!("The same input for {tasks} more tasks"), site, &args);
}
