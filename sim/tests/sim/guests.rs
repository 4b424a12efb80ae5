//! The owner comes first: guests are suspended for a site's own jobs, and evicted on its owner's word.

use std::time::Duration;

use common::cause::EvictionCause;
use common::{Exit, JobNo, Note, limits};
use gridlb_sim::checks::run_until_converged;
use gridlb_sim::world::{MachineSetup, NetworkConditions, SimulatedJob};
use gridlb_sim::{ms, secs};
use scheduler::sharing::{GUEST_GRACE, GUESTS, QueueRules, SharingRules};
use scheduler::{GuestSelection, GuestStage, TaskStage};

use crate::scenario::{CheckedWorld, ScenarioSteps, pinned, tasks, with_cores, with_sites};

const ORIGIN: usize = 0;
const HOST: usize = 1;
const ALL: GuestSelection = GuestSelection { origin: None, job: None, task: None };
const LONG: Duration = secs(100);

/// The origin has no cores, and the host has four, with four units of memory.
fn with_host(change: impl Fn(&mut MachineSetup), scenario: impl Fn(&mut CheckedWorld)) {
    let mut host = MachineSetup::cores(4);
    host.config.capacity.resources.memory = 4;
    change(&mut host);
    with_sites(vec![MachineSetup::cores(0), host], NetworkConditions::default(), scenario);
}

/// Gives the host a guest, and lets it outlast its grace.
fn host(grid: &mut CheckedWorld, work: SimulatedJob) -> JobNo {
    let job = grid.give(ORIGIN, work);
    grid.run(GUEST_GRACE + secs(1));
    assert!(grid.count(ORIGIN, job, TaskStage::Running) > 0);
    job
}

/// The cores of each guest at the host that is in this stage.
fn guests(grid: &CheckedWorld, stage: GuestStage) -> Vec<u32> {
    let found = grid.site(HOST).guests(ALL).filter(|guest| guest.stage == stage);
    found.map(|guest| guest.spec.requirements.resources.cores).collect()
}

fn exit(grid: &CheckedWorld, job: JobNo) -> &Exit {
    &grid.first_task(ORIGIN, job).end().expect("the task has ended").exit
}

fn drain_now(grid: &mut CheckedWorld, at: usize) {
    let target = grid.id(HOST);
    grid.call(at, |site, now| site.drain_now(now, target)).unwrap().unwrap();
}

fn resume(grid: &mut CheckedWorld, at: usize) {
    let target = grid.id(HOST);
    grid.call(at, |site, now| site.set_draining(now, target, false)).unwrap().unwrap();
}

#[test]
fn the_fewest_guests_are_suspended_for_a_local_job_and_resume_after_it_even_across_a_restart() {
    with_host(
        |_| (),
        |grid| {
            let narrow = host(grid, tasks(2, LONG));
            let wide = host(grid, SimulatedJob { cores: 2, ..tasks(1, LONG) });
            let own = grid.give(HOST, SimulatedJob { cores: 2, ..tasks(1, secs(10)) });
            grid.run(ms(200));
            assert_eq!((grid.ran_at(HOST, own), guests(grid, GuestStage::Suspended)), (vec![HOST], vec![2]));
            assert_eq!(grid.site(ORIGIN).suspended(wide, None), 1);

            grid.kill(HOST);
            grid.boot(HOST);
            grid.finish(HOST, own);
            grid.run(secs(1));
            assert_eq!(guests(grid, GuestStage::Running), [1, 1, 2]);
            grid.finish(ORIGIN, wide);
            assert_eq!((grid.count(ORIGIN, narrow, TaskStage::Succeeded), grid.observer.suspensions), (2, 1));
        },
    );
}

#[test]
fn a_local_job_waits_out_a_young_guests_grace_at_home_although_another_site_is_idle() {
    with_cores(&[0, 1, 1], |grid| {
        let guest = grid.give(ORIGIN, pinned(HOST, LONG));
        grid.run_until(secs(5), |grid| !grid.ran_at(ORIGIN, guest).is_empty()).unwrap();
        let own = grid.give(HOST, tasks(1, secs(10)));
        grid.run_until(GUEST_GRACE + ms(200), |grid| !grid.ran_at(HOST, own).is_empty()).unwrap();
        assert_eq!((grid.ran_at(HOST, own), grid.observer.suspensions), (vec![HOST], 1));
    });
}

#[test]
fn guests_that_end_within_their_grace_are_never_suspended() {
    with_host(
        |_| (),
        |grid| {
            host(grid, tasks(1_000, GUEST_GRACE - ms(500)));
            let own = grid.give(HOST, SimulatedJob { cores: 4, ..tasks(1, ms(10)) });
            assert!(grid.finish(HOST, own) < secs(5));
            assert_eq!(grid.observer.suspensions, 0);
        },
    );
}

