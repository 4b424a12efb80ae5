//! What only the HTTP proxy does.

use std::io::{self, Write};

use gridlb_guest_network::NetworkPolicy;

use crate::guest::{Guest, expect_echo, read_head};
use crate::servers::{PORT, UNUSED_PORT};
use crate::world::{FAR, HOST};
use crate::{Case, Route, case};

pub fn cases() -> Vec<Case> {
    let proxy = Some(Route::Proxy);
    let usual_port_opened = NetworkPolicy { outbound: true, host_ports: vec![61_927] };
    vec![
        case!(a_guest_with_a_tun_device_is_told_of_no_proxy, only: Some(Route::Tun)),
        case!(the_variables_name_a_free_port_and_exempt_the_guest, only: proxy, policy: usual_port_opened),
        case!(a_plain_request_is_passed_on_and_ends_its_connection, only: proxy),
        case!(a_refusal_says_why, only: proxy),
        case!(of_a_names_addresses_only_the_allowed_ones_are_dialled, only: proxy),
    ]
}

fn a_guest_with_a_tun_device_is_told_of_no_proxy(guest: &Guest) {
    assert_eq!(guest.network.variables, []);
}

fn the_variables_name_a_free_port_and_exempt_the_guest(guest: &Guest) {
    for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
        assert_eq!(guest.variable(name), "http://127.0.0.1:61928");
    }
    let exempt: Vec<_> = guest.variable("no_proxy").split(',').collect();
    for name in ["localhost", "127.0.0.1", "::1", rustix::system::uname().nodename().to_str().unwrap()] {
        assert!(exempt.contains(&name), "{name}");
    }
    expect_echo(guest.connect(FAR, PORT));
}

fn a_plain_request_is_passed_on_and_ends_its_connection(guest: &Guest) {
    let mut stream = guest.connect_to_proxy();
    write!(stream, "POST http://far:{PORT}/a?b HTTP/1.1\r\nContent-Length: 5\r\n\r\n").unwrap();
    assert_eq!(read_head(&mut stream), "HTTP/1.1 100 Continue\r\n\r\n");
    stream.write_all(b"body\n").unwrap();
    assert_eq!(read_head(&mut stream), "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n");
    let seen = format!("POST /a?b HTTP/1.1\r\nHost: far:{PORT}\r\nContent-Length: 5\r\nConnection: close");
    assert_eq!(io::read_to_string(stream).unwrap(), format!("{seen}\r\n\r\nbody\n"));
}

fn a_refusal_says_why(guest: &Guest) {
    for (target, status, cause) in [
        (format!("http://{HOST}:{PORT}/"), 403, "198.51.100.1 is closed to guests"),
        (format!("http://far:{UNUSED_PORT}/"), 502, "cannot connect to far: Connection refused"),
        ("http://203.0.113.1/".to_owned(), 502, "cannot connect to 203.0.113.1: Network"),
        ("http://missing/".to_owned(), 502, "cannot look up missing: no such host"),
        ("/".to_owned(), 400, "ask for a whole http:// address"),
    ] {
        let mut stream = guest.connect_to_proxy();
        write!(stream, "POST {target} HTTP/1.1\r\n\r\n{}", "body".repeat(50_000)).unwrap();
        assert!(read_head(&mut stream).starts_with(&format!("HTTP/1.1 {status} ")), "{target}");
        let text = io::read_to_string(stream).unwrap();
        assert!(text.starts_with(&format!("gridlb's proxy: {cause}")), "{text}");
    }
}

fn of_a_names_addresses_only_the_allowed_ones_are_dialled(guest: &Guest) {
    expect_echo(guest.connect("mixed", PORT));
    // The host listens on this port too, and the far machine does not.
    let error = guest.connect("mixed", crate::servers::OPENED_PORT).unwrap_err();
    assert!(error.to_string().contains("Connection refused"), "{error}");
}
