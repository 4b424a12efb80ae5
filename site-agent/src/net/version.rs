//! The version that each end of a connection writes first.
//!
//! Every release must be able to read it, so its form never changes: the protocol version as four bytes, high byte
//! first, then one byte of length, and then the release as text.

use std::fmt;

use common::wire;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::NetworkError;

/// This program's release, such as `0.2.0`.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The protocol version and the release of a site's agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentVersion {
    /// Two sites talk only if their protocol versions are equal.
    pub protocol: u32,
    pub release: String,
}

impl AgentVersion {
    pub fn ours() -> Self {
        Self { protocol: wire::VERSION, release: RELEASE.into() }
    }

    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> Result<(), NetworkError> {
        let length = u8::try_from(self.release.len()).unwrap_or(u8::MAX);
        let release = &self.release.as_bytes()[..length.into()];
        Ok(stream.write_all(&[&self.protocol.to_be_bytes()[..], &[length], release].concat()).await?)
    }

    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Result<Self, NetworkError> {
        let protocol = stream.read_u32().await?;
        let mut text = vec![0; stream.read_u8().await?.into()];
        stream.read_exact(&mut text).await?;
        // Anyone can send this text and it ends up in logs, so control characters are dropped.
        let release = text.into_iter().filter(u8::is_ascii_graphic).map(char::from).collect();
        Ok(Self { protocol, release })
    }
}

impl fmt::Display for AgentVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gridlb {} (protocol {})", self.release, self.protocol)
    }
}
