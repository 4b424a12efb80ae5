//! Where jobs run, and what becomes of those that move.

use common::message::{BalanceMessage, HandoffMessage, Message};
use gridlb_sim::checks::{agreed_roles, run_until_converged};
use gridlb_sim::world::{MachineSetup, NetworkConditions, RollbackEvidence, SimulatedJob};
use gridlb_sim::{ms, secs};
use scheduler::{Event, TaskPhase, TaskStage, WaitReason};

use crate::scenario::{CheckedWorld, ScenarioSteps, pinned, tasks, with_cores, with_sites};

fn reports(grid: &CheckedWorld, at: usize) -> u64 {
    grid.site(at).counters().load_reports_sent
}

#[test]
fn an_idle_grid_sends_no_report_and_five_points_are_not_enough_for_one() {
    with_cores(&[4, 4, 100], |grid| {
        let sent = |grid: &CheckedWorld| [0, 1, 2].map(|at| reports(grid, at));
        let before = sent(grid);
        grid.run(secs(60));
        grid.tell(2, Event::Background(common::BackgroundLoad::steady(5_000)));
        grid.run(secs(5));
        assert_eq!(sent(grid), before);
        grid.tell(2, Event::Background(common::BackgroundLoad::steady(6_000)));
        grid.run(secs(5));
        assert_eq!(reports(grid, 2), before[2] + 1);
    });
}

#[test]
fn a_flood_spreads_over_all_sites_in_near_ideal_time_though_the_master_dies() {
    with_cores(&[4; 5], |grid| {
        let (master, backup) = grid.pair();
        let home = grid.all_but(&[master, backup])[0];
        let job = grid.give(home, tasks(200, secs(1)));
        grid.run(secs(4));
        grid.kill(master);
        grid.boot_after(master, ms(500));
        assert!(secs(4) + grid.finish(home, job) < ms(12_500));
        assert_eq!((grid.count(home, job, TaskStage::Succeeded), grid.ran_at(home, job).len()), (200, 200));
    });
}

#[test]
fn a_job_stays_at_home_until_some_site_can_start_it() {
    with_cores(&[1, 1, 1], |grid| {
        for (at, seconds) in [(0, 30), (1, 20), (2, 5)] {
            grid.give(at, pinned(at, secs(seconds)));
        }
        let job = grid.give(0, tasks(1, secs(1)));
        grid.run(secs(4));
        assert!(grid.site(0).why_waiting(job).is_some());
        assert!(grid.finish(0, job) < ms(2_100));
        assert_eq!(grid.ran_at(0, job), [2]);
    });
}

#[test]
fn a_job_wider_than_its_idle_home_goes_where_it_fits() {
    with_cores(&[2, 4, 8], |grid| {
        let job = grid.give(0, SimulatedJob { cores: 8, ..SimulatedJob::default() });
        grid.finish(0, job);
        assert_eq!(grid.ran_at(0, job), [2]);
        assert_eq!(grid.submit(0, SimulatedJob { cores: 9, ..SimulatedJob::default() }), None);
    });
}

#[test]
fn a_site_behind_nat_sends_and_takes_jobs_and_holds_no_role() {
    let mut sites = vec![MachineSetup::cores(1); 3];
    sites.push(MachineSetup { nat: true, ..MachineSetup::cores(1) });
    // With one neighbour each, most connections idle out and have to be asked for.
    sites.iter_mut().for_each(|site| site.config.neighbours = vec!["s0".parse().unwrap()]);
    with_sites(sites, NetworkConditions::default(), |grid| {
        for other in 0..3 {
            for (from, to) in [(other, 3), (3, other)] {
                grid.run(secs(15));
                let job = grid.give(from, pinned(to, secs(1)));
                assert!(grid.finish(from, job) < secs(2));
            }
        }
        let (master, backup) = grid.pair();
        grid.kill(master);
        grid.kill(backup);
        grid.run(secs(15));
        let rest = grid.all_but(&[master, backup]);
        assert_eq!(agreed_roles(grid, &rest), Some((rest[0], None)));
    });
}

#[test]
fn a_cancel_that_overtakes_its_offer_is_recorded_as_a_refusal() {
    with_cores(&[1, 1], |grid| {
        grid.intercept(|message| matches!(message, Message::Handoff(HandoffMessage::Offer(_))));
        let job = grid.give(0, pinned(1, secs(1)));
        grid.run(ms(100));
        let (from, to, offer) = grid.take_intercepted().remove(0);
        grid.cancel(0, job, None);
        grid.finish(0, job);

        grid.kill(1);
        grid.boot(1);
        run_until_converged(grid);
        grid.deliver(from, to, offer);
        run_until_converged(grid);
        assert_eq!((grid.count(0, job, TaskStage::Cancelled), grid.ran_at(0, job)), (1, vec![]));
    });
}

