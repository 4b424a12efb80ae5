//! A million tasks that wait, as one array and as separate jobs.

use std::sync::Arc;

use api::{Client, NewJob, State};
use tokio::task::JoinSet;

use super::hyperqueue::HyperQueue;
use super::resource_usage::{agent_and_keeper, memory};
use super::results_table::{Target, compare, state};
use super::{flush_disk, submit_array};
use crate::harness::{Grid, Site};
use crate::measure::{Samples, milliseconds, scaled, seconds};

const MILLION: usize = 1_000_000;
const CONNECTIONS: usize = 200;

/// HyperQueue has no worker, so that neither runs anything.
pub fn array() {
    let tasks = scaled(MILLION);
    let [mut our_time, mut our_memory, mut their_time, mut their_memory] = <[Samples; 4]>::default();
    for _ in 0..scaled(3) {
        let (grid, mut id) = (busy_site(), String::new());
        flush_disk();
        our_time.push(milliseconds(|| id = submit_array(&grid[0], tasks, &["/bin/true"])));
        our_memory.push(memory(&agent_and_keeper(&grid[0]), "Rss"));
        assert_eq!(grid[0].show(&id).summary.counts.pending, tasks as u64);

        let Some(hq) = HyperQueue::start(&[]) else { continue };
        flush_disk();
        their_time
            .push(milliseconds(|| hq.ok(&["submit", "--array", &format!("1-{tasks}"), "--", "/bin/true"])));
        their_memory.push(memory(&[hq.server()], "Rss"));
        assert_eq!(hq.latest("waiting"), tasks as u64);
    }
    let work = format!("an array of {tasks} accepted");
    compare(&work, " ms", &our_time, ("HyperQueue", &their_time), Target::AtMost(0.1));
    let work = "RSS of agent and keeper with it";
    compare(work, " MiB", &our_memory, ("HyperQueue's server", &their_memory), Target::AtMost(0.25));
}

pub fn backlog() {
    let (empty, mut full, jobs) = (busy_site(), busy_site(), scaled(MILLION));
    let one = |value| Samples::from_iter([value]);
    let filling = seconds(|| fill(&full[0], jobs));
    state(
        &format!("{jobs} separate jobs submitted over HTTP"),
        "/s",
        &one(jobs as f64 / filling),
        Target::None,
    );
    state(
        "RSS of agent and keeper with them",
        " MiB",
        &one(memory(&agent_and_keeper(&full[0]), "Rss")),
        Target::None,
    );

    flush_disk();
    // `submit` is last, so that the empty site is empty until then.
    for args in [&["status"][..], &["jobs"], &["submit", "--", "/bin/true"]] {
        let time = |grid: &Grid| milliseconds(|| grid[0].ok(args));
        let (ours, theirs): (Samples, Samples) =
            (0..scaled(100)).map(|_| (time(&full), time(&empty))).unzip();
        let work = format!("`{}` while they wait", args[0]);
        compare(&work, " ms", &ours, ("an empty queue", &theirs), Target::AtMost(2.0));
    }

    let restart = |_| {
        full[0].kill();
        let serving = seconds(|| {
            full[0].start();
            full[0].submit(&[], "true");
        });
        // The first job is the one that holds the core.
        for number in [2, jobs + 1] {
            assert_eq!(full[0].show(&number.to_string()).summary.state, State::Pending);
        }
        serving
    };
    let restarts = (0..scaled(3)).map(restart).collect();
    state("a restart after SIGKILL, until it has accepted a job", " s", &restarts, Target::AtMost(2.0));
}

/// One site, whose only core is taken.
pub fn busy_site() -> Grid {
    let grid = Grid::of(&[1]);
    grid[0].until_state(&grid[0].submit(&[], "exec sleep 3600"), State::Running);
    grid
}

pub fn fill(site: &Site, jobs: usize) {
    let client = Arc::new(Client::new(&site.dir));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let mut connections = JoinSet::new();
        for first in 0..CONNECTIONS {
            let (client, cwd) = (client.clone(), site.cwd.clone());
            connections.spawn(async move {
                for number in (first..jobs).step_by(CONNECTIONS) {
                    let command = vec!["/bin/true".into(), number.to_string()];
                    let job = NewJob { command, submit_dir: Some(cwd.clone()), ..NewJob::default() };
                    client.submit(&job).await.unwrap();
                }
            });
        }
        connections.join_all().await;
    });
}
