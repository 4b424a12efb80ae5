//! Sites that are behind NAT, have only IPv6, or are known by name.

use api::Role;

use crate::array_job::Flood;
use crate::bridged_grid::{Link, Network, PORT, ipv4, ipv6};
use crate::harness::{Grid, until};

#[track_caller]
fn assert_runs_at(grid: &Grid, origin: usize, receiver: usize) {
    let (origin, name) = (&grid[origin], &grid[receiver].name);
    let id = origin.submit(&["--site", name], "echo $GRIDLB_SITE");
    origin.until_state(&id, api::State::Succeeded);
    assert_eq!(origin.ok(&["logs", &id]), format!("{name}\n"));
}

#[test]
fn a_site_behind_nat_sends_and_takes_jobs_and_holds_no_role() {
    let mut network = Network::of(3, Link::Local);
    let hidden = network.add_host_behind_nat();
    network.add_site(&[]);
    let grid = &mut network.grid;
    until("it tells its owner", || {
        grid[hidden].status().notices.iter().any(|notice| notice.contains("cannot dial"))
    });
    for public in 0..hidden {
        assert_runs_at(grid, hidden, public);
        assert_runs_at(grid, public, hidden);
    }
    for origin in [hidden, 1] {
        Flood::hold(grid, origin).finish(grid);
    }

    // It follows each new master, and is passed over even when no other site could be the backup.
    for _ in 0..2 {
        let master = grid.settle().0;
        grid[master].kill();
    }
    let last = (0..hidden).find(|&at| grid[at].is_running()).unwrap();
    until("it follows the last site that can be dialled", || {
        grid[hidden].status().master.is_some_and(|master| master.to_string() == grid[last].name)
    });
    assert_runs_at(grid, last, hidden);
    until("the dead hold no role", || grid[last].status().backup.is_none());
    assert_eq!(grid[hidden].status().role, Role::Member);
    let log = grid[hidden].log();
    assert!(["master", "backup"].iter().all(|role| !log.contains(&format!("{role} {}", grid[hidden].name))));
}

#[test]
fn sites_with_only_ipv6_find_their_addresses_and_fail_over() {
    let mut network = Network::empty();
    for _ in 0..3 {
        let host = network.add_host(Link::Local);
        network.hosts[host].ip(&format!("address add {}/64 dev eth0 nodad", ipv6(host)));
        network.add_site(&[]);
    }
    let grid = &mut network.grid;
    let master = grid.settle().0;
    assert_eq!(grid[1].status().sites[0].addresses[0], format!("[{}]:{PORT}", ipv6(0)));
    Flood::hold(grid, 1).finish(grid);
    grid[master].kill();
    let (successor, backup) = grid.settle();
    assert_runs_at(grid, successor, backup.unwrap());
}

#[test]
fn sites_known_by_name_are_found_in_either_family_and_after_a_move() {
    let mut network = Network::empty();
    for _ in 0..3 {
        let at = network.add_host(Link::Local);
        network.hosts[at].ip(&format!("address add {}/24 dev eth0", ipv4(at)));
        network.hosts[at].ip(&format!("address add {}/64 dev eth0 nodad", ipv6(at)));
    }
    // The first address of `c.test` leads nowhere.
    let publish = |network: &Network, a: &str| {
        let hosts = format!("{a} a.test\n{} b.test\n{} c.test\n{} c.test\n", ipv6(1), ipv4(8), ipv6(2));
        for host in &network.hosts {
            host.write_etc("hosts", &hosts);
        }
    };
    publish(&network, &ipv4(0));
    for name in ["a", "b", "c"] {
        network.add_site(&["--advertise", &format!("{name}.test:{PORT}")]);
    }
    until("each site has been dialled by its name", || {
        network.grid[0]
            .status()
            .sites
            .iter()
            .all(|site| site.addresses == [format!("{}.test:{PORT}", site.name)])
    });
    Flood::hold(&network.grid, 2).finish(&network.grid);

    network.hosts[0].ip("-4 address flush dev eth0");
    network.hosts[0].ip("-6 address flush dev eth0 scope global");
    network.hosts[0].ip(&format!("address add {}/24 dev eth0", ipv4(9)));
    publish(&network, &ipv4(9));
    // It now has no IPv6 to dial the others with, so they must look it up again.
    assert_runs_at(&network.grid, 1, 0);
    assert_runs_at(&network.grid, 0, 2);
    network.grid.settle();
}
