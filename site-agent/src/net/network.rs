//! The daemon's handle on the running network.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use common::message::Message;
use common::{SiteId, limits};
use futures_util::future::join_all;
use quinn::{Endpoint, RecvStream, SendStream};
use tokio::time::timeout;

use super::connection::{CloseCode, PeerConnection, StreamHeader};
use super::dial_back::DialBackProber;
use super::peers::PeerTable;
use super::{DialBackResult, NetworkError, ProbeEndpoint, RemoteInfo, dial_back, remote_info, socket};

/// How long queued messages get to leave when the network closes.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(100);
/// How long the packets that announce the close get to leave.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(10);

/// A handle on the running network. Its synchronous methods work on any thread, never wait, and never call the
/// handler.
#[derive(Clone)]
pub struct Network {
    pub(super) endpoint: Endpoint,
    pub(super) address: SocketAddr,
    pub(super) peers: Arc<PeerTable>,
    pub(super) prober: Arc<DialBackProber>,
}

impl Network {
    /// Queues a message. If there is no connection, this drops the message and dials the peer for a few seconds.
    pub fn send(&self, peer: SiteId, message: Message) {
        let peer = self.peers.entry(peer);
        match peer.connection() {
            Some(connection) if !connection.is_closed() => connection.send(&message),
            Some(connection) if connection.awaits_replacement() => {}
            _ => self.peers.dial(&peer),
        }
    }

    /// Closes the connection at once, dropping what is queued. The handler is told soon afterwards.
    pub fn disconnect(&self, peer: SiteId) {
        if let Some(peer) = self.peers.get(peer) {
            peer.disconnect();
        }
    }

    /// Opens a bulk stream, which ends with the current connection. This waits while too many are open, and does
    /// not dial.
    pub async fn open(&self, peer: SiteId) -> Result<(SendStream, RecvStream), NetworkError> {
        self.connection(peer).ok_or(NetworkError::NotConnected)?.open(&StreamHeader::Bulk).await
    }

    /// Asks a connected peer whether it can dial this site at any of these addresses. Returns `None` if it could
    /// not try.
    pub async fn dial_back(&self, peer: SiteId, mut addresses: Vec<String>) -> Option<DialBackResult> {
        addresses.retain(|address| address.len() <= limits::ADDRESS_BYTES);
        addresses.truncate(limits::ADDRESSES);
        dial_back::ask(&*self.connection(peer)?, addresses).await
    }

    /// Asks a peer for its release and its clock over the current connection. This does not dial.
    pub async fn inquire(&self, peer: SiteId) -> Result<RemoteInfo, NetworkError> {
        remote_info::ask(&*self.connection(peer).ok_or(NetworkError::NotConnected)?).await
    }

    /// Opens a temporary endpoint on a new port, for testing whether other sites can be dialled.
    pub fn scout(&self) -> std::io::Result<ProbeEndpoint> {
        self.prober.new_endpoint()
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Returns the peers whose connections show no sign of being dead, with their addresses.
    pub fn connected(&self) -> Vec<(SiteId, SocketAddr)> {
        let healthy = self.peers.connections().into_iter().filter(|(_, connection)| connection.is_healthy());
        healthy.map(|(peer, connection)| (peer, socket::remote(&connection.quic))).collect()
    }

    /// Gives queued messages a moment to leave, then closes every connection for good.
    pub async fn close(&self) {
        let connections = self.peers.connections();
        for (_, connection) in &connections {
            connection.finish();
        }
        let _ = timeout(
            FLUSH_TIMEOUT,
            join_all(connections.iter().map(|(_, connection)| connection.quic.closed())),
        )
        .await;
        self.endpoint.close(CloseCode::Done.into(), &[]);
        let _ = timeout(CLOSE_TIMEOUT, self.endpoint.wait_idle()).await;
    }

    fn connection(&self, peer: SiteId) -> Option<Arc<PeerConnection>> {
        self.peers.get(peer)?.connection()
    }
}