#[test]
fn no_stream_of_short_guests_is_backfilled_ahead_of_a_wide_local_job() {
    with_host(
        |_| (),
        |grid| {
            host(grid, SimulatedJob { estimate: Some(LONG), ..tasks(1, LONG) });
            let short = SimulatedJob { spread: ms(900), ..tasks(1_000, secs(1)) };
            host(grid, SimulatedJob { estimate: Some(GUEST_GRACE), ..short });
            let own = grid.give(HOST, SimulatedJob { cores: 4, ..tasks(1, ms(10)) });
            let took = grid.finish(HOST, own);
            assert!(took < secs(5), "{took:?}");
            grid.run_until(secs(5), |grid| guests(grid, GuestStage::Running).len() == 4).unwrap();
        },
    );
}

#[test]
fn a_guest_that_is_still_fetching_its_inputs_is_given_back_for_a_local_job_and_runs_once_later() {
    with_host(
        |_| (),
        |grid| {
            let guest = SimulatedJob { cores: 4, fetch_time: secs(20), ..tasks(1, secs(1)) };
            let guest = grid.give(ORIGIN, guest);
            grid.run_until(secs(5), |grid| guests(grid, GuestStage::Waiting) == [4]).unwrap();
            let own = grid.give(HOST, tasks(1, ms(10)));
            assert!(grid.finish(HOST, own) < GUEST_GRACE + secs(1));
            assert_eq!((grid.ran_at(ORIGIN, guest), grid.observer.suspensions), (vec![], 0));
            grid.finish(ORIGIN, guest);
            assert_eq!((exit(grid, guest), grid.ran_at(ORIGIN, guest)), (&Exit::Code(0), vec![HOST]));
        },
    );
}

#[test]
fn a_local_sweep_of_tiny_tasks_gets_every_core_and_no_new_guest_comes_meanwhile() {
    with_host(
        |_| (),
        |grid| {
            let wide = grid.give(ORIGIN, SimulatedJob { cores: 3, ..tasks(1, LONG) });
            grid.run(ms(500));
            let sweep = grid.give(HOST, tasks(4_000, ms(10)));
            grid.run(secs(4));
            assert_eq!(guests(grid, GuestStage::Suspended), [3]);
            assert!(grid.finish(HOST, sweep) < secs(12));

            // Two cores are now idle, and the guest needs three.
            let own = grid.give(HOST, SimulatedJob { cores: 2, ..tasks(1, secs(10)) });
            let later = grid.give(ORIGIN, tasks(1, secs(1)));
            grid.run(secs(9));
            assert_eq!((guests(grid, GuestStage::Suspended), grid.ran_at(ORIGIN, later)), (vec![3], vec![]));
            for (at, job) in [(HOST, own), (ORIGIN, later), (ORIGIN, wide)] {
                grid.finish(at, job);
            }
        },
    );
}

#[test]
fn no_guest_is_suspended_in_vain_for_a_job_that_needs_its_memory() {
    with_host(
        |_| (),
        |grid| {
            let guest = host(grid, SimulatedJob { cores: 4, memory: 3, ..tasks(1, LONG) });
            let own = grid.give(HOST, SimulatedJob { memory: 2, ..tasks(1, secs(1)) });
            grid.run(secs(10));
            let in_the_way = grid.site(HOST).guests_in_the_way(own);
            assert_eq!((in_the_way[0].0.spec.number, grid.observer.suspensions), (guest, 0));
            grid.evict(HOST, ALL);
            assert!(grid.finish(HOST, own) < secs(2));
        },
    );
}

#[test]
fn guests_keep_the_quota_that_the_owner_gave_them_and_lose_the_rest_at_once() {
    let queues = [(GUESTS.to_string(), QueueRules { quota: 50, ..QueueRules::default() })];
    let rules = SharingRules::new(queues.into(), secs(30)).unwrap();
    with_host(
        |host| host.config.queues = rules.clone().into(),
        |grid| {
            host(grid, tasks(4, LONG));
            let own = grid.give(HOST, tasks(40, secs(1)));
            for _ in 0..10 {
                grid.run(ms(1_100));
                assert_eq!(guests(grid, GuestStage::Running).len(), 2);
            }
            assert!(grid.count(HOST, own, TaskStage::Succeeded) >= 20);
        },
    );
}

#[test]
fn a_guest_keeps_its_cores_under_a_reservation_or_where_suspension_is_off() {
    with_host(
        |host| host.config.suspend_guests = false,
        |grid| {
            host(grid, tasks(4, LONG));
            let own = grid.give(HOST, tasks(1, secs(1)));
            assert!(grid.finish(HOST, own) > LONG / 2);
        },
    );
    with_host(
        |_| (),
        |grid| {
            let reservation = grid.reserve(ORIGIN, (4, &[HOST]), LONG, (Duration::ZERO, None));
            grid.run(secs(2));
            host(grid, SimulatedJob { reservation, ..tasks(4, LONG / 2) });
            grid.give(HOST, tasks(1, secs(1)));
            grid.run(secs(10));
            assert_eq!(grid.observer.suspensions, 0);
        },
    );
}

