//! Names resolve as they do on the host, for the guest's C library and for the proxy.

use std::io::ErrorKind;
use std::net::{SocketAddr, ToSocketAddrs};

use crate::guest::{Guest, connect_directly, exchange, expect_echo};
use crate::servers::PORT;
use crate::world::{FAR, HOST};
use crate::{Case, Route, case};

const QUERY: &[u8] = b"id\x01\0\0\x01\0\0\0\0\0\0\x03far\x03lab\x04test\0\0\x01\0\x01";

pub fn cases() -> Vec<Case> {
    let closed_silent_far =
        "nameserver 127.0.0.98\nnameserver 127.0.0.99\nnameserver 198.51.100.2\noptions timeout:1";
    let own_address = "nameserver 198.51.100.1";
    vec![
        case!(a_resolver_on_the_hosts_loopback_answers_with_its_search_list),
        case!(an_answer_that_is_too_long_for_udp_comes_over_tcp),
        case!(a_closed_or_silent_resolver_is_passed_over, resolv_conf: closed_silent_far),
        case!(only_port_53_of_a_listed_resolver_is_exempt, resolv_conf: own_address, only: Some(Route::Tun)),
        case!(a_resolver_of_the_hosts_that_is_not_listed_is_refused),
    ]
}

#[track_caller]
fn expect_far(guest: &Guest, name: &str) {
    let found: Vec<_> = (name, PORT).to_socket_addrs().unwrap().collect();
    assert_eq!(found, [SocketAddr::new(FAR.parse().unwrap(), PORT)]);
    expect_echo(guest.connect(name, PORT));
}

fn a_resolver_on_the_hosts_loopback_answers_with_its_search_list(guest: &Guest) {
    for name in ["far.lab.test", "far.lab.test.", "far", "listed"] {
        expect_far(guest, name);
    }
    expect_echo(guest.connect("six", PORT));
    assert!(guest.connect("missing", PORT).is_err());
}

fn an_answer_that_is_too_long_for_udp_comes_over_tcp(guest: &Guest) {
    expect_far(guest, "long.lab.test");
}

fn a_closed_or_silent_resolver_is_passed_over(guest: &Guest) {
    let server_failure = 2;
    assert_eq!(exchange("127.0.53.1", 53, QUERY).unwrap()[3] & 0xf, server_failure);
    expect_far(guest, "far.lab.test");
}

fn only_port_53_of_a_listed_resolver_is_exempt(guest: &Guest) {
    expect_far(guest, "far.lab.test");
    assert!(exchange(HOST, 53, QUERY).unwrap().ends_with(&[198, 51, 100, 2]));
    connect_directly(HOST, 53).unwrap();
    assert_eq!(connect_directly(HOST, PORT).unwrap_err().kind(), ErrorKind::HostUnreachable);
}

fn a_resolver_of_the_hosts_that_is_not_listed_is_refused(guest: &Guest) {
    assert!(guest.connect(HOST, 53).is_err());
}
