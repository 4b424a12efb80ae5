//! TCP and UDP to another machine behave as they do without a sandbox.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;
use std::{fs, thread};

use gridlb_guest_network::finish_uploads;
use rustix::net::sockopt::set_socket_recv_buffer_size;

use crate::guest::{DESCRIPTORS, Guest, PATIENCE, exchange, expect_echo, reset, wait_until};
use crate::servers::{PORT, UNUSED_PORT, pattern};
use crate::world::{FAR, FAR_IPV6};
use crate::{Case, Route, case};

const LARGE: usize = 8_000_000;

pub fn cases() -> Vec<Case> {
    let tun = Some(Route::Tun);
    vec![
        case!(another_machine_answers_over_ipv4_and_ipv6),
        case!(a_host_without_ipv6_gives_its_guest_none, host_has_ipv6: false, only: tun),
        case!(a_connect_that_fails_gives_the_hosts_error, only: tun),
        case!(bytes_flow_both_ways_at_once_and_after_the_guests_half_close),
        case!(the_guest_may_go_on_sending_after_the_servers_half_close),
        case!(a_download_survives_a_reader_whose_kernel_drops_packets),
        case!(a_server_that_does_not_read_holds_the_guest_back),
        case!(a_servers_reset_follows_its_bytes_and_is_no_clean_end),
        case!(a_servers_reset_during_an_upload_is_no_clean_end),
        case!(a_guests_reset_reaches_the_server),
        case!(an_upload_is_whole_if_the_sandbox_waits_for_it, last_upload: Some("8000000")),
        case!(an_upload_is_reset_if_the_sandbox_ends_first, last_upload: Some("connection reset")),
        case!(a_connection_past_the_limit_waits_for_a_free_one),
        case!(ended_connections_leave_no_descriptor_behind),
        case!(datagrams_of_any_size_are_answered, only: tun),
        case!(a_new_udp_flow_replaces_the_oldest, only: tun),
    ]
}

fn another_machine_answers_over_ipv4_and_ipv6(guest: &Guest) {
    expect_echo(guest.connect(FAR, PORT));
    expect_echo(guest.connect(FAR_IPV6, PORT));
    expect_echo(guest.connect(&format!("::ffff:{FAR}"), PORT));
}

fn a_host_without_ipv6_gives_its_guest_none(guest: &Guest) {
    assert_eq!(fs::read_to_string("/proc/net/if_inet6").unwrap().lines().count(), 1, "only ::1 is left");
    assert!(guest.connect(FAR_IPV6, PORT).is_err());
    expect_echo(guest.connect(FAR, PORT));
}

