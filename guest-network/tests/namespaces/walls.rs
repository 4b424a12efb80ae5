//! A guest reaches nothing on its host but the ports that the owner has opened.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, ToSocketAddrs, UdpSocket};
use std::{fs, thread};

use gridlb_guest_network::NetworkPolicy;
use rustix::process::{DumpableBehavior, Pid, dumpable_behavior, getpriority_process};
use rustix::thread::capabilities;

use crate::guest::{Guest, connect_directly, exchange, expect_echo, wait_until};
use crate::servers::{OPENED_PORT, PORT, UNUSED_PORT};
use crate::world::{CONTAINER, FAR, HOST, HOST_IPV6, MOVING};
use crate::{Case, Route, case};

pub fn cases() -> Vec<Case> {
    let policy = |outbound, ports: &[u16]| NetworkPolicy { outbound, host_ports: ports.to_vec() };
    vec![
        case!(the_guest_has_a_loopback_of_its_own),
        case!(the_hosts_addresses_and_containers_are_refused),
        case!(datagrams_to_the_host_or_to_many_are_refused, only: Some(Route::Tun)),
        case!(an_address_that_the_host_gains_later_is_refused),
        case!(an_opened_port_is_on_the_guests_loopback_only),
        case!(an_opened_port_without_a_server_resets, policy: policy(true, &[UNUSED_PORT, UNUSED_PORT])),
        case!(without_outbound_there_are_only_the_opened_ports, policy: policy(false, &[OPENED_PORT])),
        case!(with_nothing_to_serve_there_is_no_thread, policy: policy(false, &[])),
        case!(the_serving_thread_has_no_privileges),
    ]
}

#[track_caller]
fn expect_refused(guest: &Guest, address: &str, port: u16) {
    let error = guest.connect(address, port).expect_err(address);
    match guest.route {
        Route::Tun if address.contains(':') => assert_eq!(error.kind(), ErrorKind::PermissionDenied),
        Route::Tun => assert_eq!(error.kind(), ErrorKind::HostUnreachable, "{address}"),
        Route::Proxy => assert!(error.to_string().starts_with("HTTP/1.1 403 "), "{address}: {error}"),
    }
}

fn the_guest_has_a_loopback_of_its_own(_: &Guest) {
    for address in ["127.0.0.1", "::1"] {
        assert_eq!(connect_directly(address, PORT).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert_eq!(exchange(address, PORT, b"?").unwrap_err().kind(), ErrorKind::ConnectionRefused);
        let listener = TcpListener::bind((address, PORT)).unwrap();
        let client = connect_directly(address, PORT).unwrap();
        assert_eq!(listener.accept().unwrap().1, client.local_addr().unwrap());
    }
}

fn the_hosts_addresses_and_containers_are_refused(guest: &Guest) {
    let mut addresses = vec![HOST, HOST_IPV6, "172.17.0.1", CONTAINER, "198.19.0.7", "64:ff9b::198.51.100.1"];
    if guest.route == Route::Proxy {
        addresses.extend(["127.0.0.1", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1", "::ffff:198.51.100.1"]);
        addresses.extend(["localhost", "host.lab.test"]);
    }
    for address in addresses {
        expect_refused(guest, address, PORT);
    }
}

fn datagrams_to_the_host_or_to_many_are_refused(_: &Guest) {
    for address in [HOST, CONTAINER, "198.51.100.255"] {
        assert_eq!(
            exchange(address, PORT, b"?").unwrap_err().kind(),
            ErrorKind::HostUnreachable,
            "{address}"
        );
    }
    assert_eq!(exchange(HOST_IPV6, PORT, b"?").unwrap_err().kind(), ErrorKind::PermissionDenied);
}

fn an_address_that_the_host_gains_later_is_refused(guest: &Guest) {
    expect_echo(guest.connect(MOVING, PORT));
    let flow = UdpSocket::bind("0.0.0.0:0").unwrap();
    if guest.route == Route::Tun {
        flow.connect((MOVING, PORT)).unwrap();
        flow.send(b"first").unwrap();
    }
    let mut order = connect_directly("127.0.0.1", OPENED_PORT).unwrap();
    order.write_all(b"gain-address\n").unwrap();
    io::read_to_string(order).unwrap();

    expect_refused(guest, MOVING, PORT);
    if guest.route == Route::Tun {
        wait_until(|| flow.send(b"?").is_err_and(|error| error.kind() == ErrorKind::HostUnreachable));
    }
}

fn an_opened_port_is_on_the_guests_loopback_only(guest: &Guest) {
    expect_echo(connect_directly("127.0.0.1", OPENED_PORT));
    expect_echo(connect_directly("::1", OPENED_PORT));
    expect_refused(guest, HOST, OPENED_PORT);
}

fn an_opened_port_without_a_server_resets(_: &Guest) {
    let outcome = connect_directly("127.0.0.1", UNUSED_PORT).and_then(|mut stream| stream.read(&mut [0]));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

fn without_outbound_there_are_only_the_opened_ports(guest: &Guest) {
    expect_echo(connect_directly("127.0.0.1", OPENED_PORT));
    assert_eq!(connect_directly(FAR, PORT).unwrap_err().kind(), ErrorKind::NetworkUnreachable);
    assert_eq!(exchange("127.0.53.1", 53, &[0; 20]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert!("far.lab.test:1".to_socket_addrs().is_err());
    assert!(guest.network.variables.is_empty());
}

fn other_threads() -> Vec<Pid> {
    let ids = fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().file_name());
    let ids = ids.map(|id| Pid::from_raw(id.to_str().unwrap().parse().unwrap()).unwrap());
    ids.filter(|&id| id != rustix::thread::gettid()).collect()
}

fn with_nothing_to_serve_there_is_no_thread(_: &Guest) {
    assert_eq!(other_threads(), []);
    assert_eq!(connect_directly(FAR, PORT).unwrap_err().kind(), ErrorKind::NetworkUnreachable);
    let listener = TcpListener::bind(("127.0.0.1", OPENED_PORT)).unwrap();
    thread::spawn(move || listener.accept());
    connect_directly("127.0.0.1", OPENED_PORT).unwrap();
}

fn the_serving_thread_has_no_privileges(guest: &Guest) {
    expect_echo(guest.connect(FAR, PORT));
    let [server] = other_threads()[..] else { panic!("there should be one other thread") };
    assert!(capabilities(Some(server)).unwrap().permitted.is_empty());
    assert!(!capabilities(None).unwrap().permitted.is_empty());
    assert_eq!(getpriority_process(Some(server)).unwrap(), 19);
    assert_eq!(dumpable_behavior().unwrap(), DumpableBehavior::NotDumpable);
}
