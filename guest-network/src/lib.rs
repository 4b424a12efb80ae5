//! Gives a guest a network of its own, which leads out but not to its host.
//!
//! The guest's network namespace has no link to the host's. One thread stays in the host's, and opens an ordinary
//! socket there for each connection that the guest may make. It learns of those in three ways:
//!
//! - `tun` reads the packets that the guest sends to other machines.
//! - `proxy` takes HTTP requests instead, where the account may not make a tun device.
//! - Listeners on the guest's loopback stand for the host's name servers and opened ports.

mod dns;
mod host;
mod limits;
mod netlink;
mod proxy;
mod reach;
mod relay;
mod resolv_conf;
mod server;
#[allow(unsafe_code)]
mod sys;
mod tun;
mod uploads;

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};

use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::netlink::Netlink;
pub use crate::reach::is_reachable_for_guests;
pub use crate::resolv_conf::name_servers;
use crate::server::{Entrances, Server, Service};
pub use crate::uploads::finish_uploads;

/// What a site's owner lets guests reach.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkPolicy {
    /// Whether guests may connect to other machines, and look up names.
    pub outbound: bool,
    /// The host's TCP ports that are open to guests, who find them on their own loopback.
    pub host_ports: Vec<u16>,
}

impl Default for NetworkPolicy {
    fn default() -> Self {
        Self { outbound: true, host_ports: Vec::new() }
    }
}

/// What a guest's programs must be told in order to use its network.
#[derive(Default)]
pub struct GuestNetwork {
    /// The text of the guest's `/etc/resolv.conf`.
    pub resolv_conf: String,
    /// The variables to set for the guest, over the job's own.
    pub variables: Vec<(String, String)>,
}

/// Moves the calling thread into a new network namespace. A thread stays behind in the host's, and serves the new one
/// for as long as the process lives.
///
/// The caller needs `CAP_SYS_ADMIN` and `CAP_NET_ADMIN` in its user namespace, and must still see the host's files.
/// The process becomes undumpable, since a guest of the same account could otherwise trace the thread that stays.
pub fn isolate(policy: &NetworkPolicy) -> io::Result<GuestNetwork> {
    let needs_server = policy.outbound || !policy.host_ports.is_empty();
    let server = if needs_server { Some((Server::spawn()?, Host::examine())) } else { None };
    sys::unshare_network()?;
    let netlink = Netlink::open()?;
    netlink.bring_up(netlink::LOOPBACK, None)?;
    let mut network = GuestNetwork::default();
    let Some((server, host)) = server else { return Ok(network) };

    let mut entrances = Entrances::default();
    for &port in BTreeSet::from_iter(&policy.host_ports) {
        open_host_port(&mut entrances, port)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot open port {port}: {error}")))?;
    }
    if policy.outbound {
        for (inside, outside) in host.resolv_conf.forwarded_servers() {
            entrances.name_servers.push((UdpSocket::bind(inside)?, outside));
            entrances.listeners.push((TcpListener::bind(inside)?, Service::Forward(vec![outside])));
        }
        network.resolv_conf = host.resolv_conf.text_for_guest();
        entrances.tun = tun::create(&netlink, host.has_ipv6).ok();
        if entrances.tun.is_none() {
            let listener = proxy::listen()?;
            network.variables = proxy::variables(listener.local_addr()?);
            entrances.listeners.push((listener, Service::Proxy));
        }
    }
    server.start(host, entrances)?;
    Ok(network)
}

fn open_host_port(entrances: &mut Entrances, port: u16) -> io::Result<()> {
    if port == 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let ipv4 = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let ipv6 = SocketAddr::from((Ipv6Addr::LOCALHOST, port));
    entrances.forward(TcpListener::bind(ipv4)?, vec![ipv4, ipv6])?;
    // The kernel may have IPv6 switched off.
    if let Ok(listener) = TcpListener::bind(ipv6) {
        entrances.forward(listener, vec![ipv6, ipv4])?;
    }
    Ok(())
}
