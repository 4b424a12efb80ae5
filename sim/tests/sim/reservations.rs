//! Reservations, at one site and across several.

use common::{JobNo, Period};
use gridlb_sim::checks::run_until_converged;
use gridlb_sim::world::{MachineSetup, NetworkConditions, SimulatedJob};
use gridlb_sim::{ms, secs};
use scheduler::{ReservationPhase, ReservationRefusal, TaskStage};

use crate::scenario::{CheckedWorld, ScenarioSteps, pinned, tasks, with_cores, with_sites};

fn state(grid: &CheckedWorld, at: usize, number: JobNo) -> Option<ReservationPhase> {
    grid.site(at).reservation(number).map(|row| row.state.clone())
}

/// Asks site 0 for a reservation that lasts a minute.
fn reserve(
    grid: &mut CheckedWorld,
    seats: (u32, &[usize]),
    from: u64,
    by: Option<u64>,
) -> (JobNo, Result<Period, ReservationRefusal>) {
    let number = grid.reserve(0, seats, secs(60), (secs(from), by.map(secs))).unwrap();
    grid.run_until(secs(20), |grid| {
        matches!(state(grid, 0, number), Some(ReservationPhase::Confirmed | ReservationPhase::Withdrawn(_)))
    });
    match state(grid, 0, number) {
        Some(ReservationPhase::Withdrawn(refusal)) => (number, Err(refusal)),
        _ => (number, Ok(grid.site(0).reservation(number).unwrap().period)),
    }
}

fn holders(grid: &CheckedWorld) -> Vec<usize> {
    grid.all_but(&[]).into_iter().filter(|&at| grid.site(at).holds().count() > 0).collect()
}

#[test]
fn reserved_cores_are_free_on_time_and_other_jobs_run_up_to_then_and_on_after() {
    let mut willing = MachineSetup::cores(2);
    willing.config.others_may_suspend = true;
    with_sites(vec![MachineSetup::cores(2), willing], NetworkConditions::default(), |grid| {
        let (number, period) = reserve(grid, (2, &[0, 1]), 30, Some(90));
        let others = [0, 1].map(|at| grid.give(at, SimulatedJob { tasks: 2, ..pinned(at, secs(40)) }));
        let job = grid.give(0, SimulatedJob { reservation: Some(number), ..tasks(4, secs(10)) });
        grid.run(period.unwrap().start - grid.clocks(0).wall - ms(10));
        assert_eq!((grid.ran_at(0, job).len(), grid.observer.suspensions), (0, 4));
        grid.run(ms(100));
        assert_eq!(grid.ran_at(0, job).len(), 4);

        grid.run(secs(59));
        assert_eq!(grid.site(1).suspended(others[1], None), 2);
        assert!(grid.finish(0, others[0]) < secs(12));
        grid.finish(1, others[1]);
        assert_eq!(grid.count(1, others[1], TaskStage::Succeeded), 2);
    });
}

#[test]
fn another_sites_reservation_suspends_guests_and_gets_the_owners_cores_as_its_tasks_end() {
    let mut host = MachineSetup::cores(2);
    // Otherwise the owner's second task would have the guest's core before the reservation begins.
    host.config.suspend_guests = false;
    with_sites(vec![MachineSetup::cores(0), host], NetworkConditions::default(), |grid| {
        let (number, period) = reserve(grid, (2, &[1]), 30, Some(90));
        let guest = grid.give(0, pinned(1, secs(40)));
        grid.run(secs(1));
        let own = grid.give(1, SimulatedJob { tasks: 2, ..pinned(1, secs(40)) });
        let job = grid.give(0, SimulatedJob { reservation: Some(number), ..tasks(2, secs(30)) });
        grid.run(period.unwrap().start - grid.clocks(0).wall + secs(1));
        assert_eq!((grid.site(0).suspended(guest, None), grid.ran_at(0, job).len()), (1, 1));

        grid.run(secs(20));
        assert_eq!((grid.count(1, own, TaskStage::Succeeded), grid.ran_at(1, own).len()), (1, 1));
        assert_eq!((grid.ran_at(0, job).len(), grid.observer.suspensions), (2, 1));
    });
}

