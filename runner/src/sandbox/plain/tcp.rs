//! Decides where a guest's TCP connections may lead.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use guest_network::{is_reachable_for_guests, name_servers};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::sockopt::{
    set_ipv6_v6only, set_socket_broadcast, socket_broadcast, socket_domain, socket_error,
};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, socket_with};

use super::call::{Answer, Call, DONE};
use super::sockets::{connect, read_address};
use super::supervisor::Task;

const WEB_PORTS: [u16; 2] = [80, 443];
const DNS_PORT: u16 = 53;
/// How long [`connect_anew`] holds up the task's other calls.
const CONNECT_WAIT: Timespec = Timespec { tv_sec: 3, tv_nsec: 0 };

/// Programs such as `mpirun` make a UDP socket just to ask it about the machine's interfaces. A TCP socket answers the
/// same. It is told from a real one by an option that means nothing to TCP, so that using it fails at once.
pub(super) fn stand_in_for_udp(call: &Call) -> Result<Answer, Errno> {
    let family = AddressFamily::from_raw(call.int(0) as u16);
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    set_socket_broadcast(&socket, true)?;
    let closes_on_exec = call.int(1) & libc::SOCK_CLOEXEC != 0;
    call.listener.add_fd(&call.notification, socket.as_fd(), None, closes_on_exec).map(Answer::Return)
}

pub(super) fn decide(call: &Call, task: &mut Task, socket: &OwnedFd) -> Result<Answer, Errno> {
    if socket_broadcast(socket)? {
        return Err(Errno::ACCESS);
    }
    if call.number() == libc::SYS_listen {
        return task.listeners.listen(socket, call.int(1)).map(|()| DONE);
    }
    let wanted = parse(read_address(call)?)?;
    if call.number() == libc::SYS_connect {
        return connect(call, socket, &for_socket(socket, destination(task, wanted)?)?);
    }
    if !is_this_host(wanted.ip()) {
        return Err(Errno::ADDRNOTAVAIL);
    }
    task.listeners.bind(socket, wanted.port()).map(|()| DONE)
}

/// Where the guest's own socket is out of reach, connects a new one and puts it in that one's place.
pub(super) fn connect_anew(call: &Call, task: &Task) -> Result<Answer, Errno> {
    let wanted = parse(read_address(call)?).map_err(|_| Errno::ACCESS)?;
    let flags = i32::from_str_radix(&call.fd_info(call.int(0), "flags:")?, 8).map_err(|_| Errno::BADF)?;
    let family = if wanted.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let address = destination(task, wanted)?;
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    match net::connect(&socket, &for_socket(&socket, address)?) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(errno) => return Err(errno),
    }
    let result = if flags & libc::O_NONBLOCK == 0 {
        // If it takes longer, the guest's first read or write waits for the rest, and gets any error.
        poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&CONNECT_WAIT))?;
        socket_error(&socket)??;
        ioctl_fionbio(&socket, false).map(|()| DONE)
    } else {
        Err(Errno::INPROGRESS)
    };
    call.listener.add_fd(
        &call.notification,
        socket.as_fd(),
        Some(call.int(0)),
        flags & libc::O_CLOEXEC != 0,
    )?;
    result
}

/// The address to connect to in place of `wanted`, if there is one.
fn destination(task: &Task, wanted: SocketAddr) -> Result<SocketAddr, Errno> {
    let (policy, ip, port) = (&task.grants.network, wanted.ip(), wanted.port());
    if policy.outbound
        && port == DNS_PORT
        && let Some(server) = name_servers().into_iter().find(|server| server.ip() == ip.to_canonical())
    {
        return Ok(server);
    }
    let is_opened = policy.host_ports.contains(&port);
    if is_this_host(ip) {
        return match task.listeners.real_port(port) {
            Some(real_port) => Ok((Ipv4Addr::LOCALHOST, real_port).into()),
            None if is_opened && ip.to_canonical().is_ipv4() => Ok((Ipv4Addr::LOCALHOST, port).into()),
            None if is_opened => Ok((Ipv6Addr::LOCALHOST, port).into()),
            // Programs that wait for their own server try again after this error.
            None => Err(Errno::CONNREFUSED),
        };
    }
    if !policy.outbound || !is_opened && !WEB_PORTS.contains(&port) {
        return Err(Errno::ACCESS);
    }
    if is_reachable_for_guests(ip) { Ok(wanted) } else { Err(Errno::NETUNREACH) }
}

/// Writes an IPv4 address in the form that the socket's family takes.
pub(super) fn for_socket(socket: &OwnedFd, address: SocketAddr) -> Result<SocketAddr, Errno> {
    match address {
        SocketAddr::V4(address) if socket_domain(socket)? == AddressFamily::INET6 => {
            // This fails for a socket that is bound, which has had the option cleared already.
            let _ = set_ipv6_v6only(socket, false);
            Ok((address.ip().to_ipv6_mapped(), address.port()).into())
        }
        _ => Ok(address),
    }
}

/// Nothing rests on this being exact: such an address is replaced with the loopback's, and any other is checked.
fn is_this_host(ip: IpAddr) -> bool {
    let ip = ip.to_canonical();
    ip.is_loopback()
        || ip.is_unspecified()
        || !is_reachable_for_guests(ip) && UdpSocket::bind((ip, 0)).is_ok()
}

fn parse((family, bytes): (i32, Vec<u8>)) -> Result<SocketAddr, Errno> {
    let (port, rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
    let ip = match family {
        libc::AF_INET => rest.first_chunk::<4>().map(|&ip| IpAddr::from(ip)),
        // A flow label comes first.
        libc::AF_INET6 => rest.get(4..).and_then(<[u8]>::first_chunk::<16>).map(|&ip| IpAddr::from(ip)),
        _ => return Err(Errno::AFNOSUPPORT),
    };
    Ok((ip.ok_or(Errno::INVAL)?, u16::from_be_bytes(*port)).into())
}
