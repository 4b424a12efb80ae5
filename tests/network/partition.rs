//! A grid that is cut in two while it works, and then healed.

use std::time::{Duration, Instant};

use api::Role;

use crate::array_job::Flood;
use crate::bridged_grid::{Link, Network};
use crate::harness::{Grid, until};

/// Longer than a silent connection lives, so the sites must dial each other again.
const LONG: Duration = Duration::from_secs(12);

/// Whether just one of these sites leads, and all of them follow it.
fn one_master(grid: &Grid, sites: &[usize]) -> bool {
    let views: Vec<_> = sites.iter().map(|&at| grid[at].status()).collect();
    views.iter().filter(|view| view.role == Role::Master).count() == 1
        && views.iter().all(|view| view.master == views[0].master)
}

fn split_and_heal(link: Link, what: &str) {
    let network = Network::of(5, link);
    let (grid, all) = (&network.grid, [0, 1, 2, 3, 4]);
    let mut times = Vec::new();
    for round in 0..crate::rounds() {
        let (master, backup) = grid.settle();
        let members: Vec<_> = all.into_iter().filter(|&at| at != master && Some(at) != backup).collect();
        // The rest must take over in one round, and elect in the next.
        let cut = [master, if round % 2 == 0 { members[0] } else { backup.unwrap() }];
        let rest: Vec<_> = all.into_iter().filter(|at| !cut.contains(at)).collect();
        let flood = Flood::hold(grid, members[1]);

        network.partition(&cut);
        until("each side has a master", || one_master(grid, &cut) && one_master(grid, &rest));
        flood.release();
        if round % 4 == 1 || round % 4 == 2 {
            std::thread::sleep(LONG);
        }
        let start = Instant::now();
        network.heal();
        until("one master is left", || one_master(grid, &all));
        times.push(start.elapsed());
        flood.finish(grid);
    }
    crate::report(what, times);
}

#[test]
fn a_partition_heals_to_one_master_and_each_task_runs_once() {
    split_and_heal(Link::Local, "from healing to one master");
}

#[test]
fn a_partition_of_a_wide_area_grid_heals_too() {
    split_and_heal(Link::Wide, "from healing to one master, over wide links");
}
