//! The death of a real master, under load and among many sites.

use std::time::Duration;

use api::{Client, WaitQuery};
use jiff::Timestamp;
use rustix::process::Signal;

use super::idle::{QUIET, WINDOW};
use super::resource_usage::{datagrams, fine_cpu, rates_over};
use super::results_table::{Target, growth, state};
use super::throughput::TASKS;
use super::{flush_disk, submit_array, succeeded};
use crate::failover::time_to_recover;
use crate::harness::{Grid, Site};
use crate::measure::{Samples, scaled};

pub fn under_load() {
    let tasks = scaled(TASKS);
    let [mut failover, mut gap_after, mut gap] = <[Samples; 3]>::default();
    for _ in 0..scaled(3) {
        let grid = Grid::of(&[0, 0, 1, 1, 1, 1]);
        let master = grid.settle().0;
        assert!(master < 2, "the master runs jobs");
        let origin = &grid[1 - master];
        flush_disk();
        let id = submit_array(origin, tasks, &["/bin/true"]);
        until_ended(origin, &id, tasks as u64 / 4);
        let killed = Timestamp::now().as_millisecond();
        let recovery = time_to_recover(&grid, &[master], Signal::KILL, false);
        origin.ok(&["wait", &id]);

        let job = succeeded(origin, &id, tasks);
        let mut starts: Vec<_> =
            job.tasks.iter().map(|task| task.started.unwrap().as_millisecond()).collect();
        starts.sort_unstable();
        let recovered = killed + recovery.as_millis() as i64;
        assert!(starts[tasks - 1] > recovered, "the load ended before the takeover: use more tasks");
        let longest = |from, to| {
            let within = starts.windows(2).filter(|pair| pair[1] >= from && pair[0] <= to);
            within.map(|pair| pair[1] - pair[0]).max().unwrap() as f64
        };
        failover.push(1e3 * recovery.as_secs_f64());
        gap_after.push(longest(killed, recovered + 1_000));
        gap.push(longest(i64::MIN, i64::MAX));
    }
    let work = format!("SIGKILL of the master amid {tasks} guests, until all follow the backup");
    state(&work, " ms", &failover, Target::AtMost(300.0));
    state("the worst of those", " ms", &failover.worst(), Target::AtMost(500.0));
    let work = "the longest time with no start, from a kill to 1 s after its takeover";
    state(work, " ms", &gap_after.worst(), Target::AtMost(100.0));
    state("the longest in each whole run", " ms", &gap, Target::None);
}

/// Over the control socket, since `show` would read every task.
fn until_ended(site: &Site, id: &str, tasks: u64) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (client, id, query) =
        (Client::new(&site.dir), id.parse().unwrap(), WaitQuery { timeout_ms: Some(20) });
    while runtime.block_on(client.wait(&id, &query)).unwrap().counts.ended() < tasks {}
}

pub fn among_many() {
    let mut grid = Grid::empty();
    let (mut packets, mut cpu) = (Vec::new(), Vec::new());
    for (least, full) in [(3, 10), (4, 25), (5, 50)] {
        let sites = scaled(full).max(least);
        while grid.sites.len() < sites {
            grid.add(&["--cores", "1"]);
        }
        let master = grid[grid.settle().0].pid();
        std::thread::sleep(QUIET);
        let read = || vec![datagrams(), 100.0 * fine_cpu(&[master])];
        let windows: Vec<_> = (0..scaled(2)).map(|_| rates_over(WINDOW, read)).collect();
        packets.push((sites, windows.iter().map(|window| window[0]).collect()));
        cpu.push((sites, windows.iter().map(|window| window[1]).collect()));
    }
    growth("idle real agents: the machine's UDP packets", "/s", &packets);
    growth("idle real agents: the master's CPU", "%", &cpu);

    let kill = |round| {
        let master = grid.settle().0;
        // Lets the links settle, and varies where in a heartbeat the blow falls.
        std::thread::sleep(Duration::from_millis(1_000 + 17 * round as u64));
        let recovery = time_to_recover(&grid, &[master], Signal::KILL, false);
        grid[master].kill();
        grid[master].start();
        1e3 * recovery.as_secs_f64()
    };
    let failover = (0..scaled(3)).map(kill).collect();
    let work =
        format!("SIGKILL of the master of {} real agents, until all follow the backup", grid.sites.len());
    state(&work, " ms", &failover, Target::AtMost(1_000.0));
}
