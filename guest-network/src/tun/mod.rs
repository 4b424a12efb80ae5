//! The guest's way out through a tun device: reads its packets, and hands each to TCP or UDP.

mod device;
mod packet;
mod stream;
mod tcp;
mod udp;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Semaphore;
use tokio::task::coop::consume_budget;

use self::packet::{Content, Packet};
use crate::host::Host;
use crate::netlink::{LOOPBACK, Netlink};
use crate::sys;

/// Scripts that name an interface mostly name this one.
const NAME: &str = "eth0";
/// It is the largest there is, so that the guest need not split datagrams.
const MTU: u16 = u16::MAX;
/// RFC 7335 keeps 192.0.0.0/29 for use within one machine, so no LAN has it.
const GUEST_IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
const ROUTER_IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
/// With a unique local address, the guest's programs try IPv4 first.
const GUEST_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd67, 0x7269, 0x646c, 0, 0, 0, 0, 2);
const ROUTER_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd67, 0x7269, 0x646c, 0, 0, 0, 0, 1);

/// Makes the device in the calling thread's network namespace, and routes everything to it.
pub fn create(netlink: &Netlink, has_ipv6: bool) -> io::Result<OwnedFd> {
    let device = sys::create_tun(NAME)?;
    let interface = netlink.index_of(NAME)?;
    // The steps for IPv6 fail where the kernel has it switched off.
    let _ = netlink.forgo_link_local_address(interface);
    netlink.bring_up(interface, Some(MTU.into()))?;
    netlink.add_address(interface, GUEST_IPV4.into(), 29)?;
    netlink.add_default_route(interface, libc::AF_INET)?;
    // Open MPI would choose an IPv6 address of the device's, and then find no way between its processes.
    if has_ipv6 && netlink.add_address(LOOPBACK, GUEST_IPV6.into(), 128).is_ok() {
        let _ = netlink.add_default_route(interface, libc::AF_INET6);
    }
    Ok(device)
}

pub async fn serve(device: OwnedFd, host: Rc<Host>, connections: Arc<Semaphore>) -> io::Result<()> {
    let tun = Tun(Rc::new(sys::watch_for_input(device)?));
    let tcp = tcp::Connections::new(tun.clone(), host.clone(), connections);
    let udp = udp::Flows::new(tun.clone(), host);
    let mut buffer = vec![0; MTU.into()];
    loop {
        let read = |device: &OwnedFd| Ok(rustix::io::read(device, &mut buffer[..])?);
        let length = tun.0.async_io(Interest::READABLE, read).await?;
        if let Some(packet) = Packet::parse(&buffer[..length]) {
            match &packet.content {
                Content::Tcp(segment) => tcp.receive(&packet, segment),
                Content::Udp(payload) => udp.receive(&packet, payload),
            }
        }
        consume_budget().await;
    }
}

#[derive(Clone)]
struct Tun(Rc<AsyncFd<OwnedFd>>);

impl Tun {
    /// The guest's kernel takes the packet within this call. If it cannot, the packet is lost, as on any link.
    fn send(&self, packet: &[u8]) {
        let _ = rustix::io::write(self.0.get_ref(), packet);
    }
}