#[test]
fn an_evicted_task_without_retries_fails_with_the_cause_even_if_the_agent_dies_meanwhile() {
    with_host(
        |_| (),
        |grid| {
            let job = host(grid, SimulatedJob { spooled: true, ..tasks(1, LONG) });
            grid.evict(HOST, ALL);
            grid.run(ms(10));
            grid.kill(HOST);
            grid.boot(HOST);
            assert!(grid.finish(ORIGIN, job) < LONG / 2);
            assert_eq!(*exit(grid, job), Exit::Evicted(EvictionCause::Owner));
            assert_eq!(grid.ran_at(ORIGIN, job), [HOST]);
        },
    );
}

#[test]
fn an_evicted_task_with_retries_stays_away_for_a_while_and_uses_none() {
    with_host(
        |_| (),
        |grid| {
            let job = host(grid, SimulatedJob { retries: 1, ..tasks(1, secs(10)) });
            grid.evict(HOST, ALL);
            grid.run(secs(25));
            assert_eq!(grid.ran_at(ORIGIN, job), [HOST]);
            grid.finish(ORIGIN, job);
            let task = grid.first_task(ORIGIN, job);
            assert_eq!((task.stage(), task.attempts, task.retries_used), (TaskStage::Succeeded, 2, 0));
            assert!(matches!(task.end().unwrap().notes[..], [Note::EvictedEarlier { .. }]));
        },
    );
}

#[test]
fn a_task_that_is_always_evicted_ends_at_last() {
    with_host(
        |_| (),
        |grid| {
            let job = grid.give(ORIGIN, SimulatedJob { retries: 1, ..tasks(1, LONG) });
            while grid.site(ORIGIN).is_unfinished(job) {
                grid.run_until(secs(10), |grid| guests(grid, GuestStage::Running) == [1]).unwrap();
                drain_now(grid, HOST);
                grid.run(secs(1));
                resume(grid, HOST);
            }
            assert_eq!(grid.ran_at(ORIGIN, job).len() as u32, limits::FREE_EVICTIONS + 2);
            assert_eq!(*exit(grid, job), Exit::Evicted(EvictionCause::Drained));
        },
    );
}

#[test]
fn a_task_that_fills_the_guests_disk_share_gets_one_free_rerun_and_ever_longer_pauses() {
    for (retries, runs, pauses) in [(0, 1, 0), (1, 3, 30 + 60)] {
        with_host(
            |_| (),
            |grid| {
                let job = grid.give(ORIGIN, SimulatedJob { retries, fills_disk: true, ..tasks(1, secs(1)) });
                let took = grid.finish(ORIGIN, job);
                assert!((secs(pauses)..secs(pauses + 20)).contains(&took), "{took:?}");
                assert_eq!(*exit(grid, job), Exit::Evicted(EvictionCause::DiskShare));
                let task = grid.first_task(ORIGIN, job);
                assert_eq!((task.stage(), task.retries_used), (TaskStage::Failed, retries));
                assert_eq!(grid.ran_at(ORIGIN, job).len(), runs);
            },
        );
    }
}

#[test]
fn a_task_that_has_not_started_is_given_back_and_needs_no_retry() {
    with_host(
        |host| *host = host.clone().into_cluster(secs(20)),
        |grid| {
            let job = grid.give(ORIGIN, tasks(1, secs(1)));
            grid.run(secs(2));
            assert_eq!(guests(grid, GuestStage::Waiting), [1]);
            grid.evict(HOST, ALL);
            grid.run(secs(20));
            assert_eq!(grid.site(HOST).guests(ALL).count(), 0);
            grid.finish(ORIGIN, job);
            assert_eq!((exit(grid, job), grid.ran_at(ORIGIN, job)), (&Exit::Code(0), vec![HOST]));
        },
    );
}

#[test]
fn a_success_survives_an_eviction_but_not_the_deletion_of_its_files() {
    for clears in [false, true] {
        with_host(
            |_| (),
            |grid| {
                let job = host(grid, SimulatedJob { spooled: true, ..tasks(4, secs(5)) });
                grid.kill(ORIGIN);
                grid.run(secs(5));
                grid.evict(HOST, ALL);
                if clears {
                    grid.clear(HOST, ALL);
                }
                grid.boot(ORIGIN);
                grid.finish(ORIGIN, job);
                assert_eq!(grid.count(ORIGIN, job, TaskStage::Succeeded) < 4, clears);
                run_until_converged(grid);
            },
        );
    }
}

#[test]
fn an_order_to_drain_at_once_reaches_a_site_that_was_away_unless_a_resume_has_followed_it() {
    for resumes in [false, true] {
        with_host(
            |_| (),
            |grid| {
                let job = host(grid, tasks(1, LONG));
                let own = grid.give(HOST, tasks(1, LONG));
                grid.run(secs(1));
                grid.kill(HOST);
                drain_now(grid, ORIGIN);
                if resumes {
                    resume(grid, ORIGIN);
                }
                grid.run(secs(1));
                grid.boot(HOST);
                grid.finish(ORIGIN, job);
                assert_eq!(
                    *exit(grid, job),
                    if resumes { Exit::Code(0) } else { Exit::Evicted(EvictionCause::Drained) }
                );
                grid.finish(HOST, own);
                assert_eq!(grid.count(HOST, own, TaskStage::Succeeded), 1);
            },
        );
    }
}
