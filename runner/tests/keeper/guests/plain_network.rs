//! Which other machines a plain guest reaches. Each test builds a host and a neighbour from namespaces, as root.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::{fs, thread};

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::gettid;

use super::plain_sandbox::with_network;
use super::{python, trying};
use crate::test_site::TestSite;
use crate::{Tests, UNPRIVILEGED, tests};

pub const TESTS: Tests = tests![a_root_agents_guest_reaches_only_the_web, a_users_guest_reaches_only_the_web];

const HOST: &str = "198.51.100.1";
const NEIGHBOUR: &str = "198.51.100.2";

fn a_root_agents_guest_reaches_only_the_web() {
    let _listeners = build_network();
    assert_reaches_only_the_web();
}

#[allow(unsafe_code)]
fn a_users_guest_reaches_only_the_web() {
    let _listeners = build_network();
    // SAFETY: the calls read no memory.
    assert!(unsafe { libc::setgid(UNPRIVILEGED) == 0 && libc::setuid(UNPRIVILEGED) == 0 });
    set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    assert_reaches_only_the_web();
}

fn assert_reaches_only_the_web() {
    let mut site = TestSite::new();
    let connecting = |places: &[(&str, u16)]| {
        let lines: Vec<_> =
            places.iter().map(|place| format!("socket.create_connection({place:?})")).collect();
        trying(&lines.join("\n"))
    };
    let closed = [(NEIGHBOUR, 22), (NEIGHBOUR, 53), (HOST, 80), (HOST, 53), ("127.0.0.1", 80), ("::1", 80)];
    assert_eq!(site.stdout(&with_network(connecting(&closed), true, &[8000])), "");
    let open = format!(
        "import socket
for place in [('neighbour.test', 80), ('::ffff:{NEIGHBOUR}', 443), ('{NEIGHBOUR}', 8000), ('{HOST}', 8000)]:
    socket.create_connection(place)
    socket.create_connection(place, timeout=60)"
    );
    site.stdout(&with_network(python(&open), true, &[8000]));
    let outside = [(NEIGHBOUR, 80), (NEIGHBOUR, 8000), ("127.0.0.53", 53)];
    assert_eq!(site.stdout(&with_network(connecting(&outside), false, &[8000])), "");
}

/// Moves this process to a new host, whose name server is on its loopback. Both machines listen on every port tried.
fn build_network() -> Vec<TcpListener> {
    unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS);
    mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE).unwrap();
    mount("tmpfs", "/dev/shm", "tmpfs", MountFlags::empty(), None).unwrap();
    fs::write("/dev/shm/resolv.conf", "nameserver 127.0.0.53\n").unwrap();
    mount_bind("/dev/shm/resolv.conf", "/etc/resolv.conf").unwrap();
    let listen = |address, ports: &[u16]| -> Vec<_> {
        ports.iter().map(|&port| TcpListener::bind((address, port)).unwrap()).collect()
    };
    let host = gettid().as_raw_pid();
    let neighbour = thread::spawn(move || {
        unshare(libc::CLONE_NEWNET);
        ip(&format!("link add lan type veth peer name lan netns {host}"));
        join_lan(NEIGHBOUR);
        listen("0.0.0.0", &[22, 53, 80, 443, 8000])
    });
    let mut listeners = neighbour.join().unwrap();
    join_lan(HOST);
    listeners.extend(listen("::", &[80, 8000]));
    let name_server = listen("0.0.0.0", &[53]).remove(0);
    thread::spawn(move || name_server.incoming().flatten().for_each(answer_queries));
    listeners
}

/// Answers that each name has the neighbour's address, and no IPv6 one.
fn answer_queries(mut stream: impl Read + Write) {
    let mut length = [0; 2];
    while stream.read_exact(&mut length).is_ok() {
        let mut message = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut message).unwrap();
        message[2..4].copy_from_slice(&[0x81, 0x80]);
        if message.ends_with(&[0, 1, 0, 1]) {
            message[7] = 1;
            message.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 198, 51, 100, 2]);
        }
        stream.write_all(&[&(message.len() as u16).to_be_bytes(), &message[..]].concat()).unwrap();
    }
}

fn join_lan(address: &str) {
    for command in ["link set lo up", &format!("address add {address}/24 dev lan"), "link set lan up"] {
        ip(command);
    }
}

fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
}

#[allow(unsafe_code)]
fn unshare(namespaces: i32) {
    // SAFETY: the call reads no memory.
    assert_eq!(unsafe { libc::unshare(namespaces) }, 0);
}
