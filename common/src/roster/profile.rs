//! What a site tells the grid about itself.

use serde::{Deserialize, Serialize};

use crate::{Capacity, SandboxProfile};

/// What a site says of itself. It is stored and signed, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteProfile {
    pub capacity: Capacity,
    /// Each address is `HOST:PORT`.
    pub addresses: Vec<String>,
    pub reachability: Reachability,
    #[serde(default)]
    pub sandbox: SandboxProfile,
}

/// Whether other sites can open a connection to a site. Any site can dial out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reachability {
    Dialable,
    /// The site is behind NAT or a firewall, or has no address.
    #[default]
    OutboundOnly,
}

impl Reachability {
    pub fn is_dialable(self) -> bool {
        self == Self::Dialable
    }

    /// Whether the site may be master or backup. Every other site must be able to reach those.
    pub fn can_hold_role(self) -> bool {
        self.is_dialable()
    }

    /// Whether one of the two sites can open a connection to the other.
    pub fn can_connect_with(self, other: Self) -> bool {
        self.is_dialable() || other.is_dialable()
    }
}
