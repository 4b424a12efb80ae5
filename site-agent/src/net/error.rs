//! The network's errors, worded for the person who must put them right.

use std::io;
use std::net::SocketAddr;

use common::wire::BadFrame;

use super::{DialError, HandshakeRejection};

/// A failure to listen, to connect, or to use a connection.
#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error("UDP address {0} is taken: stop the agent or program that holds it, or choose another port")]
    PortTaken(SocketAddr),
    #[error("cannot listen on {address}: {cause}; give HOST:PORT with an address of this machine")]
    Listen { address: String, cause: io::Error },
    #[error(transparent)]
    Unreached(#[from] DialError),
    #[error(transparent)]
    Rejected(#[from] HandshakeRejection),
    #[error("the site is not connected")]
    NotConnected,
    #[error("the other site stopped answering")]
    TimedOut,
    #[error("the connection failed: {0}")]
    Connection(#[from] quinn::ConnectionError),
    #[error("the stream failed: {0}")]
    Stream(#[from] io::Error),
    #[error("a message of {bytes} bytes is over the limit of {limit}")]
    TooLong { bytes: usize, limit: usize },
    #[error(transparent)]
    Malformed(#[from] BadFrame),
}
