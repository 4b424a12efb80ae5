//! Queues that share one site.

use std::time::Duration;

use common::JobNo;
use gridlb_sim::world::{MachineSetup, NetworkConditions, SimulatedJob};
use gridlb_sim::{ms, secs};
use scheduler::TaskStage;
use scheduler::sharing::{GUEST_GRACE, GUESTS, QueueDiscipline, QueueRules, SharingRules};

use crate::scenario::{CheckedWorld, ScenarioSteps, pinned, tasks, with_sites};

const GRACE: Duration = secs(10);

fn quota(quota: u32) -> QueueRules {
    QueueRules { quota, ..QueueRules::default() }
}

/// Site 0 has these queues and 4 units of memory. Site 1 has no cores.
fn with_queues(cores: u32, queues: &[(&str, QueueRules)], scenario: impl Fn(&mut CheckedWorld)) {
    with_grace(GRACE, cores, queues, scenario);
}

fn with_grace(
    grace: Duration,
    cores: u32,
    queues: &[(&str, QueueRules)],
    scenario: impl Fn(&mut CheckedWorld),
) {
    let mut setup = MachineSetup::cores(cores);
    let queues = queues.iter().map(|(name, rules)| (name.to_string(), rules.clone())).collect();
    (setup.config.queues, setup.config.capacity.resources.memory) =
        (SharingRules::new(queues, grace).unwrap().into(), 4);
    with_sites(vec![setup, MachineSetup::cores(0)], NetworkConditions::default(), scenario);
}

fn give(grid: &mut CheckedWorld, queue: &'static str, work: SimulatedJob) -> JobNo {
    grid.give(0, SimulatedJob { queue: Some(queue), ..work })
}

/// The cores that the queue's tasks are running on, and those of its suspended ones.
fn cores_of(grid: &CheckedWorld, queue: &str) -> (u64, u64) {
    let view = grid.site(0).queues().into_iter().find(|view| view.name == queue).unwrap();
    let running = grid.machines()[0].keeper.at_work().filter(|&(name, _)| name == Some(queue));
    (running.map(|(_, cores)| u64::from(cores)).sum(), view.suspended)
}

/// The cores that site 0 has claimed. That is more than it has while it takes tasks ahead.
fn claimed_cores(grid: &CheckedWorld) -> u64 {
    grid.site(0).workload().committed_cores
}

fn order(grid: &CheckedWorld) -> Vec<JobNo> {
    grid.observer.starts().iter().map(|start| start.job).collect()
}

#[test]
fn a_split_holds_on_any_number_of_cores_whatever_the_lengths_of_the_tasks() {
    for cores in [1, 2, 4, 10] {
        with_queues(cores, &[("a", quota(70)), ("b", quota(30))], |grid| {
            let (a, b) = (give(grid, "a", tasks(10_000, secs(1))), give(grid, "b", tasks(10_000, secs(3))));
            grid.run(secs(200));
            let [a, b] = [(a, 1.0), (b, 3.0)]
                .map(|(job, length)| grid.count(0, job, TaskStage::Succeeded) as f64 * length);
            assert!(
                (a / (a + b) - 0.7).abs() < 0.02 && a + b > 190.0 * f64::from(cores),
                "{a} to {b} on {cores}"
            );
        });
    }
}

#[test]
fn idle_quota_is_lent_and_comes_back_after_the_grace_time_and_no_task_starts_twice() {
    with_queues(10, &[("a", quota(70)), ("b", quota(30))], |grid| {
        let borrower = give(grid, "b", tasks(10, secs(100)));
        grid.run(secs(1));
        assert_eq!(cores_of(grid, "b"), (10, 0));
        let owner = give(grid, "a", tasks(20, secs(10)));
        grid.run(GRACE - ms(100));
        assert_eq!(cores_of(grid, "a"), (0, 0));
        grid.run(ms(200));
        assert_eq!([cores_of(grid, "a"), cores_of(grid, "b")], [(7, 0), (3, 7)]);
        assert_eq!(grid.site(0).suspended(borrower, None), 7);

        grid.kill(0);
        grid.boot(0);
        grid.finish(0, owner);
        grid.finish(0, borrower);
        assert_eq!((grid.count(0, borrower, TaskStage::Succeeded), grid.observer.suspensions), (10, 7));
    });
}

#[test]
fn an_owner_that_comes_and_goes_leaves_a_borrower_the_grace_time_between() {
    with_queues(1, &[("a", quota(100))], |grid| {
        give(grid, "default", tasks(1, secs(1_000)));
        for _ in 0..60 {
            give(grid, "a", tasks(1, ms(100)));
            grid.run(secs(1));
        }
        assert_eq!(grid.observer.suspensions, 5);
    });
}

