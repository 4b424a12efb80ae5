//! Lets a task listen for its own TCP connections.
//!
//! Whatever address a guest asks for, its socket gets a port that the kernel chooses on `127.0.0.1`. So it serves no
//! other machine, and takes no port that the owner's programs expect. The task reaches it by either port.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::fs::fstat;
use rustix::io::Errno;
use rustix::net::sockopt::{socket_cookie, socket_domain};
use rustix::net::{self, AddressFamily};

use super::tcp::for_socket;

/// The most sockets that are remembered. Past this, the oldest one that does not listen is forgotten.
const MAX_SOCKETS: usize = 1024;

/// The sockets that a task has bound, the oldest first. It may have closed any of them since.
#[derive(Default)]
pub(super) struct Listeners(Vec<BoundSocket>);

struct BoundSocket {
    /// Unlike the inode's number, this is never given to another socket.
    cookie: u64,
    inode: u64,
    family: AddressFamily,
    asked_port: u16,
    /// This is known once it has listened.
    real_port: Option<u16>,
}

impl Listeners {
    pub fn bind(&mut self, socket: &OwnedFd, asked_port: u16) -> Result<(), Errno> {
        let (cookie, inode, family) = (socket_cookie(socket)?, fstat(socket)?.st_ino, socket_domain(socket)?);
        if asked_port != 0
            && self.find(|bound| bound.family == family && bound.asked_port == asked_port).is_some()
        {
            return Err(Errno::ADDRINUSE);
        }
        if self.0.len() >= MAX_SOCKETS {
            let listening = listening_sockets();
            let idle = self.0.iter().position(|bound| !bound.is_among(&listening));
            self.0.remove(idle.ok_or(Errno::NOBUFS)?);
        }
        net::bind(socket, &for_socket(socket, (Ipv4Addr::LOCALHOST, 0).into())?)?;
        self.0.push(BoundSocket { cookie, inode, family, asked_port, real_port: None });
        Ok(())
    }

    pub fn listen(&mut self, socket: &OwnedFd, backlog: i32) -> Result<(), Errno> {
        let cookie = socket_cookie(socket)?;
        if !self.0.iter().any(|bound| bound.cookie == cookie) {
            // The kernel would bind it to every address.
            self.bind(socket, 0)?;
        }
        net::listen(socket, backlog)?;
        let real_port = SocketAddr::try_from(net::getsockname(socket)?)?.port();
        for bound in self.0.iter_mut().filter(|bound| bound.cookie == cookie) {
            bound.real_port = Some(real_port);
        }
        Ok(())
    }

    /// The port on which the task is listening now, if it knows that one as `port`.
    pub fn real_port(&self, port: u16) -> Option<u16> {
        self.find(|bound| bound.asked_port == port || bound.real_port == Some(port))?.real_port
    }

    /// The kernel is asked each time, since a port that the task has closed may be the owner's by now.
    fn find(&self, is_wanted: impl Fn(&BoundSocket) -> bool) -> Option<&BoundSocket> {
        let mut wanted =
            self.0.iter().filter(|bound| bound.real_port.is_some() && is_wanted(bound)).peekable();
        wanted.peek()?;
        let listening = listening_sockets();
        wanted.find(|bound| bound.is_among(&listening))
    }
}

impl BoundSocket {
    fn is_among(&self, listening: &[(u64, u16)]) -> bool {
        self.real_port.is_some_and(|port| listening.contains(&(self.inode, port)))
    }
}

/// The inode and the port of each of the machine's listening sockets. The kernel lists those before all others.
fn listening_sockets() -> Vec<(u64, u16)> {
    const LISTEN: &str = "0A";
    let parse = |line: String| {
        let [_, local, _, LISTEN, _, _, _, _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some((inode.parse().ok()?, u16::from_str_radix(local.split_once(':')?.1, 16).ok()?))
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    tables
        .flat_map(|table| BufReader::new(table).lines().skip(1).map_while(|line| parse(line.ok()?)))
        .collect()
}
