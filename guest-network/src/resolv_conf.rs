//! Reads the host's `/etc/resolv.conf`.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

pub const DNS_PORT: u16 = 53;
/// The C library ignores any further ones.
const MAX_SERVERS: usize = 3;

/// The name servers that the host's programs ask, each with port 53. Guests may reach these, whatever their address.
pub fn name_servers() -> Vec<SocketAddr> {
    ResolvConf::of_host().servers
}

pub struct ResolvConf {
    /// It is never empty.
    pub servers: Vec<SocketAddr>,
}

impl ResolvConf {
    pub fn of_host() -> Self {
        Self::parse(&String::from_utf8_lossy(&fs::read("/etc/resolv.conf").unwrap_or_default()))
    }

    fn parse(text: &str) -> Self {
        let mut servers = Vec::new();
        for line in text.lines() {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
            if words.next() == Some("nameserver") {
                servers.extend(words.next().and_then(parse_server));
            }
        }
        servers.truncate(MAX_SERVERS);
        if servers.is_empty() {
            servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
        }
        Self { servers }
    }
}

fn parse_server(word: &str) -> Option<SocketAddr> {
    let Some((address, zone)) = word.split_once('%') else {
        return Some((word.parse::<IpAddr>().ok()?.to_canonical(), DNS_PORT).into());
    };
    let interface = zone.parse().ok().or_else(|| {
        let handle = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()?;
        netdevice::name_to_index(handle, zone).ok()
    })?;
    Some(SocketAddrV6::new(address.parse().ok()?, DNS_PORT, 0, interface).into())
}
