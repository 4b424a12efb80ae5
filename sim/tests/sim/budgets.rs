//! Bids for contended cores, and the mixing of classes.

use common::{JobClass, JobNo};
use gridlb_sim::secs;
use gridlb_sim::world::{MachineSetup, NetworkConditions, SimulatedJob};
use scheduler::sharing::DiskClassRules;
use scheduler::{CreditEntryId, TaskStage};

use crate::scenario::{CheckedWorld, ScenarioSteps, tasks, with_cores, with_sites};

fn bidding(budget: f64) -> SimulatedJob {
    SimulatedJob { budget: Some(budget), deadline: Some(secs(1_000)), ..tasks(100_000, secs(1)) }
}

fn spent(grid: &CheckedWorld, at: usize, origin: usize, job: JobNo) -> f64 {
    grid.site(at)
        .entries()
        .get(&CreditEntryId::Charge(grid.id(origin), job))
        .map_or(0.0, |entry| entry.amount.amount())
}

#[track_caller]
fn assert_shares<const N: usize>(grid: &CheckedWorld, jobs: [(usize, JobNo); N], wanted: [f64; N]) {
    let done = jobs.map(|(at, job)| grid.count(at, job, TaskStage::Succeeded) as f64);
    let (all, whole) = (done.iter().sum::<f64>(), wanted.iter().sum::<f64>());
    assert!(done.iter().zip(wanted).all(|(done, part)| (done / all - part / whole).abs() < 0.04), "{done:?}");
}

#[test]
fn shares_follow_budgets_on_any_number_of_cores() {
    for cores in [1, 4, 6] {
        with_cores(&[cores], |grid| {
            grid.grant(0, 0, 1_000.0);
            let jobs = [50.0, 100.0, 150.0].map(|budget| (0, grid.give(0, bidding(budget))));
            grid.run(secs(100));
            assert_shares(grid, jobs, [1.0, 2.0, 3.0]);
        });
    }
}

#[test]
fn users_of_other_sites_bid_with_the_credits_that_they_have_here() {
    with_cores(&[6, 0, 0, 0], |grid| {
        (0..3).for_each(|origin| grid.grant(0, origin, 1_000.0));
        let jobs = [(0, 50.0), (1, 100.0), (2, 150.0), (3, 900.0)]
            .map(|(at, budget)| (at, grid.give(at, bidding(budget))));
        grid.run(secs(100));
        assert_shares(grid, jobs, [1.0, 2.0, 3.0, 0.0]);
        assert!((14.0..15.1).contains(&spent(grid, 0, 2, jobs[2].1)));
    });
}

#[test]
fn a_job_splits_its_budget_between_the_sites_that_it_can_use() {
    with_cores(&[0, 4, 4], |grid| {
        for at in [1, 2] {
            grid.grant(at, 0, 1_000.0);
            grid.grant(at, at, 1_000.0);
            grid.give(at, SimulatedJob { pin: Some(at), ..bidding(50.0) });
        }
        let job = grid.give(0, bidding(100.0));
        grid.run(secs(100));
        assert!([1, 2].iter().all(|&at| (4.5..5.1).contains(&spent(grid, at, 0, job))));
        assert!((380..420).contains(&grid.count(0, job, TaskStage::Succeeded)));
    });
}

#[test]
fn time_is_free_until_another_job_wants_it() {
    with_cores(&[2], |grid| {
        grid.grant(0, 0, 1_000.0);
        let job = grid.give(0, bidding(100.0));
        grid.run(secs(20));
        assert_eq!(spent(grid, 0, 0, job), 0.0);
        grid.give(0, tasks(100, secs(1)));
        grid.run(secs(20));
        assert!((1.9..2.1).contains(&spent(grid, 0, 0, job)));
    });
}

#[test]
fn spending_stops_at_the_budget_or_the_balance_through_any_crash_and_the_job_goes_on() {
    for (budget, balance) in [(2.0, 100.0), (100.0, 2.0)] {
        with_cores(&[2], |grid| {
            grid.grant(0, 0, balance);
            let rival = grid.give(0, tasks(100, secs(1)));
            let job = grid.give(0, SimulatedJob { tasks: 400, deadline: Some(secs(10)), ..bidding(budget) });
            for step in 0..10 {
                grid.run(secs(3));
                grid.kill_after_effects(0, step, secs(1));
            }
            grid.heal();
            grid.finish(0, rival);
            grid.finish(0, job);
            assert!((1.99..=2.0).contains(&spent(grid, 0, 0, job)));
        });
    }
}

#[test]
fn classes_are_mixed_once_they_are_given_or_learned() {
    for (class, disk) in [(Some(JobClass::Disk), true), (None, true), (Some(JobClass::Disk), false)] {
        let mut setup = MachineSetup::cores(4);
        setup.config.disk = disk.then_some(DiskClassRules { rate: 1_000, share: 10 });
        with_sites(vec![setup], NetworkConditions::default(), |grid| {
            let heavy = grid.give(0, SimulatedJob { class, disk_rate: 500, ..tasks(1_000, secs(1)) });
            let light = grid.give(0, SimulatedJob { disk_rate: 50, ..tasks(1_000, secs(1)) });
            grid.run(secs(50));
            assert_shares(grid, [(0, heavy), (0, light)], [1.0, if disk { 1.0 } else { 0.0 }]);
        });
    }
}
