//! gridlb on its default settings beside its peers and its targets, in one table.

mod hyperqueue;
mod idle;
mod latency;
mod million_tasks;
mod no_scheduler;
mod resource_usage;
mod results_table;
mod simulated_traffic;
mod slow_disk;
mod takeover;
mod throughput;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use self::million_tasks::{busy_site, fill};
use crate::harness::Site;

const ROWS: &[(&str, fn())] = &[
    ("peers:home", throughput::home),
    ("peers:guests", throughput::guests),
    ("peers:far", throughput::far),
    ("peers:disk", throughput::disk),
    ("peers:run", latency::run),
    ("peers:array", million_tasks::array),
    ("peers:backlog", million_tasks::backlog),
    ("peers:idle", idle::roles),
    ("peers:kill", takeover::under_load),
    ("peers:agents", takeover::among_many),
    ("peers:sites", simulated_traffic::sites),
];

pub fn names() -> impl Iterator<Item = String> {
    ["peers"].into_iter().chain(ROWS.iter().map(|row| row.0)).map(String::from)
}

pub fn run(names: &[String]) {
    let is_named = |row| names.iter().any(|name| name == "peers" || name == row);
    let rows: Vec<_> = ROWS.iter().filter(|row| is_named(row.0)).collect();
    if !rows.is_empty() {
        results_table::head();
        rows.iter().for_each(|row| row.1());
        println!();
    }
}

/// With the environment that the harness gives to gridlb. A larger one slows each start.
fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin");
    command
}

/// Builds a helper that has to be written in C.
fn compile(dir: &Path, name: &str, source: &str, options: &[&str]) -> PathBuf {
    let (input, output) = (dir.join(format!("{name}.c")), dir.join(name));
    fs::write(&input, source).unwrap();
    let status = Command::new("cc").arg("-O2").arg(input).args(options).arg("-o").arg(&output).status();
    assert!(status.expect("this row needs `cc`").success());
    output
}

/// So that no contender's syncs pay for what the one before it wrote.
pub fn flush_disk() {
    rustix::fs::syncfs(fs::File::open(std::env::temp_dir()).unwrap()).unwrap();
}

fn submit_array(site: &Site, tasks: usize, program: &[&str]) -> String {
    site.ok(&[&["submit", "--array", &format!("1-{tasks}"), "--"], program].concat()).trim().into()
}

/// The job, after a check that each of its tasks succeeded.
fn succeeded(site: &Site, id: &str, tasks: usize) -> api::Job {
    let job = site.show(id);
    assert_eq!((job.summary.counts.succeeded, job.tasks.len()), (tasks as u64, tasks), "{:?}", job.summary);
    job
}
