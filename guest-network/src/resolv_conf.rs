//! Reads the host's `/etc/resolv.conf`, and writes the guest's.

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
    pub search: Vec<String>,
    options: Vec<String>,
}

impl ResolvConf {
    pub fn of_host() -> Self {
        Self::parse(&String::from_utf8_lossy(&fs::read("/etc/resolv.conf").unwrap_or_default()))
    }

    fn parse(text: &str) -> Self {
        let (mut servers, mut search, mut options) = (Vec::new(), Vec::new(), Vec::new());
        for line in text.lines() {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace();
            match words.next() {
                Some("nameserver") => servers.extend(words.next().and_then(parse_server)),
                Some("search" | "domain") => search = words.map(str::to_owned).collect(),
                Some("options") => options.extend(words.map(str::to_owned)),
                _ => {}
            }
        }
        servers.truncate(MAX_SERVERS);
        if servers.is_empty() {
            servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
        }
        Self { servers, search, options }
    }

    /// Pairs an address on the guest's loopback with each server. So the guest's own resolver fails over among them.
    pub fn forwarded_servers(&self) -> impl Iterator<Item = (SocketAddr, SocketAddr)> {
        (1..=u8::MAX).map(|last| ([127, 0, 53, last], DNS_PORT).into()).zip(self.servers.iter().copied())
    }

    pub fn text_for_guest(&self) -> String {
        let mut text = String::new();
        for (inside, _) in self.forwarded_servers() {
            text += &format!("nameserver {}\n", inside.ip());
        }
        for (keyword, words) in [("search", &self.search), ("options", &self.options)] {
            if !words.is_empty() {
                text += &format!("{keyword} {}\n", words.join(" "));
            }
        }
        text
    }

    /// The number that the last `options NAME:NUMBER` gives.
    pub fn option(&self, name: &str) -> Option<u8> {
        self.options
            .iter()
            .rev()
            .find_map(|option| option.strip_prefix(name)?.strip_prefix(':')?.parse().ok())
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

#[cfg(test)]
mod tests {
    use super::*;

    fn servers(text: &str) -> Vec<String> {
        ResolvConf::parse(text).servers.iter().map(SocketAddr::to_string).collect()
    }

    #[test]
    fn the_first_three_valid_servers_count() {
        let text = "#nameserver 10.0.0.9\nnameserver\nnameserver ten\nnameserver 10.0.0.1 # first\n\
            nameserver fe80::1%7\nnameserver ::1\nnameserver 10.0.0.4";
        assert_eq!(servers(text), ["10.0.0.1:53", "[fe80::1%7]:53", "[::1]:53"]);
    }

    #[test]
    fn a_host_that_names_no_server_asks_its_loopback() {
        assert_eq!(servers(""), ["127.0.0.1:53"]);
    }

    #[test]
    fn the_guest_keeps_the_last_search_list_and_all_options() {
        let text = "domain old\nsearch a.lab b.lab\noptions ndots:2\nnameserver ::1\noptions edns0 ndots:3";
        let host = ResolvConf::parse(text);
        let expected = "nameserver 127.0.53.1\nsearch a.lab b.lab\noptions ndots:2 edns0 ndots:3\n";
        assert_eq!(host.text_for_guest(), expected);
        assert_eq!((host.option("ndots"), host.option("timeout")), (Some(3), None));
    }
}
