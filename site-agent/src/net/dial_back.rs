//! Finding out whether a site can be dialled, by asking a peer to try.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use common::{SiteId, limits};
use quinn::{Endpoint, EndpointConfig};
use tokio::sync::Semaphore;

use super::link::{Link, Opening};
use super::{Identity, dial, door, read_frame, socket};

/// A whole dial, and the way there and back.
const PATIENCE: Duration = Duration::from_secs(8);
const AT_ONCE: usize = 16;
/// A slot rests this long after use, which bounds how fast we can be made to send.
const REST: Duration = Duration::from_secs(1);

pub async fn ask(link: &Link, addresses: Vec<String>) -> Option<bool> {
    let exchange = async {
        let (_send, mut recv) = link.open(&Opening::DialBack(addresses)).await?;
        read_frame::<Option<bool>>(&mut recv, 2).await
    };
    door::patiently(PATIENCE, exchange).await.ok()?
}

pub struct Prober {
    ip: IpAddr,
    slots: Arc<Semaphore>,
}

impl Prober {
    pub fn new(ip: IpAddr) -> Self {
        Self { ip, slots: Semaphore::new(AT_ONCE).into() }
    }

    /// `None` if we cannot try now. `share` is the asker's own allowance.
    pub async fn probe(
        &self,
        identity: &Identity,
        asker: SiteId,
        share: Arc<Semaphore>,
        mut addresses: Vec<String>,
    ) -> Option<bool> {
        let permits = (share.try_acquire_owned().ok()?, self.slots.clone().try_acquire_owned().ok()?);
        addresses.retain(|address| address.len() <= limits::ADDRESS_BYTES);
        let reached = match self.fresh_endpoint() {
            Ok(endpoint) => Some(dial::reach(&endpoint, identity, asker, || addresses.clone()).await.is_ok()),
            Err(_) => None,
        };
        tokio::spawn(async move {
            tokio::time::sleep(REST).await;
            drop(permits);
        });
        reached
    }

    /// On a new port, because a NAT lets in packets from the one that the asker has dialled.
    fn fresh_endpoint(&self) -> std::io::Result<Endpoint> {
        socket::endpoint(SocketAddr::new(self.ip, 0), EndpointConfig::default(), None)
    }
}