#[test]
fn an_unanswered_offer_is_never_taken_back() {
    with_cores(&[1, 1], |grid| {
        grid.intercept(|message| {
            matches!(message, Message::Handoff(HandoffMessage::Answer { .. } | HandoffMessage::Update(..)))
        });
        let job = grid.give(0, tasks(2, secs(1)));
        grid.run(ms(100));
        grid.partition(&[1]);
        grid.take_intercepted();
        grid.kill(0);
        grid.boot(0);
        grid.run(secs(3_600));
        assert_eq!(grid.site(0).out_of_reach(job).count(), 1);
        grid.restore_network();
        grid.finish(0, job);
        assert_eq!((grid.count(0, job, TaskStage::Succeeded), grid.ran_at(0, job).len()), (2, 2));
    });
}

#[test]
fn a_lost_announcement_of_room_is_made_again() {
    with_cores(&[0, 1], |grid| {
        grid.intercept(|message| matches!(message, Message::Balance(BalanceMessage::Room { .. })));
        let job = grid.give(0, tasks(1, secs(1)));
        grid.run(ms(100));
        assert!(!grid.take_intercepted().is_empty());
        grid.close_connection(0, 1);
        assert!(grid.finish(0, job) < secs(3));
    });
}

#[test]
fn a_lost_introduction_is_made_again() {
    let mut sites =
        vec![MachineSetup::cores(0), MachineSetup::cores(0), MachineSetup::cores(0), MachineSetup::cores(1)];
    sites.iter_mut().for_each(|site| site.config.neighbours = vec!["s0".parse().unwrap()]);
    with_sites(sites, NetworkConditions::default(), |grid| {
        grid.intercept(|message| matches!(message, Message::Balance(BalanceMessage::Introduce { .. })));
        let job = grid.give(1, tasks(1, secs(1)));
        grid.run(secs(1));
        assert!(!grid.take_intercepted().is_empty());
        assert!(grid.finish(1, job) < secs(3));
    });
}

#[test]
fn a_saturated_grid_renews_its_requests_about_once_a_minute() {
    with_cores(&[1; 4], |grid| {
        let jobs = [0, 1, 2, 3].map(|at| grid.give(at, tasks(3, secs(1_000))));
        grid.run(secs(70));
        grid.intercept(|message| matches!(message, Message::Balance(_)));
        grid.run(secs(130));
        // The master's own request crosses no wire.
        assert_eq!(grid.take_intercepted().len(), 2 * (jobs.len() - 1));
    });
}

#[test]
fn a_late_withdrawal_does_not_undo_a_new_introduction() {
    let mut sites =
        vec![MachineSetup::cores(0), MachineSetup::cores(0), MachineSetup::cores(0), MachineSetup::cores(1)];
    sites.iter_mut().for_each(|site| site.config.neighbours = vec!["s0".parse().unwrap()]);
    with_sites(sites, NetworkConditions::default(), |grid| {
        let (master, backup) = grid.pair();
        let home = grid.all_but(&[master, backup])[0];
        grid.intercept(
            |message| matches!(message, Message::Balance(BalanceMessage::Want { task_sizes, .. }) if task_sizes.is_empty()),
        );
        let first = grid.give(home, SimulatedJob::default());
        grid.finish(home, first);

        grid.intercept(|message| matches!(message, Message::Balance(BalanceMessage::Room { .. })));
        let second = grid.give(home, SimulatedJob::default());
        grid.run(secs(1));
        for (from, to, message) in grid.take_intercepted() {
            if from == home {
                grid.deliver(from, to, message);
            }
        }
        grid.close_connection(home, 3);
        assert!(grid.finish(home, second) < secs(3));
    });
}

#[test]
fn after_lost_after_a_retry_starts_and_the_first_result_stands() {
    // The first attempt ends after 20 s. If it has not when its site returns, it is cancelled.
    for (absence, attempt, site) in [(25, 1, 1), (15, 2, 0)] {
        let mut sites = vec![MachineSetup::cores(1); 2];
        sites[0].config.lost_after = secs(10);
        with_sites(sites, NetworkConditions::default(), |grid| {
            grid.give(0, pinned(0, secs(2)));
            let job = grid.give(0, SimulatedJob { retries: 1, ..tasks(1, secs(20)) });
            grid.run(secs(1));
            grid.partition(&[1]);
            grid.run(secs(9));
            assert_eq!(grid.ran_at(0, job), [1]);
            grid.run(secs(absence - 10));
            assert_eq!(grid.ran_at(0, job), [1, 0]);

            grid.restore_network();
            grid.finish(0, job);
            let TaskPhase::Ended(end) = grid.first_task(0, job).phase() else { panic!("the task has ended") };
            assert_eq!(end.attempt, Some((attempt, grid.id(site))));
            grid.run(ms(200));
            assert!(grid.machines().iter().all(|machine| machine.keeper.remembered().count() == 0));
        });
    }
}

