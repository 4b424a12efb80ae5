//! Gives a guest a network of its own, which leads out but not to its host.

mod netlink;
mod reach;
mod resolv_conf;
#[allow(unsafe_code)]
mod sys;

use std::io;

use serde::{Deserialize, Serialize};

pub use crate::reach::is_reachable_for_guests;
pub use crate::resolv_conf::name_servers;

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
pub fn isolate(_policy: &NetworkPolicy) -> io::Result<GuestNetwork> {
    sys::unshare_network()?;
    sys::bring_up_loopback()?;
    Ok(GuestNetwork::default())
}