#[test]
fn another_sites_reservation_does_not_get_cores_by_way_of_the_owners_reservation() {
    with_cores(&[0, 2], |grid| {
        let own = grid.give(1, SimulatedJob { tasks: 2, ..pinned(1, secs(100)) });
        grid.run(secs(1));
        grid.reserve(1, (1, &[1]), secs(60), (secs(0), None));
        let (number, _) = reserve(grid, (1, &[1]), 0, None);
        let job = grid.give(0, SimulatedJob { reservation: Some(number), ..tasks(1, secs(30)) });
        grid.run(secs(20));
        assert_eq!((grid.site(1).suspended(own, None), grid.ran_at(0, job).len()), (1, 0));
    });
}

#[test]
fn a_reservations_jobs_take_only_its_cores_and_those_left_over_run_afterwards() {
    with_cores(&[0, 4], |grid| {
        let (number, _) = reserve(grid, (1, &[1]), 0, None);
        let job = grid.give(0, SimulatedJob { reservation: Some(number), ..tasks(5, secs(25)) });
        grid.run(secs(55));
        assert_eq!(grid.ran_at(0, job).len(), 3);
        grid.run(secs(7));
        assert_eq!(grid.ran_at(0, job).len(), 5);
        assert_eq!(
            grid.submit(0, SimulatedJob { reservation: Some(number), ..SimulatedJob::default() }),
            None
        );
    });
}

#[test]
fn a_refusal_leaves_nothing_held_and_offers_the_earliest_start() {
    with_cores(&[4, 4, 4], |grid| {
        let taken = reserve(grid, (3, &[2]), 100, Some(160)).1.unwrap();
        assert_eq!(
            reserve(grid, (2, &[0, 1, 2]), 90, Some(200)).1,
            Err(ReservationRefusal::NoRoom(Some(taken.end)))
        );
        assert!(matches!(reserve(grid, (5, &[0, 1]), 0, None).1, Err(ReservationRefusal::Unable(..))));
        assert_eq!(holders(grid), [2]);
        assert_eq!(
            reserve(grid, (2, &[0, 1, 2]), 90, Some(400)).1.map(|period| period.meet(taken)),
            Ok(None)
        );
    });
}

#[test]
fn of_two_askers_that_want_the_same_cores_at_once_at_most_one_gets_them() {
    with_cores(&[2, 2, 2], |grid| {
        let numbers =
            [0, 1].map(|at| grid.reserve(at, (2, &[at, 2]), secs(60), (secs(100), Some(secs(160)))).unwrap());
        run_until_converged(grid);
        let winners: Vec<_> =
            (0..2).filter(|&at| state(grid, at, numbers[at]) == Some(ReservationPhase::Confirmed)).collect();
        assert_eq!(holders(grid), [winners[0], 2]);
    });
}

#[test]
fn it_is_held_at_all_sites_or_none_whoever_dies_at_whatever_step() {
    for victim in 0..3 {
        for step in 0..6 {
            with_cores(&[2, 2, 2], |grid| {
                grid.kill_after_effects(victim, step, secs(2));
                let number = grid.reserve(1, (1, &[0, 1, 2]), secs(60), (secs(3_600), None)).unwrap();
                grid.run(secs(5));
                grid.heal();
                run_until_converged(grid);
                let is_confirmed = state(grid, 1, number) == Some(ReservationPhase::Confirmed);
                assert_eq!(holders(grid).len(), if is_confirmed { 3 } else { 0 });
                assert!(is_confirmed || victim == 1, "only the asker's death stops it");
            });
        }
    }
}

#[test]
fn a_site_that_agreed_keeps_its_hold_while_the_asker_is_gone() {
    with_cores(&[2, 2], |grid| {
        grid.reserve(0, (1, &[1]), secs(60), (secs(3_600), None));
        grid.run_until(secs(1), |grid| holders(grid) == [1]);
        grid.kill(0);
        grid.run(secs(100));
        assert_eq!(grid.site(1).holds().count(), 1);
        grid.boot(0);
        run_until_converged(grid);
        assert!(holders(grid).is_empty());
    });
}

#[test]
fn a_site_whose_clock_is_off_is_refused_and_an_owner_can_cancel() {
    with_cores(&[2, 2, 2], |grid| {
        grid.set_wall_error(2, 6_000);
        assert!(
            matches!(reserve(grid, (1, &[1, 2]), 100, None).1, Err(ReservationRefusal::Unable(_, cause)) if cause.to_string().contains("clock"))
        );
        let (number, _) = reserve(grid, (1, &[0, 1]), 100, None);
        let asker = grid.id(0);
        grid.call(1, |site, now| site.cancel_reservation(now, asker, number));
        run_until_converged(grid);
        assert!(holders(grid).is_empty());
    });
}
