//! Limits how many incoming handshakes are under way, so that strangers cannot keep members from connecting.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use common::limits;
use quinn::{Endpoint, Incoming};

/// The most incoming connections that may be waiting for admission.
const MAX_HANDSHAKES: usize = 256;
/// Once this many are under way, a dialer must first prove that it receives packets at its address.
const MAX_UNVALIDATED_HANDSHAKES: usize = 32;
/// The limit for one address, or one IPv6 network, so that a single host cannot shut out the others.
const MAX_HANDSHAKES_PER_HOST: usize = 64;
const MAX_CONNECTIONS: usize = 2 * limits::SITES;

/// Counts the incoming handshakes that are under way, by the host that they come from.
#[derive(Default)]
pub struct HandshakeLimiter {
    /// Each permit holds a clone of its host's `Arc`, so the reference count is the number of handshakes plus one.
    hosts: HashMap<IpAddr, Arc<()>>,
}

/// Counts as one handshake until it is dropped.
pub struct HandshakePermit {
    _host: Arc<()>,
}

impl HandshakeLimiter {
    /// Returns the connection if its handshake may start. Otherwise this refuses the dialer, or asks it to prove
    /// its address.
    pub fn admit(&mut self, incoming: Incoming, endpoint: &Endpoint) -> Option<(Incoming, HandshakePermit)> {
        let under_way = |host: &Arc<()>| Arc::strong_count(host) - 1;
        self.hosts.retain(|_, host| under_way(host) > 0);
        let total: usize = self.hosts.values().map(under_way).sum();
        if total >= MAX_UNVALIDATED_HANDSHAKES && !incoming.remote_address_validated() {
            let _ = incoming.retry();
            return None;
        }
        let host = self.hosts.entry(host_key(incoming.remote_address().ip())).or_default();
        if endpoint.open_connections() >= MAX_CONNECTIONS
            || total >= MAX_HANDSHAKES
            || under_way(host) >= MAX_HANDSHAKES_PER_HOST
        {
            incoming.refuse();
            return None;
        }
        Some((incoming, HandshakePermit { _host: host.clone() }))
    }
}

/// One IPv6 host can use any address in its /64 network, so the network counts as the host.
fn host_key(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        ip => ip,
    }
}
