//! The daemon's handle on the running network.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use common::message::Message;
use common::{SiteId, limits};
use futures_util::future::join_all;
use quinn::{Endpoint, RecvStream, SendStream};
use tokio::time::timeout;

use super::dial_back::Prober;
use super::link::{Close, Link, Opening};
use super::peers::Peers;
use super::{DialBack, Error, Scout, Sighting, dial_back, inquiry, socket};

const FLUSH: Duration = Duration::from_millis(100);
/// For the packets that announce the close to leave.
const FAREWELL: Duration = Duration::from_millis(10);

/// The plain methods work on any thread, never wait, and never call the host.
#[derive(Clone)]
pub struct Net {
    pub(super) endpoint: Endpoint,
    pub(super) address: SocketAddr,
    pub(super) peers: Arc<Peers>,
    pub(super) prober: Arc<Prober>,
}

impl Net {
    /// With no connection, drops the message and dials for a few seconds.
    pub fn send(&self, peer: SiteId, message: Message) {
        let peer = self.peers.entry(peer);
        match peer.link() {
            Some(link) if !link.is_closed() => link.send(&message),
            Some(link) if link.awaits_successor() => {}
            _ => self.peers.dial(&peer),
        }
    }

    /// Closes at once, dropping what is queued. The host hears of it soon after.
    pub fn disconnect(&self, peer: SiteId) {
        if let Some(peer) = self.peers.get(peer) {
            peer.disconnect();
        }
    }

    /// A bulk stream, which ends with the current connection. Waits while too many are open. Does not dial.
    pub async fn open(&self, peer: SiteId) -> Result<(SendStream, RecvStream), Error> {
        self.link(peer).ok_or(Error::NotConnected)?.open(&Opening::Bulk).await
    }

    /// Whether a connected peer can dial us at any of these addresses. `None` if it could not try.
    pub async fn dial_back(&self, peer: SiteId, mut addresses: Vec<String>) -> Option<DialBack> {
        addresses.retain(|address| address.len() <= limits::ADDRESS_BYTES);
        addresses.truncate(limits::ADDRESSES);
        dial_back::ask(&*self.link(peer)?, addresses).await
    }

    /// Asks over the current connection. Does not dial.
    pub async fn inquire(&self, peer: SiteId) -> Result<Sighting, Error> {
        inquiry::ask(&*self.link(peer).ok_or(Error::NotConnected)?).await
    }

    pub fn scout(&self) -> std::io::Result<Scout> {
        self.prober.scout()
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The peers whose connections show no sign of being dead, and where each is.
    pub fn connected(&self) -> Vec<(SiteId, SocketAddr)> {
        let sound = self.peers.links().into_iter().filter(|(_, link)| link.is_sound());
        sound.map(|(peer, link)| (peer, socket::remote(&link.connection))).collect()
    }

    /// Gives queued messages a moment to leave, then closes every connection for good.
    pub async fn close(&self) {
        let links = self.peers.links();
        links.iter().for_each(|(_, link)| link.finish());
        let _ = timeout(FLUSH, join_all(links.iter().map(|(_, link)| link.connection.closed()))).await;
        self.endpoint.close(Close::Done.into(), &[]);
        let _ = timeout(FAREWELL, self.endpoint.wait_idle()).await;
    }

    fn link(&self, peer: SiteId) -> Option<Arc<Link>> {
        self.peers.get(peer)?.link()
    }
}
