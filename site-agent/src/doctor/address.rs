//! What this machine can tell by itself of an address that it advertises.

use std::fmt;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use crate::net;

/// A dead name server must not hold up the rest.
const LOOKUP: Duration = Duration::from_secs(3);

pub struct Advertised {
    pub text: String,
    /// What it stands for here, with each one's flaw. Empty if it cannot be looked up.
    pub targets: Vec<(IpAddr, Option<Flaw>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Unresolved,
    Loopback,
    OtherSite,
    /// With the one on which the agent listens.
    WrongPort(u16),
    NotListening(IpAddr),
    /// Right only if a router forwards it here.
    Foreign,
}

impl Advertised {
    pub async fn new(text: String, listen: SocketAddr) -> Self {
        let found = look_up(&text).await;
        Self { text, targets: found.into_iter().map(|at| (at.ip(), flaw(at, listen))).collect() }
    }

    pub fn leads_to(&self, ip: IpAddr) -> bool {
        self.targets.iter().any(|&(target, _)| target == ip)
    }

    /// For a dialer on this machine, or else on another. `None` if the address leads to the agent.
    pub fn flaw(&self, is_from_here: bool) -> Option<Flaw> {
        let mut flaws = self.targets.iter().filter(|(ip, _)| is_from_here || !ip.is_loopback());
        match flaws.next() {
            None if self.targets.is_empty() => Some(Flaw::Unresolved),
            None => Some(Flaw::Loopback),
            Some(&(_, first)) => first.filter(|_| flaws.all(|(_, flaw)| flaw.is_some())),
        }
    }
}

pub async fn look_up(address: &str) -> Vec<SocketAddr> {
    let found = tokio::time::timeout(LOOKUP, net::resolve(address.into())).await;
    found.ok().and_then(Result::ok).unwrap_or_default()
}

pub fn is_this_machine(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

fn flaw(target: SocketAddr, listen: SocketAddr) -> Option<Flaw> {
    let is_heard = match listen.ip() {
        ip if ip.is_unspecified() => ip.is_ipv6() || target.is_ipv4(),
        ip => ip == target.ip(),
    };
    if !is_this_machine(target.ip()) {
        Some(Flaw::Foreign)
    } else if target.port() != listen.port() {
        Some(Flaw::WrongPort(listen.port()))
    } else {
        (!is_heard).then_some(Flaw::NotListening(listen.ip()))
    }
}

impl fmt::Display for Flaw {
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
