//! A round trip of 100 ms, with jitter and 2% loss.

use std::time::{Duration, Instant};

use api::{Role, State};

use crate::harness::{Grid, until};
use crate::network::{Link, Network, ipv4};
use crate::work::Flood;

const QUIET: Duration = Duration::from_secs(20);
const OUTPUT_LINES: usize = 2_000_000;

/// Reads the logs, because a takeover that nobody follows is over before a poll could see it.
fn assert_no_takeover(grid: &Grid, during: impl FnOnce()) {
    let master = grid.settle().0;
    let marks: Vec<_> = grid.sites.iter().map(|site| site.log().len()).collect();
    let epoch = grid[master].status().epoch;
    during();
    for (at, site) in grid.sites.iter().enumerate() {
        let claim = format!(": master {},", site.name);
        assert_eq!(at == master, site.status().role == Role::Master);
        if at == master {
            assert!(site.log().contains(&claim), "the log no longer shows roles in this form");
        } else {
            assert!(!site.log()[marks[at]..].contains(&claim), "{} took over", site.name);
        }
    }
    assert_eq!(grid[master].status().epoch, epoch);
}

#[test]
fn a_slow_lossy_link_brings_no_takeover_and_jobs_flow() {
    let network = Network::of(3, Link::Wide);
    let ping = network.hosts[0].run(&["busybox", "ping", "-q", "-c", "20", "-i", "0.1", &ipv4(1)]);
    let summary = ping.lines().last().unwrap();
    println!("{summary}");
    let least: f64 = summary.split(['=', '/']).nth(3).unwrap().trim().parse().unwrap();
    assert!(least > 70.0, "the link is not delayed");

    assert_no_takeover(&network.grid, || {
        std::thread::sleep(QUIET);
        Flood::hold(&network.grid, 2).finish(&network.grid);
    });
}

/// With no third site to veto a takeover, all rests on the heartbeats that share the link with the output.
#[test]
fn large_output_between_master_and_backup_brings_no_takeover() {
    let network = Network::of(2, Link::Wide);
    let grid = &network.grid;
    let expected: String = (1..=OUTPUT_LINES).map(|line| format!("{line}\n")).collect();
    assert_no_takeover(grid, || {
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
