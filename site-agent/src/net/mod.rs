//! The network between sites: QUIC on one UDP port, where a site is its key.
//!
//! A connection passes TLS (`tls`) and the door (`door`), and then becomes the one link (`link`) to its
//! peer (`peers`). Nothing is kept alive or sent again here: sending dials, and silence idles out.

mod dial;
mod dial_back;
mod door;
mod error;
mod frame;
mod handle;
mod hello;
mod host;
mod identity;
mod inquiry;
mod link;
mod peers;
mod service;
mod socket;
#[cfg(test)]
mod tests;
pub mod tls;
mod token;
mod transport;

pub use dial::{Miss, Unreached, resolve};
pub use dial_back::DialBack;
pub use error::Error;
pub use frame::{read_frame, write_frame};
pub use handle::Net;
pub use hello::{RELEASE, Version};
pub use host::{Application, Host, Refusal, Rejection};
pub use identity::{BadKey, Identity};
pub use inquiry::{Offset, Scout, Sighting};
pub use quinn::{RecvStream, SendStream};
pub use socket::Socket;
pub use token::{BadToken, Token};

use crate::lock;