fn a_connect_that_fails_gives_the_hosts_error(guest: &Guest) {
    for (address, expected) in [
        (FAR, ErrorKind::ConnectionRefused),
        (FAR_IPV6, ErrorKind::ConnectionRefused),
        ("198.18.0.1", ErrorKind::HostUnreachable),
        ("203.0.113.1", ErrorKind::NetworkUnreachable),
        ("2001:db8:1::1", ErrorKind::NetworkUnreachable),
    ] {
        assert_eq!(guest.connect(address, UNUSED_PORT).unwrap_err().kind(), expected, "{address}");
    }
    for address in [FAR, FAR_IPV6] {
        assert_eq!(exchange(address, UNUSED_PORT, b"?").unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

#[track_caller]
fn expect_pattern(mut stream: &TcpStream, length: usize) {
    let mut received = Vec::new();
    assert_eq!(stream.read_to_end(&mut received).unwrap(), length);
    assert!(received == pattern(length));
}

fn bytes_flow_both_ways_at_once_and_after_the_guests_half_close(guest: &Guest) {
    let stream = guest.order("echo");
    thread::scope(|scope| {
        scope.spawn(|| {
            (&stream).write_all(&pattern(LARGE)).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
        });
        expect_pattern(&stream, LARGE);
    });
}

fn the_guest_may_go_on_sending_after_the_servers_half_close(guest: &Guest) {
    let mut stream = guest.order("close-then-upload");
    expect_pattern(&stream, 0);
    stream.write_all(&pattern(LARGE)).unwrap();
    drop(stream);
    assert_eq!(guest.next_upload(), LARGE.to_string());
}

fn a_download_survives_a_reader_whose_kernel_drops_packets(guest: &Guest) {
    for length in [50_000, 300_000] {
        let mut stream = guest.connect(FAR, PORT).unwrap();
        // The kernel has already offered a larger window than this buffer can hold.
        set_socket_recv_buffer_size(&stream, 4096).unwrap();
        stream.write_all(format!("send {length}\n").as_bytes()).unwrap();
        expect_pattern(&stream, length);
    }
}

fn a_server_that_does_not_read_holds_the_guest_back(guest: &Guest) {
    let mut stream = guest.order("stall");
    stream.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    assert_eq!(stream.write_all(&vec![0; 256 << 20]).unwrap_err().kind(), ErrorKind::WouldBlock);
    expect_echo(guest.connect(FAR, PORT));
}

fn a_servers_reset_follows_its_bytes_and_is_no_clean_end(guest: &Guest) {
    let mut received = Vec::new();
    let error = guest.order("reset").read_to_end(&mut received).unwrap_err();
    assert_eq!((error.kind(), &received[..]), (ErrorKind::ConnectionReset, &b"partial"[..]));
}

fn a_servers_reset_during_an_upload_is_no_clean_end(guest: &Guest) {
    for _ in 0..10 {
        let mut stream = guest.connect(FAR, PORT).unwrap();
        let error = io::copy(&mut b"reset\n".chain(io::repeat(0)), &mut stream).unwrap_err();
        // A FIN before the reset would make this a broken pipe.
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
}

fn begin_upload(guest: &Guest, length: usize) -> TcpStream {
    let mut stream = guest.order("upload");
    stream.read_exact(&mut [0; "ready".len()]).unwrap();
    stream.write_all(&pattern(length)).unwrap();
    stream
}

fn a_guests_reset_reaches_the_server(guest: &Guest) {
    reset(begin_upload(guest, 100));
    assert_eq!(guest.next_upload(), "connection reset");
}

fn an_upload_is_whole_if_the_sandbox_waits_for_it(guest: &Guest) {
    drop(begin_upload(guest, LARGE));
    assert!(finish_uploads(PATIENCE));
}

fn an_upload_is_reset_if_the_sandbox_ends_first(guest: &Guest) {
    let _open = begin_upload(guest, 100);
    assert!(!finish_uploads(Duration::ZERO));
    std::process::exit(0);
}

fn a_connection_past_the_limit_waits_for_a_free_one(guest: &Guest) {
    let mut open: Vec<_> = (0..DESCRIPTORS / 4).map(|_| expect_echo(guest.connect(FAR, PORT))).collect();
    thread::scope(|scope| {
        let late = scope.spawn(|| expect_echo(guest.connect(FAR, PORT)));
        thread::sleep(Duration::from_millis(100));
        assert!(!late.is_finished());
        open.pop();
    });
}

fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn ended_connections_leave_no_descriptor_behind(guest: &Guest) {
    let _kept = expect_echo(guest.connect(FAR, PORT));
    let before = open_descriptors();
    for _ in 0..DESCRIPTORS / 4 {
        expect_pattern(&guest.order("send 10"), 10);
        drop(expect_echo(guest.connect(FAR, PORT)));
        reset(expect_echo(guest.connect(FAR, PORT)));
        drop(guest.order("send 100000"));
        guest.connect(FAR, UNUSED_PORT).unwrap_err();
    }
    wait_until(|| open_descriptors() == before);
}

fn datagrams_of_any_size_are_answered(_: &Guest) {
    for address in [FAR, FAR_IPV6] {
        for length in [0, 1, 1400, 65_487] {
            assert!(
                exchange(address, PORT, &pattern(length)).unwrap() == pattern(length),
                "{address} {length}"
            );
        }
    }
}

fn a_new_udp_flow_replaces_the_oldest(_: &Guest) {
    exchange(FAR, PORT, b"first").unwrap();
    let before = open_descriptors();
    for _ in 0..2 * DESCRIPTORS {
        assert_eq!(exchange(FAR, PORT, b"next").unwrap(), b"next");
    }
    wait_until(|| open_descriptors() < before + DESCRIPTORS / 8);
}