#[test]
fn a_queue_that_is_not_shareable_never_lends_and_never_waits() {
    with_queues(4, &[("a", QueueRules { shareable: false, ..quota(50) })], |grid| {
        give(grid, "default", tasks(10, secs(100)));
        grid.give(1, tasks(10, secs(100)));
        grid.run(secs(30));
        assert_eq!([cores_of(grid, "default"), cores_of(grid, GUESTS)], [(2, 0), (0, 0)]);
        let job = give(grid, "a", tasks(2, secs(1)));
        assert!(grid.finish(0, job) < ms(1_100));
        assert_eq!(grid.submit(0, SimulatedJob { cores: 3, ..SimulatedJob::default() }), None);
    });
}

#[test]
fn guests_are_capped_and_make_way_for_the_owner() {
    with_queues(4, &[(GUESTS, QueueRules { limit: 50, ..quota(0) })], |grid| {
        let guest = grid.give(1, tasks(4, secs(60)));
        grid.run(secs(1));
        assert_eq!(cores_of(grid, GUESTS), (2, 0));
        let own = grid.give(0, SimulatedJob { cores: 4, ..pinned(0, secs(5)) });
        grid.run(GUEST_GRACE);
        assert_eq!((cores_of(grid, GUESTS), grid.site(1).suspended(guest, None)), ((0, 2), 2));
        grid.finish(0, own);
        grid.run(secs(1));
        assert_eq!((cores_of(grid, GUESTS), grid.site(1).suspended(guest, None)), ((2, 0), 0));
        assert_eq!(grid.submit(1, SimulatedJob { cores: 3, ..SimulatedJob::default() }), None);
    });
}

#[test]
fn memory_comes_back_only_from_a_task_that_may_be_retried() {
    for retries in [0, 1] {
        with_queues(1, &[("a", quota(100))], |grid| {
            let borrower = give(grid, "default", SimulatedJob { memory: 3, retries, ..tasks(1, secs(100)) });
            grid.run(secs(1));
            let owner = give(grid, "a", SimulatedJob { memory: 3, ..SimulatedJob::default() });
            assert_eq!(grid.finish(0, owner) < GRACE + secs(2), retries == 1);
            grid.finish(0, borrower);
            assert_eq!((grid.ran_at(0, borrower).len() as u32, grid.observer.suspensions), (1 + retries, 0));
            assert_eq!(grid.count(0, borrower, TaskStage::Succeeded), 1);
        });
    }
}

#[test]
fn one_users_million_tasks_do_not_starve_anothers_job() {
    for cores in [1, 4] {
        with_queues(cores, &[("a", quota(100))], |grid| {
            give(grid, "a", SimulatedJob { priority: 5, ..tasks(1_000_000, secs(2)) });
            grid.run(secs(5));
            let single = give(grid, "a", SimulatedJob { user: 2, ..SimulatedJob::default() });
            assert!(grid.finish(0, single) < ms(3_100));
        });
    }
}

#[test]
fn each_policy_has_its_order() {
    let expected = [
        (QueueDiscipline::Fifo, [0, 1, 2]),
        (QueueDiscipline::Capacity, [1, 2, 0]),
        (QueueDiscipline::Deadline, [2, 0, 1]),
    ];
    for (policy, expected) in expected {
        with_queues(1, &[("a", QueueRules { policy, ..quota(100) })], |grid| {
            give(grid, "a", tasks(1, secs(1)));
            let jobs = [(500, Some(2_000)), (5, None), (50, Some(1_000))].map(|(estimate, deadline)| {
                give(
                    grid,
                    "a",
                    SimulatedJob {
                        estimate: Some(secs(estimate)),
                        deadline: deadline.map(secs),
                        ..tasks(1, secs(estimate))
                    },
                )
            });
            grid.run(secs(600));
            assert_eq!(order(grid)[1..], expected.map(|at| jobs[at]), "{policy:?}");
        });
    }
}

#[test]
fn lent_cores_come_back_before_the_grace_time_is_up_if_a_deadline_needs_them() {
    with_queues(1, &[("a", QueueRules { policy: QueueDiscipline::Deadline, ..quota(100) })], |grid| {
        give(grid, "default", tasks(1, secs(100)));
        grid.run(secs(1));
        let job = give(
            grid,
            "a",
            SimulatedJob { estimate: Some(secs(3)), deadline: Some(secs(5)), ..tasks(1, secs(2)) },
        );
        assert!((ms(3_900)..secs(5)).contains(&grid.finish(0, job)));
    });
}

#[test]
fn cores_that_are_taken_back_go_to_the_task_that_they_were_taken_for() {
    with_queues(10, &[("a", quota(20)), ("b", quota(40)), ("c", quota(40))], |grid| {
        give(grid, "c", tasks(6, secs(500)));
        for cores in [3, 1] {
            grid.run(secs(1));
            give(grid, "a", SimulatedJob { cores, ..tasks(1, secs(500)) });
        }
        grid.run(secs(1));
        let job = give(grid, "b", SimulatedJob { cores: 4, ..tasks(1, secs(1)) });
        assert!(grid.finish(0, job) < GRACE + secs(2));
    });
}

