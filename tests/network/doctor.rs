//! `gridlb doctor` behind real firewalls and NAT, and with addresses that lead nowhere.

use api::Check::{Address, Invitation, Port, Sites};
use api::Severity::{Ok, Problem, Warning};

use crate::bridged_grid::{Link, Network, PORT, ipv4};
use crate::harness::{Site, until};

/// As most firewalls do: answers come in, and nothing else does.
const FIREWALL: &str = "table inet wall { chain in { type filter hook input priority 0; \
                        ct state established accept; iifname eth0 meta l4proto udp drop; }; }";

fn add_host(network: &mut Network) -> usize {
    let at = network.add_host(Link::Local);
    network.hosts[at].ip(&format!("address add {}/24 dev eth0", ipv4(at)));
    at
}

fn restart_advertising(network: &mut Network, at: usize, address: &str) {
    let site = &mut network.grid[at];
    site.stop();
    site.options.extend(["--advertise".into(), address.into()]);
    site.start();
    site.options.truncate(site.options.len() - 2);
    until_undialable(site);
}

fn until_undialable(site: &Site) {
    until("it has been dialled back in vain", || site.status().notices.concat().contains("cannot dial"));
}

#[test]
fn a_blocked_port_is_found_from_both_sides_and_passes_once_it_is_open() {
    let mut network = Network::of(1, Link::Local);
    let walled = add_host(&mut network);
    network.hosts[walled].nft(FIREWALL);
    network.add_site(&[]);
    until_undialable(&network.grid[walled]);
    let (grid, address) = (&network.grid, format!("{}:{PORT}", ipv4(walled)));
    let blocked = format!("UDP port {PORT} is blocked");
    grid[walled].doctor(&[]).has_problems(&[Port]).has(Problem, Port, &[&blocked, &address, "`sudo "]);
    grid[0].doctor(&[]).has_problems(&[Sites]).has(Problem, Sites, &["b is running", &blocked, &address]);

    network.hosts[walled].nft("delete table inet wall");
    grid[walled].doctor(&[]).has_problems(&[]).has(Ok, Port, &["a dialled this site"]);
    grid[0].doctor(&[]).has_problems(&[]);

    // The site now believes that it can be dialled, and its connection goes on working.
    grid.settle();
    network.hosts[walled].nft(FIREWALL);
    grid[walled].doctor(&[]).has_problems(&[Port]);
}

#[test]
fn an_inviter_behind_a_firewall_is_found_before_the_join() {
    let mut network = Network::of(1, Link::Local);
    let at = add_host(&mut network);
    let mut newcomer = network.grid.prepare(&[]);
    newcomer.netns = Some(network.hosts[at].name.clone());
    let token = network.grid[0].ok(&["invite"]);
    let address = format!("{}:{PORT}", ipv4(0));
    newcomer.doctor(&["--join", &token]).has_problems(&[]).has(Ok, Invitation, &[&address]);
    network.hosts[0].nft(FIREWALL);
    let words = [&format!("no answer from {address}"), &format!("let UDP port {PORT} in")];
    newcomer.doctor(&["--join", &token]).has(Problem, Invitation, &words.map(String::as_str));
}

#[test]
fn a_wrong_address_is_named_with_the_one_that_peers_see() {
    let mut network = Network::of(2, Link::Local);
    let fix = format!("--advertise {}:{PORT}", ipv4(1));
    for (host, flaw) in [
        ("nowhere.test", "cannot be looked up"),
        ("127.0.0.1", "is loopback"),
        (&ipv4(8), "is not an address of this machine"),
        (&ipv4(0), "leads to a different site"),
    ] {
        let address = format!("{host}:{PORT}");
        restart_advertising(&mut network, 1, &address);
        let words = [&format!("{address} {flaw}"), fix.as_str()];
        network.grid[1].doctor(&[]).has_problems(&[Address]).has(Problem, Address, &words);
    }
}

#[test]
fn nat_is_a_warning_and_a_port_that_it_does_not_forward_is_not_blamed_on_one_cause() {
    let mut network = Network::of(1, Link::Local);
    let hidden = network.add_host_behind_nat();
    network.add_site(&[]);
    until_undialable(&network.grid[hidden]);
    let router = format!("{}:{PORT}", ipv4(hidden));
    let advice = format!("--advertise {router}");
    network.grid[hidden].doctor(&[]).has_problems(&[]).has(Warning, Address, &["behind NAT", &advice]);
    network.grid[0].doctor(&[]).has_problems(&[]).has(Warning, Sites, &["b dials out", "NAT"]);

    restart_advertising(&mut network, hidden, &router);
    network.grid[hidden].doctor(&[]).has_problems(&[Port]).has(
        Problem,
        Port,
        &["not forwarded or a firewall"],
    );
}
