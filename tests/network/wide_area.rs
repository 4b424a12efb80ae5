//! A round trip of 100 ms, with jitter and 2% loss.

use std::time::Instant;

use api::{Role, State};

use crate::array_job::Flood;
use crate::bridged_grid::{Link, Network, ipv4};
use crate::harness::{Grid, until};

const OUTPUT_LINES: usize = 2_000_000;

/// A link or a master that stalls for half a second is rightly given up on, so takeovers are only counted here.
/// `sim/tests/sim/election.rs` asserts that loss and jitter alone bring none.
fn count_takeovers(grid: &Grid, during: impl FnOnce()) {
    let epoch = || grid[grid.settle().0].status().epoch;
    let before = epoch();
    during();
    println!("takeovers meanwhile: {}", epoch().abs_diff(before));
}

#[test]
fn jobs_flow_over_a_slow_lossy_link() {
    let network = Network::of(3, Link::Wide);
    let ping = network.hosts[0].run(&["busybox", "ping", "-q", "-c", "20", "-i", "0.1", &ipv4(1)]);
    let summary = ping.lines().last().unwrap();
    println!("{summary}");
    let least: f64 = summary.split(['=', '/']).nth(3).unwrap().trim().parse().unwrap();
    assert!(least > 70.0, "the link is not delayed");

    count_takeovers(&network.grid, || Flood::hold(&network.grid, 2).finish(&network.grid));
}

/// With no third site to veto a takeover, all rests on the heartbeats that share the link with the output.
#[test]
fn large_output_comes_home_between_master_and_backup() {
    let network = Network::of(2, Link::Wide);
    let grid = &network.grid;
    let expected: String = (1..=OUTPUT_LINES).map(|line| format!("{line}\n")).collect();
    count_takeovers(grid, || {
        for (origin, receiver) in [(0, 1), (1, 0)] {
            let (origin, start) = (&grid[origin], Instant::now());
            let id = origin.submit(&["--site", &grid[receiver].name], &format!("seq {OUTPUT_LINES}"));
            origin.until_state(&id, State::Succeeded);
            assert!(origin.ok(&["logs", &id]) == expected, "the output changed on its way");
            println!("{} MB of output came home in {:.1?}", expected.len() / 1_000_000, start.elapsed());
        }
    });
}

#[test]
fn the_backup_takes_over_from_a_dead_master_and_jobs_go_on() {
    let mut network = Network::of(3, Link::Wide);
    let grid = &mut network.grid;
    let (mut led, mut followed) = (Vec::new(), Vec::new());
    for _ in 0..crate::rounds() {
        let (master, backup) = grid.settle();
        let (backup, member) = (backup.unwrap(), 3 - master - backup.unwrap());
        let flood = Flood::hold(grid, member);
        let start = Instant::now();
        grid[master].kill();
        until("a survivor leads", || {
            [backup, member].iter().any(|&at| grid[at].status().role == Role::Master)
        });
        led.push(start.elapsed());
        until("the other follows", || {
            let [one, other] = [backup, member].map(|at| grid[at].status().master);
            one.is_some() && one == other
        });
        followed.push(start.elapsed());
        flood.release();
        grid[master].start();
        flood.finish(grid);
    }
    crate::report("from the kill to a new master", led);
    crate::report("from the kill until all follow it", followed);
}
