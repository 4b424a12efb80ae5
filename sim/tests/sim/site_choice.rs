//! The choice among several sites that have room.

use std::time::Duration;

use common::Speed;
use gridlb_sim::world::{MachineSetup, NetworkConditions, SimulatedJob};
use gridlb_sim::{ms, secs};

use crate::scenario::{CheckedWorld, ScenarioSteps, pinned, with_sites};

fn site(cores: u32, speed: f64) -> MachineSetup {
    let mut setup = MachineSetup::cores(cores);
    setup.config.speed = Speed::new(speed);
    setup
}

fn estimated(length: Duration) -> SimulatedJob {
    SimulatedJob { estimate: Some(length), length, ..SimulatedJob::default() }
}

/// Where a short job and then a long one run, when the end of a parent at `parents_site` lets both go at once.
fn sites_of_a_batch(grid: &mut CheckedWorld, home: usize, parents_site: usize) -> [Vec<usize>; 2] {
    let parent = grid.give(home, pinned(parents_site, secs(2)));
    let batch = [600, 36_000]
        .map(|length| grid.give(home, SimulatedJob { after: vec![parent], ..estimated(secs(length)) }));
    grid.run(secs(5));
    batch.map(|job| grid.ran_at(home, job))
}

#[test]
fn a_faster_site_is_preferred_though_it_answers_later_and_is_asked_twice() {
    with_sites(vec![site(1, 1.0), site(1, 1.0), site(1, 4.0)], NetworkConditions::default(), |grid| {
        grid.give(0, SimulatedJob { pin: Some(0), ..estimated(secs(3_600)) });
        grid.run(secs(1));
        grid.pause(2, ms(100));
        let job = grid.give(0, estimated(secs(7_200)));
        grid.run(secs(1));
        assert_eq!(grid.ran_at(0, job), [2]);
    });
}

#[test]
fn the_long_job_of_a_batch_is_mapped_to_the_fast_site() {
    for parents_site in [0, 1] {
        with_sites(vec![site(1, 4.0), site(1, 1.0), site(0, 1.0)], NetworkConditions::default(), |grid| {
            assert_eq!(sites_of_a_batch(grid, 2, parents_site), [[1], [0]]);
        });
    }
}