#[test]
fn a_guest_that_cannot_start_is_given_back_and_stays_at_home() {
    let sites = vec![
        MachineSetup::cores(1),
        MachineSetup { start_failure_rate: 1.0, ..MachineSetup::cores(1) },
        MachineSetup::cores(1),
    ];
    with_sites(sites, NetworkConditions::default(), |grid| {
        grid.give(0, pinned(0, secs(10)));
        grid.give(2, pinned(2, secs(2)));
        let job = grid.give(0, tasks(1, secs(1)));
        grid.finish(0, job);
        assert_eq!(grid.site(1).counters().jobs_received, 1);
        assert_eq!((grid.ran_at(0, job), grid.first_task(0, job).attempts), (vec![0], 1));
    });
}

#[test]
fn a_site_that_fails_every_guest_is_shunned() {
    let sites = vec![MachineSetup::cores(1), MachineSetup { fails_guests: 1.0, ..MachineSetup::cores(1) }];
    with_sites(sites, NetworkConditions::default(), |grid| {
        let job = grid.give(0, tasks(100, ms(200)));
        grid.finish(0, job);
        assert!((1..=6).contains(&grid.count(0, job, TaskStage::Failed)));
    });
}

#[test]
fn old_news_of_a_start_does_not_hide_that_its_site_has_forgotten_the_task() {
    with_cores(&[0, 1], |grid| {
        let copy = grid.machines()[1].disk.clone().unwrap();
        grid.intercept(|message| {
            matches!(message, Message::Handoff(HandoffMessage::Answer { .. } | HandoffMessage::Update(..)))
        });
        let job = grid.give(0, tasks(1, secs(10)));
        grid.run(secs(1));
        grid.restore(1, copy, RollbackEvidence::Counter);
        grid.boot(1);
        grid.run(secs(5));
        for (from, to, message) in grid.take_intercepted() {
            if matches!(message, Message::Handoff(HandoffMessage::Update(..))) {
                grid.deliver(from, to, message);
            }
        }
        grid.finish(0, job);
        assert_eq!(grid.count(0, job, TaskStage::Lost), 1);
    });
}

#[test]
fn a_site_restored_from_an_old_copy_holds_its_jobs_and_skips_numbers() {
    for evidence in [RollbackEvidence::Counter, RollbackEvidence::Copied, RollbackEvidence::Peers] {
        with_cores(&[1, 0], |grid| {
            let job = grid.give(0, tasks(3, secs(1)));
            grid.run(ms(500));
            let copy = grid.machines()[0].disk.clone().unwrap();
            let forgotten = grid.give(0, tasks(1, secs(1)));
            run_until_converged(grid);

            grid.restore(0, copy, evidence);
            grid.boot(0);
            grid.run(secs(30));
            assert_eq!(
                (grid.site(0).why_waiting(job), grid.ran_at(0, job).len()),
                (Some(WaitReason::Quarantined), 3)
            );
            assert!(grid.give(0, SimulatedJob::default()) > forgotten);
            grid.retry(0, job, None);
            grid.run(secs(30));
            assert_eq!(grid.count(0, job, TaskStage::Succeeded), 3);
        });
    }
}

#[test]
fn guests_that_queue_behind_a_long_task_are_given_back_and_run_elsewhere() {
    with_cores(&[0, 1, 1], |grid| {
        // The estimate has them taken in batches, once the first has succeeded.
        let stalling = SimulatedJob { estimate: Some(ms(1)), stalls_after: 50, ..tasks(70, ms(1)) };
        let job = grid.give(0, stalling);
        let took = grid.finish(0, job);
        assert_eq!(grid.count(0, job, TaskStage::Succeeded), 70);
        assert!(took < secs(125), "20 tasks of 10 s took {took:?} on two cores");
    });
}

#[test]
fn a_restarted_site_gives_back_what_it_took_ahead_and_so_starts_no_held_task() {
    with_cores(&[0, 1], |grid| {
        let job = grid.give(0, tasks(1_000, ms(10)));
        grid.run_until(secs(10), |grid| grid.ran_at(0, job).len() > 50).expect("tasks flow");
        grid.kill(1);
        grid.call(0, |site, now| site.set_held(now, job, true));
        let started = grid.ran_at(0, job).len();
        grid.boot_after(1, secs(5));
        grid.run(secs(20));
        assert_eq!(grid.ran_at(0, job).len(), started);
        grid.call(0, |site, now| site.set_held(now, job, false));
        grid.finish(0, job);
        assert_eq!(grid.ran_at(0, job).len(), 1_000);
    });
}
