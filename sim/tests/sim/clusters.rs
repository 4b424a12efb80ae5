//! A site that is a cluster, with a queue of its own.

use gridlb_sim::checks::run_until_converged;
use gridlb_sim::secs;
use gridlb_sim::world::{MachineSetup, NetworkConditions, SimulatedJob};
use scheduler::TaskStage;

use crate::scenario::{CheckedWorld, ScenarioSteps, pinned, tasks, with_sites};

const WORKSTATION: usize = 0;
const CLUSTER: usize = 1;

/// Runs a scenario with a one-core workstation, and a cluster's share of two cores. A run there waits for at least
/// half of `crowding` seconds, and the cluster predicts a quarter of `crowding`.
fn with_cluster(crowding: u64, preflight_failures: f64, scenario: impl Fn(&mut CheckedWorld)) {
    let sites = vec![
        MachineSetup { preflight_failures, ..MachineSetup::cores(1) },
        MachineSetup::cores(2).into_cluster(secs(crowding)),
    ];
    with_sites(sites, NetworkConditions::default(), scenario);
}

/// Holds the workstation's core for a time that it knows.
fn occupy(grid: &mut CheckedWorld, seconds: u64) {
    grid.give(
        WORKSTATION,
        SimulatedJob { estimate: Some(secs(seconds)), ..pinned(WORKSTATION, secs(seconds)) },
    );
}

#[test]
fn a_full_cluster_takes_guests_up_to_its_share_if_its_wait_is_the_shorter() {
    with_cluster(40, 0.0, |grid| {
        occupy(grid, 200);
        let job = grid.give(WORKSTATION, tasks(5, secs(1)));
        grid.run(secs(5));
        assert_eq!(grid.site(WORKSTATION).tasks_at(grid.id(CLUSTER)), 2);
        grid.finish(WORKSTATION, job);
        assert_eq!(grid.ran_at(WORKSTATION, job), [CLUSTER; 5]);
    });
}

#[test]
fn a_task_stays_if_the_wait_at_home_is_the_shorter() {
    with_cluster(200, 0.0, |grid| {
        occupy(grid, 20);
        let job = grid.give(WORKSTATION, tasks(1, secs(1)));
        grid.finish(WORKSTATION, job);
        assert_eq!(grid.site(CLUSTER).counters().jobs_received, 0);
    });
}

#[test]
fn a_guest_that_the_cluster_holds_up_comes_back_to_an_idle_home() {
    with_cluster(200, 0.0, |grid| {
        grid.give(WORKSTATION, SimulatedJob { estimate: Some(secs(600)), ..pinned(WORKSTATION, secs(10)) });
        let job = grid.give(WORKSTATION, tasks(1, secs(1)));
        assert!(grid.finish(WORKSTATION, job) < secs(12));
        assert_eq!(grid.site(CLUSTER).counters().jobs_received, 1);
        assert_eq!(grid.ran_at(WORKSTATION, job), [WORKSTATION]);
    });
}

#[test]
fn the_clusters_own_tasks_leave_one_by_one_and_those_without_a_place_first() {
    with_cluster(200, 0.0, |grid| {
        let job = grid.give(CLUSTER, tasks(4, secs(2)));
        grid.finish(CLUSTER, job);
        assert_eq!(grid.ran_at(CLUSTER, job), [WORKSTATION; 4]);
        let order: Vec<_> = grid.observer.starts().iter().map(|start| start.attempt.index).collect();
        assert_eq!(order, [3, 4, 1, 2]);
        run_until_converged(grid);
    });
}

#[test]
fn a_task_keeps_its_place_if_the_idle_site_could_not_run_it() {
    with_cluster(100, 1.0, |grid| {
        occupy(grid, 10);
        let job = grid.give(CLUSTER, tasks(1, secs(1)));
        grid.run(secs(5));
        let first = grid.machines()[CLUSTER].keeper.remembered().next().unwrap();
        grid.finish(CLUSTER, job);
        assert_eq!(grid.observer.starts()[1].attempt.ticket, first.ticket);
    });
}

#[test]
fn a_hold_takes_a_task_out_of_the_clusters_queue() {
    with_cluster(40, 0.0, |grid| {
        let job = grid.give(WORKSTATION, pinned(CLUSTER, secs(1)));
        grid.run(secs(5));
        grid.call(WORKSTATION, |site, now| site.set_held(now, job, true));
        grid.run(secs(60));
        assert!(grid.ran_at(WORKSTATION, job).is_empty());
        grid.call(WORKSTATION, |site, now| site.set_held(now, job, false));
        grid.finish(WORKSTATION, job);
        assert_eq!(grid.count(WORKSTATION, job, TaskStage::Succeeded), 1);
    });
}
