//! What this machine can tell by itself of an address that it advertises.

use std::fmt;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use crate::net;

/// A dead name server must not hold up the rest.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// An address at which this site tells the others to dial it.
pub struct AdvertisedAddress {
    pub text: String,
    /// The IP addresses that it resolves to here, each with its problem. This is empty if it cannot be looked
    /// up.
    pub targets: Vec<(IpAddr, Option<AddressProblem>)>,
}

/// Why an advertised address may not lead to this agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressProblem {
    Unresolved,
    Loopback,
    OtherSite,
    /// The agent listens on this port instead.
    WrongPort(u16),
    /// The agent listens only on this other address.
    NotListening(IpAddr),
    /// The address is not this machine's, so it is right only if a router forwards it here.
    Foreign,
}

impl AdvertisedAddress {
    pub async fn new(text: String, listen: SocketAddr) -> Self {
        let found = look_up(&text).await;
        Self { text, targets: found.into_iter().map(|at| (at.ip(), problem(at, listen))).collect() }
    }

    pub fn leads_to(&self, ip: IpAddr) -> bool {
        self.targets.iter().any(|&(target, _)| target == ip)
    }

    /// Returns the problem for a dialer on this machine, or else on another. It is `None` if the address
    /// leads to the agent.
    pub fn problem(&self, is_from_here: bool) -> Option<AddressProblem> {
        let mut problems = self.targets.iter().filter(|(ip, _)| is_from_here || !ip.is_loopback());
        match problems.next() {
            None if self.targets.is_empty() => Some(AddressProblem::Unresolved),
            None => Some(AddressProblem::Loopback),
            Some(&(_, first)) if problems.all(|(_, problem)| problem.is_some()) => first,
            Some(_) => None,
        }
    }
}

pub async fn look_up(address: &str) -> Vec<SocketAddr> {
    let found = tokio::time::timeout(LOOKUP_TIMEOUT, net::resolve(address.into())).await;
    found.ok().and_then(Result::ok).unwrap_or_default()
}

pub fn is_this_machine(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

fn problem(target: SocketAddr, listen: SocketAddr) -> Option<AddressProblem> {
    let is_heard = match listen.ip() {
        ip if ip.is_unspecified() => ip.is_ipv6() || target.is_ipv4(),
        ip => ip == target.ip(),
    };
    if !is_this_machine(target.ip()) {
        Some(AddressProblem::Foreign)
    } else if target.port() != listen.port() {
        Some(AddressProblem::WrongPort(listen.port()))
    } else {
        (!is_heard).then_some(AddressProblem::NotListening(listen.ip()))
    }
}

impl fmt::Display for AddressProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unresolved => write!(f, "cannot be looked up"),
            Self::Loopback => write!(f, "is loopback, which only this machine can dial"),
            Self::OtherSite => write!(f, "leads to a different site"),
            Self::WrongPort(port) => write!(f, "has the wrong port, as the agent listens on {port}"),
            Self::NotListening(ip) => write!(f, "is not served, as the agent listens only on {ip}"),
            Self::Foreign => write!(f, "is not an address of this machine"),
        }
    }
}
