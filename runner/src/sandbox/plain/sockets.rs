//! Decides which sockets a guest may make, and passes their `bind`, `listen` and `connect` on by family.
//!
//! A guest gets only kinds that reach nothing without those three calls. A datagram can be sent to any address that
//! lies in memory, so it gets no UDP.

use std::ffi::c_long;
use std::os::fd::OwnedFd;

use landlock::ABI;
use libc::{
    AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, EACCES, EAFNOSUPPORT, ENOPROTOOPT, EOPNOTSUPP, EPROTONOSUPPORT,
    SOCK_DGRAM, SOCK_STREAM, SYS_bind, SYS_connect, SYS_listen, SYS_socket, SYS_socketpair,
};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::addr::SocketAddrArg;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::sockopt::{Timeout, socket_domain, socket_timeout};
use rustix::net::{self, AddressFamily};

use super::call::{Answer, CAN_COPY_FDS, Call, DONE};
use super::ruleset::HAS_SCOPES;
use super::supervisor::Task;
use super::{tcp, unix};
use crate::sandbox::LANDLOCK;
use crate::sandbox::seccomp::ArgumentTest::{AnyBit, Is, IsNot, Masked};
use crate::sandbox::seccomp::BpfProgram;

pub(super) const CALLS: [c_long; 4] = [SYS_socket, SYS_bind, SYS_listen, SYS_connect];

/// The bits of a socket's type that are not flags.
const TYPE_BITS: u32 = 0xf;

/// The options that could lead a connection elsewhere than to the address that was checked.
const REROUTING_OPTIONS: [(i32, i32); 7] = [
    (libc::SOL_SOCKET, libc::SO_BINDTODEVICE),
    (libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX),
    (libc::IPPROTO_IP, libc::IP_OPTIONS),
    (libc::IPPROTO_IPV6, libc::IPV6_RTHDR),
    (libc::IPPROTO_IPV6, libc::IPV6_2292PKTOPTIONS),
    (libc::IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT),
    (libc::IPPROTO_TCP, libc::TCP_ULP),
];

pub(super) fn add_rules(filter: &mut BpfProgram) {
    let families = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].map(i32::cast_unsigned);
    filter.refuse_unless(SYS_socket, 0, &families, EAFNOSUPPORT);
    filter.refuse_unless(SYS_socketpair, 0, &[AF_UNIX as u32], EAFNOSUPPORT);
    // The C library asks for the machine's addresses in this way.
    let other_netlink = [Is(0, AF_NETLINK as u32), IsNot(2, libc::NETLINK_ROUTE as u32)];
    filter.refuse_if_all(SYS_socket, &other_netlink, EPROTONOSUPPORT);
    for family in [AF_INET, AF_INET6].map(|family| Is(0, family as u32)) {
        if *CAN_COPY_FDS {
            filter.supervise_if(SYS_socket, &[family, Masked(1, TYPE_BITS, SOCK_DGRAM as u32), Is(2, 0)]);
        }
        filter.refuse_if_all(SYS_socket, &[family, AnyBit(1, TYPE_BITS & !SOCK_STREAM as u32)], EACCES);
        let not_tcp = [family, IsNot(2, 0), IsNot(2, libc::IPPROTO_TCP as u32)];
        filter.refuse_if_all(SYS_socket, &not_tcp, EPROTONOSUPPORT);
    }
    if *LANDLOCK < ABI::V9 || !*HAS_SCOPES {
        // Even half of a datagram pair can send to any address. Of the types, only DGRAM and RAW have this bit.
        for call in [SYS_socket, SYS_socketpair] {
            filter.refuse_if_all(call, &[Is(0, AF_UNIX as u32), AnyBit(1, SOCK_DGRAM as u32)], EACCES);
        }
    }
    // With TCP Fast Open, sending connects.
    for (call, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)] {
        filter.refuse_if(call, AnyBit(flags, libc::MSG_FASTOPEN as u32), EOPNOTSUPP);
    }
    // The stand-in for a UDP socket would answer these with SIGPIPE.
    for length in [size_of::<libc::sockaddr_in>(), size_of::<libc::sockaddr_in6>()] {
        filter.refuse_if(libc::SYS_sendto, Is(5, length as u32), EACCES);
    }
    for (level, name) in REROUTING_OPTIONS {
        filter.refuse_if_all(libc::SYS_setsockopt, &[Is(1, level as u32), Is(2, name as u32)], ENOPROTOOPT);
    }
    filter.supervise(&[SYS_bind, SYS_listen, SYS_connect]);
}

pub(super) fn decide(call: &Call, task: &mut Task) -> Result<Answer, Errno> {
    if call.number() == SYS_socket {
        return tcp::stand_in_for_udp(call);
    }
    if !*CAN_COPY_FDS {
        return if call.number() == SYS_connect { tcp::connect_anew(call, task) } else { Err(Errno::ACCESS) };
    }
    let socket = call.copy_fd(call.int(0))?;
    match (socket_domain(&socket)?, call.number()) {
        (AddressFamily::INET | AddressFamily::INET6, _) => tcp::decide(call, task, &socket),
        (AddressFamily::UNIX, _) => unix::decide(call, task, &socket),
        // The kernel chooses the address, and the socket joins no group.
        (AddressFamily::NETLINK, SYS_bind) => {
            net::bind(&socket, &SocketAddrNetlink::new(0, 0)).map(|()| DONE)
        }
        _ => Err(Errno::ACCESS),
    }
}

/// The family of the address in a `bind` or a `connect`, and the bytes after that.
pub(super) fn read_address(call: &Call) -> Result<(i32, Vec<u8>), Errno> {
    let length = call.int(2).cast_unsigned() as usize;
    if !(size_of::<libc::sa_family_t>()..=size_of::<libc::sockaddr_storage>()).contains(&length) {
        return Err(Errno::INVAL);
    }
    let mut bytes = vec![0; length];
    call.read(1, &mut bytes)?;
    Ok((u16::from_ne_bytes([bytes[0], bytes[1]]).into(), bytes.split_off(2)))
}

/// Connects without blocking. If the guest expects to block, its call is postponed until there is a result.
pub(super) fn connect(call: &Call, socket: &OwnedFd, address: &impl SocketAddrArg) -> Result<Answer, Errno> {
    if fcntl_getfl(socket)?.contains(OFlags::NONBLOCK) {
        return net::connect(socket, address).map(|()| DONE);
    }
    ioctl_fionbio(socket, true)?;
    // A connection on the loopback is made at once, but only a second call says so.
    let result = match net::connect(socket, address) {
        Err(Errno::INPROGRESS) => net::connect(socket, address),
        result => result,
    };
    ioctl_fionbio(socket, false)?;
    let is_late = socket_timeout(socket, Timeout::Send)?.is_some_and(|limit| call.age >= limit);
    match result {
        Err(Errno::ALREADY | Errno::AGAIN) if !is_late => Ok(Answer::Later),
        Err(Errno::ALREADY) => Err(Errno::INPROGRESS),
        result => result.map(|()| DONE),
    }
}
