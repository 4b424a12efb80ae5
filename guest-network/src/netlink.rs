//! Looks up routes and sets up interfaces, in the calling thread's network namespace.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

/// The index of the loopback interface, in every namespace.
pub const LOOPBACK: u32 = 1;

const HEADER_BYTES: usize = 16;
/// The size of `struct rtmsg`.
const ROUTE_BYTES: usize = 12;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;
const CREATE: libc::c_int = libc::NLM_F_ACK | libc::NLM_F_CREATE;

pub struct Netlink(OwnedFd);

/// How the kernel would send a packet.
pub struct Route {
    /// One of the `RTN_` constants.
    pub kind: u8,
    pub interface: Option<String>,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    /// Does what `ip route get` does.
    pub fn route_to(&self, address: IpAddr) -> io::Result<Route> {
        let (family, octets) = family_and_octets(address);
        let mut body = [0; ROUTE_BYTES];
        body[..2].copy_from_slice(&[family, 8 * octets.len() as u8]);
        let answer = self.ask(libc::RTM_GETROUTE, 0, &[&body, &attribute(libc::RTA_DST, &octets)])?;
        let (route, attributes) = answer.split_at_checked(ROUTE_BYTES).ok_or(io::ErrorKind::InvalidData)?;
        let interface = match find_attribute(attributes, libc::RTA_OIF).and_then(<[u8]>::first_chunk) {
            Some(index) => Some(rustix::net::netdevice::index_to_name(&self.0, u32::from_ne_bytes(*index))?),
            None => None,
        };
        Ok(Route { kind: route[7], interface })
    }

    pub fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, name)?)
    }

    pub fn bring_up(&self, interface: u32, mtu: Option<u32>) -> io::Result<()> {
        let mtu = mtu.map(|mtu| attribute(libc::IFLA_MTU, &mtu.to_ne_bytes())).unwrap_or_default();
        self.set_link(interface, libc::IFF_UP as u32, &mtu)
    }

    /// An interface with a link-local IPv6 address keeps asking for routers.
    pub fn forgo_link_local_address(&self, interface: u32) -> io::Result<()> {
        let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
        self.set_link(interface, 0, &attribute(libc::IFLA_AF_SPEC, &attribute(libc::AF_INET6 as u16, &mode)))
    }

    fn set_link(&self, interface: u32, flags: u32, attributes: &[u8]) -> io::Result<()> {
        let link = [0, interface, flags, flags].map(u32::to_ne_bytes);
        self.ask(libc::RTM_SETLINK, libc::NLM_F_ACK, &[link.as_flattened(), attributes])?;
        Ok(())
    }

    pub fn add_address(&self, interface: u32, address: IpAddr, prefix_length: u8) -> io::Result<()> {
        let (family, octets) = family_and_octets(address);
        let interface = interface.to_ne_bytes();
        let header = [family, prefix_length, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
        self.ask(libc::RTM_NEWADDR, CREATE, &[&header, &interface, &attribute(libc::IFA_LOCAL, &octets)])?;
        if address.is_ipv6() {
            // The kernel adds this route too, but in the background, and drops the address's packets until then.
            let local = route(family, 128, libc::RT_TABLE_LOCAL, libc::RT_SCOPE_HOST, libc::RTN_LOCAL);
            let attributes = [attribute(libc::RTA_OIF, &interface), attribute(libc::RTA_DST, &octets)];
            self.ask(libc::RTM_NEWROUTE, CREATE, &[&local, &attributes.concat()])?;
        }
        Ok(())
    }

    /// `family` is one of the `AF_` constants.
    pub fn add_default_route(&self, interface: u32, family: libc::c_int) -> io::Result<()> {
        let default = route(family as u8, 0, libc::RT_TABLE_MAIN, libc::RT_SCOPE_LINK, libc::RTN_UNICAST);
        self.ask(
            libc::RTM_NEWROUTE,
            CREATE,
            &[&default, &attribute(libc::RTA_OIF, &interface.to_ne_bytes())],
        )?;
        Ok(())
    }

    /// Sends one request, and returns the body of its answer. The kernel answers before `send` returns.
    fn ask(&self, kind: u16, flags: libc::c_int, parts: &[&[u8]]) -> io::Result<Vec<u8>> {
        let body = parts.concat();
        let length = (HEADER_BYTES + body.len()) as u32;
        let flags = (flags | libc::NLM_F_REQUEST) as u16;
        let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body];
        send(&self.0, &request.concat(), SendFlags::empty())?;

        let mut answer = [0; 1024];
        let (length, _) = recv(&self.0, &mut answer, RecvFlags::DONTWAIT)?;
        let body = answer.get(HEADER_BYTES..length).ok_or(io::ErrorKind::InvalidData)?;
        if u16::from_ne_bytes([answer[4], answer[5]]) == libc::NLMSG_ERROR as u16 {
            let code = i32::from_ne_bytes(*body.first_chunk().ok_or(io::ErrorKind::InvalidData)?);
            if code != 0 {
                return Err(io::Error::from_raw_os_error(-code));
            }
        }
        Ok(body.to_vec())
    }
}

fn family_and_octets(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().to_vec()),
    }
}

/// A `struct rtmsg`.
fn route(family: u8, prefix_length: u8, table: u8, scope: u8, kind: u8) -> [u8; ROUTE_BYTES] {
    [family, prefix_length, 0, 0, table, libc::RTPROT_BOOT, scope, kind, 0, 0, 0, 0]
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn find_attribute(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d] = *attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) == kind {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}
