//! Master and backup, through each way of losing them.
//!
//! Who gets a role depends on who answers in time, so that is asserted in `sim/tests/sim/election.rs`.

use crate::harness::Grid;

#[test]
fn a_survivor_takes_over_and_the_old_master_returns_to_follow() {
    let mut grid = Grid::of(&[1, 1, 1]);
    let epoch = grid[0].status().epoch;
    let (master, _) = grid.settle();
    grid[master].kill();
    let (successor, _) = grid.settle();
    assert!(successor != master && grid[successor].status().epoch > epoch);
    grid[master].start();
    assert_ne!(grid.settle().0, master);
}

#[test]
fn a_dead_backup_is_replaced() {
    let mut grid = Grid::of(&[1, 1, 1]);
    let dead = grid.settle().1.unwrap();
    grid[dead].kill();
    let (master, backup) = grid.settle();
    assert_eq!(backup, Some(3 - master - dead));
}

#[test]
fn with_both_gone_the_rest_elect_a_new_pair() {
    let mut grid = Grid::of(&[1, 1, 1, 1]);
    let epoch = grid[0].status().epoch;
    let (master, backup) = grid.settle();
    grid[master].kill();
    grid[backup.unwrap()].kill();
    let (successor, _) = grid.settle();
    assert!(grid[successor].status().epoch > epoch);
}

#[test]
fn either_of_two_sites_carries_on_alone() {
    let mut grid = Grid::of(&[1, 1]);
    for kills_master in [true, true, false] {
        let (master, _) = grid.settle();
        let (dead, survivor) = if kills_master { (master, 1 - master) } else { (1 - master, master) };
        grid[dead].kill();
        assert_eq!(grid.settle(), (survivor, None));
        assert_eq!(grid[survivor].ok(&["run", "--", "echo", "alone"]), "alone\n");
        grid[dead].start();
    }
    assert!(grid.settle().1.is_some());
}

#[test]
fn a_frozen_master_steps_down_when_it_wakes() {
    let mut grid = Grid::of(&[1, 1, 1]);
    let (master, _) = grid.settle();
    grid[master].freeze();
    grid.settle();
    grid[master].thaw();
    assert_ne!(grid.settle().0, master);
}

#[test]
fn a_master_that_is_told_to_stop_leaves_the_role_to_its_backup() {
    let mut grid = Grid::of(&[1, 1]);
    let (master, backup) = grid.settle();
    grid[master].stop();
    assert_eq!(Some(grid.settle().0), backup);
}

#[test]
fn a_site_that_returns_at_a_new_address_is_still_itself() {
    let mut grid = Grid::of(&[0, 1]);
    grid[1].kill();
    grid[1].options.extend(["--listen".into(), "127.0.0.2:0".into()]);
    grid[1].start();
    grid.settle();
    assert_eq!(grid[0].ok(&["run", "--", "sh", "-c", "echo $GRIDLB_SITE"]), "b\n");
    assert!(grid[0].status().sites[1].addresses[0].starts_with("127.0.0.2:"));
}
