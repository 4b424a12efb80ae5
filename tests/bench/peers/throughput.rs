//! How fast short tasks go through: at home, as guests, over a long link and on a slow disk.

use std::time::Duration;

use super::hyperqueue::HyperQueue;
use super::results_table::{Target, compare, state};
use super::slow_disk::SlowDisk;
use super::{flush_disk, no_scheduler, resource_usage, submit_array, succeeded};
use crate::harness::{Grid, Site, Wire};
use crate::measure::{Samples, scaled, seconds};

pub const TASKS: usize = 10_000;
/// The first has no cores, and submits.
const HOSTS: [u32; 5] = [0, 1, 1, 1, 1];
const RATE: &str = "/s";

pub fn home() {
    race("at one 4-core site", &[4], scaled(5), [2.0, 0.9]);
}

pub fn guests() {
    race("as confined guests of four 1-core sites", &HOSTS, scaled(3), [1.0, 0.75]);
}

/// The contenders take turns, so that the machine's moods fall on all alike.
fn race(place: &str, cores: &[u32], rounds: usize, [of_hq, of_floor]: [f64; 2]) {
    let slots: Vec<_> = cores.iter().copied().filter(|&cores| cores > 0).collect();
    let (grid, hq, tasks) = (Grid::of(cores), HyperQueue::start(&slots), scaled(TASKS));
    let [mut ours, mut theirs, mut floor, mut xargs] = <[Samples; 4]>::default();
    let mut costs = <[Samples; 3]>::default();
    for _ in 0..rounds {
        floor.push(no_scheduler::floor(tasks));
        let (id, elapsed, used) = {
            let before = resource_usage::cpu_by_part(&grid);
            let (id, elapsed) = time_array(&grid[0], tasks, &["/bin/true"]);
            (
                id,
                elapsed,
                resource_usage::cpu_by_part(&grid).into_iter().zip(before).map(|(now, then)| now - then),
            )
        };
        succeeded(&grid[0], &id, tasks);
        ours.push(tasks as f64 / elapsed);
        costs.iter_mut().zip(used).for_each(|(cost, used)| cost.push(1e6 * used / tasks as f64));
        theirs.extend(hq.as_ref().map(|hq| hq.rate(tasks)));
        xargs.push(no_scheduler::xargs(tasks));
    }
    let work = format!("{tasks} of `/bin/true` {place}");
    compare(&work, RATE, &ours, ("HyperQueue", &theirs), Target::AtLeast(of_hq));
    compare("the same", RATE, &ours, ("the floor", &floor), Target::AtLeast(of_floor));
    compare("the same", RATE, &ours, ("`xargs -P4`", &xargs), Target::None);
    for (part, cost) in ["agents", "keepers", "jobs"].iter().zip(&costs) {
        state(&format!("CPU for each task, in {part}"), " µs", cost, Target::None);
    }
}

pub fn far() {
    let (grid, _relays) = distant(&HOSTS);
    // Ten seconds' worth. The start and the end count as idle time.
    let tasks = scaled(400);
    let round = |_| {
        let (id, elapsed) = time_array(&grid[0], tasks, &["/bin/sleep", "0.1"]);
        succeeded(&grid[0], &id, tasks);
        100.0 * (tasks as f64 * 0.1) / (4.0 * elapsed)
    };
    let busy = (0..scaled(3)).map(round).collect();
    let work = format!("{tasks} of `sleep 0.1` as guests over a 50 ms round trip: remote cores busy");
    state(&work, "%", &busy, Target::AtLeast(90.0));
    state("the round trip that the origin measured", " ms", &round_trips(&grid[0]), Target::None);
}

/// Sites 50 ms apart. Each is behind a relay, so whichever dials passes through one.
pub fn distant(cores: &[u32]) -> (Grid, impl Sized + use<>) {
    let (mut grid, mut relays) = (Grid::empty(), Vec::new());
    let wire = Wire { bytes_per_second: 125_000_000, delay: Duration::from_millis(25) };
    for cores in cores {
        relays.push(grid.enter_behind(wire, grid.prepare(&["--cores", &cores.to_string()])));
    }
    grid.settle();
    (grid, relays)
}

/// In milliseconds.
pub fn round_trips(site: &Site) -> Samples {
    let others = site.status().sites.into_iter().filter(|other| other.name.as_str() != site.name);
    let trips: Vec<_> = others.filter_map(|other| other.round_trip_seconds).collect();
    assert!(!trips.is_empty() && trips.iter().all(|&trip| trip > 0.045), "a relay was bypassed: {trips:?}");
    trips.iter().map(|trip| 1e3 * trip).collect()
}

pub fn disk() {
    let (usual, slow, tasks) = (Grid::of(&[4]), SlowDisk::with_cores(4), scaled(TASKS));
    let rate = |site: &Site| {
        let (id, elapsed) = time_array(site, tasks, &["/bin/true"]);
        succeeded(site, &id, tasks);
        tasks as f64 / elapsed
    };
    let [mut ours, mut theirs, mut agent, mut keeper] = <[Samples; 4]>::default();
    for _ in 0..scaled(3) {
        theirs.push(rate(&usual[0]));
        let before = slow.syncs();
        ours.push(rate(&slow.grid[0]));
        let after = slow.syncs();
        assert!(after[0] > before[0], "the agent wrote without a sync that can be delayed");
        agent.push((after[0] - before[0]) as f64);
        keeper.push((after[1] - before[1]) as f64);
    }
    let work = format!("{tasks} of `/bin/true` at one 4-core site whose sync takes 10 ms");
    compare(&work, RATE, &ours, ("the usual disk", &theirs), Target::AtLeast(0.8));
    state("syncs delayed in the agent", "", &agent, Target::None);
    state("syncs delayed in the keeper", "", &keeper, Target::None);
}

/// The job's id, and the seconds from submit to the end of `wait`.
fn time_array(site: &Site, tasks: usize, program: &[&str]) -> (String, f64) {
    flush_disk();
    let mut id = String::new();
    let elapsed = seconds(|| {
        id = submit_array(site, tasks, program);
        site.ok(&["wait", &id]);
    });
    (id, elapsed)
}