#[test]
fn a_job_that_cannot_fit_beside_the_others_quotas_keeps_no_cores_idle() {
    with_queues(4, &[("a", quota(50)), ("b", quota(50))], |grid| {
        give(grid, "b", tasks(100, secs(7)));
        let wide = give(grid, "a", SimulatedJob { cores: 4, ..SimulatedJob::default() });
        grid.run(secs(30));
        assert_eq!(cores_of(grid, "b"), (4, 0));
        let narrow = give(grid, "a", SimulatedJob { cores: 2, ..SimulatedJob::default() });
        assert!(grid.finish(0, narrow) < GRACE + secs(2));
        grid.finish(0, wide);
    });
}

#[test]
fn a_job_that_waits_for_memory_does_not_stop_its_queue_from_taking_cores_back() {
    with_queues(2, &[("a", quota(100))], |grid| {
        give(grid, "default", SimulatedJob { memory: 2, ..tasks(2, secs(500)) });
        grid.run(secs(1));
        give(grid, "a", SimulatedJob { memory: 1, ..SimulatedJob::default() });
        let job = give(grid, "a", SimulatedJob::default());
        assert!(grid.finish(0, job) < GRACE + secs(2));
    });
}

#[test]
fn short_tasks_are_taken_ahead_only_while_nobody_else_wants_cores() {
    for (queue, user) in [("b", 1_000), ("a", 2)] {
        with_queues(2, &[("a", quota(50)), ("b", quota(50))], |grid| {
            give(grid, "a", tasks(100_000, ms(5)));
            grid.run_until(secs(1), |grid| claimed_cores(grid) > 20).expect("tasks are taken ahead");
            let view = grid.site(0).queues()[0];
            assert_eq!(view.running, 2);
            assert_eq!(
                view.running + view.waiting,
                claimed_cores(grid) + grid.site(0).workload().waiting_cores
            );

            let rival = give(grid, queue, SimulatedJob { user, ..tasks(100_000, ms(5)) });
            grid.run_until(ms(300), |grid| !grid.ran_at(0, rival).is_empty())
                .expect("the rival has its turn");
            assert_eq!(grid.run_until(ms(500), |grid| claimed_cores(grid) > 2), None);
        });
    }
}

#[test]
fn a_queue_that_may_not_have_every_core_takes_nothing_ahead() {
    let capped = [("a", QueueRules { limit: 50, ..quota(50) }), ("b", quota(50))];
    with_queues(2, &capped, |grid| {
        give(grid, "b", tasks(1, secs(1)));
        give(grid, "a", tasks(100_000, ms(5)));
        assert_eq!(grid.run_until(secs(2), |grid| claimed_cores(grid) > 2), None);
    });
}

#[test]
fn cores_that_are_taken_back_do_not_go_to_the_borrowers_tasks_that_were_taken_ahead() {
    with_grace(Duration::ZERO, 2, &[("a", quota(100))], |grid| {
        let borrower = give(grid, "default", SimulatedJob { stalls_after: 100, ..tasks(1_000, ms(5)) });
        grid.run(secs(1));
        assert!(grid.ran_at(0, borrower).len() == 102 && claimed_cores(grid) > 2);
        let owner = give(grid, "a", SimulatedJob { cores: 2, ..tasks(1, ms(100)) });
        assert!(grid.finish(0, owner) < secs(2));
        assert_eq!((grid.ran_at(0, borrower).len(), grid.observer.suspensions), (102, 2));
    });
}

#[test]
fn a_limit_over_the_whole_site_is_no_limit() {
    let [a, b] = [70, 30].map(|share| QueueRules { limit: 150, ..quota(share) });
    with_queues(1, &[("a", a), ("b", b)], |grid| {
        let jobs = ["a", "b"].map(|queue| give(grid, queue, tasks(1_000, secs(1))));
        grid.run(secs(100));
        let [a, b] = jobs.map(|job| grid.count(0, job, TaskStage::Succeeded));
        assert!(a.abs_diff(70) <= 2 && b.abs_diff(30) <= 2, "{a} to {b}");
    });
}

#[test]
fn a_queue_of_short_tasks_gets_its_quota_back_from_long_ones() {
    for borrowed in [7, 8] {
        with_queues(8, &[("a", quota(50)), ("b", quota(50))], |grid| {
            give(grid, "a", tasks(borrowed, secs(86_400)));
            grid.run(secs(1));
            give(grid, "b", tasks(1_000_000, ms(5)));
            let is_even = |grid: &CheckedWorld| cores_of(grid, "a").0 == 4;
            grid.run_until(GRACE + secs(2), is_even).expect("the borrower gives way");
        });
    }
}
