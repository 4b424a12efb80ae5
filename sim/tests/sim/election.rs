//! Which site becomes master, and how soon.

use gridlb_sim::checks::{agreed_roles, run_until_converged};
use gridlb_sim::world::{MachineSetup, NetworkConditions};
use gridlb_sim::{ms, secs};
use scheduler::TaskStage;

use crate::scenario::{CheckedWorld, ScenarioSteps, tasks, with_cores, with_sites};

const FIVE_SITES: [u32; 5] = [4; 5];

fn all_follow(grid: &CheckedWorld, sites: &[usize], master: usize) -> bool {
    sites.iter().all(|&at| grid.site(at).roles().master == Some(grid.id(master)))
}

/// Runs for a while, in which no site's term may change.
fn nobody_takes_over(grid: &mut CheckedWorld, sites: &[usize], seconds: u64) {
    let epoch = grid.epoch(sites[0]);
    assert_eq!(grid.run_until(secs(seconds), |grid| sites.iter().any(|&at| grid.epoch(at) != epoch)), None);
}

#[test]
fn the_backup_takes_over_with_the_next_epoch_within_300_ms() {
    with_cores(&FIVE_SITES, |grid| {
        let ((master, backup), epoch) = (grid.pair(), grid.epoch(0));
        grid.kill(master);
        assert_eq!(grid.elect(&grid.all_but(&[master]), ms(300)).0, backup);
        assert_eq!(grid.epoch(backup), epoch + 1);
    });
}

#[test]
fn the_old_master_returns_as_a_member() {
    with_cores(&[1; 3], |grid| {
        let ((master, backup), epoch) = (grid.pair(), grid.epoch(0));
        grid.kill(master);
        let pair = grid.elect(&grid.all_but(&[master]), secs(1));
        grid.boot(master);
        grid.run(secs(5));
        assert_eq!((grid.pair(), pair.0, grid.epoch(master)), (pair, backup, epoch + 1));
    });
}

#[test]
fn a_dead_backup_is_replaced_and_the_master_stays() {
    with_cores(&FIVE_SITES, |grid| {
        let ((master, backup), epoch) = (grid.pair(), grid.epoch(0));
        grid.kill(backup);
        assert_eq!(grid.elect(&grid.all_but(&[backup]), secs(1)).0, master);
        assert_eq!(grid.epoch(master), epoch);
    });
}

#[test]
fn with_both_dead_the_rest_have_a_new_pair_within_3_s() {
    with_cores(&FIVE_SITES, |grid| {
        let (master, backup) = grid.pair();
        grid.kill(master);
        grid.kill(backup);
        grid.elect(&grid.all_but(&[master, backup]), secs(3));
    });
}

#[test]
fn either_of_two_sites_survives_the_other() {
    for dead in [0, 1] {
        with_cores(&[1, 1], |grid| {
            let survivor = 1 - dead;
            grid.kill(dead);
            grid.run(secs(1));
            assert_eq!(agreed_roles(grid, &[survivor]), Some((survivor, None)));
            let job = grid.give(survivor, tasks(2, secs(1)));
            grid.finish(survivor, job);
        });
    }
}

#[test]
fn a_silent_link_between_master_and_backup_is_vetoed() {
    with_cores(&FIVE_SITES, |grid| {
        let (master, backup) = grid.pair();
        grid.cut(master, backup);
        grid.cut(backup, master);
        nobody_takes_over(grid, &grid.all_but(&[]), 30);
        assert_eq!(grid.elect(&grid.all_but(&[backup]), secs(1)).0, master);
    });
}

#[test]
fn a_starved_backup_changes_nothing() {
    with_cores(&[4, 4], |grid| {
        let (master, backup) = grid.pair();
        for stall in [100, 200, 300, 1_000, 5_000] {
            grid.pause(backup, ms(stall));
            nobody_takes_over(grid, &[master, backup], 7);
        }
        assert_eq!(grid.pair(), (master, backup));
    });
}

#[test]
fn a_paused_master_steps_down_and_nobody_follows_it() {
    with_cores(&FIVE_SITES, |grid| {
        let (master, backup) = grid.pair();
        let rest = grid.all_but(&[master]);
        grid.pause(master, secs(2));
        grid.elect(&rest, secs(1));
        assert_eq!(grid.run_until(secs(5), |grid| !all_follow(grid, &rest, backup)), None);
        assert_eq!(grid.pair().0, backup);
    });
}

#[test]
fn the_role_can_go_from_one_site_to_another_and_back() {
    with_cores(&[4, 4], |grid| {
        let ((a, b), epoch) = (grid.pair(), grid.epoch(0));
        for (from, to) in [(a, b), (b, a)] {
            grid.kill(from);
            grid.run(secs(1));
            grid.boot(from);
            assert_eq!(grid.elect(&[a, b], secs(2)), (to, from));
            grid.run(secs(1));
        }
        assert_eq!(grid.epoch(a), epoch + 2);
    });
}

#[test]
fn a_site_that_led_itself_unseats_nobody_when_it_returns() {
    with_cores(&FIVE_SITES, |grid| {
        let (master, backup) = grid.pair();
        let loner = grid.all_but(&[master, backup])[0];
        grid.partition(&[loner]);
        grid.run(secs(15));
        assert!(all_follow(grid, &[loner], loner) && grid.epoch(loner) > grid.epoch(master));
        grid.restore_network();
        nobody_takes_over(grid, &grid.all_but(&[loner]), 5);
        assert_eq!(grid.pair(), (master, backup));
    });
}

#[test]
fn each_side_of_a_partition_has_a_master_and_one_is_left_within_5_s_of_healing() {
    for length in [5, 12, 60] {
        with_cores(&FIVE_SITES, |grid| {
            grid.partition(&[0, 1]);
            grid.run(secs(length));
            assert!(agreed_roles(grid, &[0, 1]).is_some() && agreed_roles(grid, &[2, 3, 4]).is_some());
            grid.restore_network();
            grid.elect(&grid.all_but(&[]), secs(5));
        });
    }
}

#[test]
fn a_planned_stop_hands_over_within_50_ms() {
    with_cores(&FIVE_SITES, |grid| {
        let (master, backup) = grid.pair();
        grid.stop(master);
        assert_eq!(grid.elect(&grid.all_but(&[master]), ms(50)).0, backup);
    });
}

#[test]
fn a_lossy_wide_area_link_brings_no_false_takeover_and_failover_takes_ten_round_trips() {
    let far =
        NetworkConditions { latency: ms(45), jitter: ms(10), loss: 0.02, ..NetworkConditions::default() };
    with_sites(FIVE_SITES.map(MachineSetup::cores).into(), far, |grid| {
        nobody_takes_over(grid, &grid.all_but(&[]), 600);
        let (master, backup) = grid.elect(&grid.all_but(&[]), secs(1));
        let rest = grid.all_but(&[master]);
        grid.kill(master);
        assert!(grid.run_until(secs(1), |grid| all_follow(grid, &rest, backup)).is_some());
    });
}

#[test]
fn jumps_of_the_wall_clock_move_no_role_and_no_job() {
    with_cores(&FIVE_SITES, |grid| {
        let pair = grid.pair();
        let job = grid.give(0, tasks(40, secs(3)));
        for (at, days) in [(pair.0, 400), (pair.1, -400), (0, -1), (4, 1), (pair.0, 0)] {
            grid.set_wall_error(at, days * 86_400_000);
            nobody_takes_over(grid, &grid.all_but(&[]), 1);
        }
        run_until_converged(grid);
        assert_eq!((grid.pair(), grid.count(0, job, TaskStage::Succeeded)), (pair, 40));
    });
}
