//! Becomes a guest as a sandbox's init does, and gives tests its ways to connect.

use std::io::{self, Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, thread};

use gridlb_guest_network::{GuestNetwork, isolate};
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid, set_dumpable_behavior, setrlimit};
use rustix::thread::{UnshareFlags, set_thread_res_gid, set_thread_res_uid};

use crate::servers::PORT;
use crate::world::{FAR, replace_file, unshare};
use crate::{Case, Route};

/// How long a test waits for something that should happen at once.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The limit on open files, which allows a quarter as many connections and an eighth as many UDP flows.
pub const DESCRIPTORS: usize = 256;
const NOBODY: u32 = 65_534;

pub struct Guest {
    pub network: GuestNetwork,
    pub route: Route,
}

pub fn run(case: &Case) {
    let limit = Some(DESCRIPTORS as u64);
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
    if !case.is_root {
        let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        set_thread_res_gid(group, group, group).unwrap();
        set_thread_res_uid(user, user, user).unwrap();
        set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        unshare(UnshareFlags::NEWUSER).unwrap();
        fs::write("/proc/self/setgroups", "deny").unwrap();
        for map in ["/proc/self/uid_map", "/proc/self/gid_map"] {
            fs::write(map, format!("{NOBODY} {NOBODY} 1")).unwrap();
        }
    }
    unshare(UnshareFlags::NEWNS).unwrap();
    let network = isolate(&case.policy).unwrap();
    replace_file("/etc/resolv.conf", &network.resolv_conf);
    (case.body)(&Guest { network, route: case.route });
}

impl Guest {
    /// Connects by the route that this guest has. The proxy's refusal is the error's text.
    pub fn connect(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        if self.route == Route::Tun {
            return connect_directly(host, port);
        }
        let mut stream = self.connect_to_proxy();
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        stream.write_all(format!("CONNECT {host}:{port} HTTP/1.1\r\n\r\n").as_bytes())?;
        let head = read_head(&mut stream);
        if head.starts_with("HTTP/1.1 200 ") { Ok(stream) } else { Err(io::Error::other(head)) }
    }

    pub fn connect_to_proxy(&self) -> TcpStream {
        let (host, port) =
            self.variable("http_proxy").strip_prefix("http://").unwrap().split_once(':').unwrap();
        connect_directly(host, port.parse().unwrap()).unwrap()
    }

    pub fn variable(&self, name: &str) -> &str {
        &self.network.variables.iter().find(|(key, _)| key == name).unwrap().1
    }

    /// Connects to the far machine, and gives its server a command.
    pub fn order(&self, command: &str) -> TcpStream {
        let mut stream = self.connect(FAR, PORT).unwrap();
        stream.write_all(format!("{command}\n").as_bytes()).unwrap();
        stream
    }

    pub fn next_upload(&self) -> String {
        io::read_to_string(self.order("report")).unwrap()
    }
}

pub fn connect_directly(host: &str, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((host, port))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}

pub fn read_head(stream: &mut TcpStream) -> String {
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") {
        stream.read_exact(&mut byte).unwrap();
        head.push(byte[0].into());
    }
    head
}

#[track_caller]
pub fn expect_echo(stream: io::Result<TcpStream>) -> TcpStream {
    let (mut stream, mut answer) = (stream.unwrap(), [0; 5]);
    stream.write_all(b"echo\nhello").unwrap();
    stream.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"hello");
    stream
}

/// Sends a datagram from a new socket, and returns the answer.
pub fn exchange(host: &str, port: u16, payload: &[u8]) -> io::Result<Vec<u8>> {
    let socket = UdpSocket::bind((if host.contains(':') { "::" } else { "0.0.0.0" }, 0))?;
    socket.set_broadcast(true)?;
    socket.connect((host, port))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.send(payload)?;
    let mut answer = vec![0; 65_535];
    let length = socket.recv(&mut answer)?;
    Ok(answer[..length].to_vec())
}

pub fn reset(stream: TcpStream) {
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "the condition never held");
        thread::sleep(Duration::from_millis(5));
    }
}
