//! The network between sites: QUIC on one UDP port, where a site is identified by its public key.
//!
//! A connection passes TLS (`tls`) and then the admission handshake (`handshake`). It then becomes the one
//! connection to its peer (`peers`), and a session (`session`) passes what arrives to the daemon's
//! [`NetworkHandler`]. This module sends no keep-alives and repeats no messages: sending to a site dials it, and an
//! unused connection times out.

mod connection;
mod dial;
mod dial_back;
mod error;
mod framing;
mod handler;
mod handshake;
mod handshake_limit;
mod identity;
mod invitation;
mod network;
mod peers;
mod quic_config;
mod remote_info;
mod service;
mod session;
mod shared;
mod socket;
#[cfg(test)]
mod tests;
pub mod tls;
mod version;

pub use dial::{AddressFailure, DialError, resolve};
pub use dial_back::DialBackResult;
pub use error::NetworkError;
pub use framing::{read_frame, write_frame};
pub use handler::{HandshakeRejection, JoinRequest, NetworkHandler, PeerRefusal};
pub use identity::{BadSiteKey, SiteIdentity};
pub use invitation::{BadInvitation, InvitationToken};
pub use network::Network;
pub use quinn::{RecvStream, SendStream};
pub use remote_info::{ClockOffset, ProbeEndpoint, RemoteInfo};
pub use shared::LateBoundNetwork;
pub use socket::SiteSocket;
pub use version::{AgentVersion, RELEASE};

use crate::lock;
