//! Finding out whether a site can be dialled, by asking a peer to try.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use common::{SiteId, limits};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::connection::{PeerConnection, StreamHeader};
use super::{DialError, ProbeEndpoint, SiteIdentity, handshake, read_frame};

/// A whole dial, and the way there and back.
const DIAL_BACK_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_PROBES: usize = 16;
/// For one peer: room for its owner's checkup beside its own regular try, and the rest after that.
pub const MAX_PROBES_PER_PEER: usize = 3;
/// A slot rests this long after use, which bounds how fast we can be made to send.
const PROBE_COOLDOWN: Duration = Duration::from_secs(1);
const MAX_ANSWER_BYTES: usize = 8 << 10;

/// What a peer found when it tried.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DialBackResult {
    /// Where our connection to it comes from, as it sees that.
    pub seen: IpAddr,
    pub outcome: Result<(), DialError>,
}

pub async fn ask(connection: &PeerConnection, addresses: Vec<String>) -> Option<DialBackResult> {
    let exchange = async {
        let (_send, mut recv) = connection.open(&StreamHeader::DialBack(addresses)).await?;
        read_frame(&mut recv, MAX_ANSWER_BYTES).await
    };
    handshake::with_timeout(DIAL_BACK_TIMEOUT, exchange).await.ok()?
}

pub struct DialBackProber {
    ip: IpAddr,
    identity: Arc<SiteIdentity>,
    permits: Arc<Semaphore>,
}

impl DialBackProber {
    pub fn new(ip: IpAddr, identity: Arc<SiteIdentity>) -> Self {
        Self { ip, identity, permits: Semaphore::new(MAX_PROBES).into() }
    }

    pub fn scout(&self) -> std::io::Result<ProbeEndpoint> {
        ProbeEndpoint::new(self.ip, self.identity.clone())
    }

    /// `None` if we cannot try now. `share` is the asker's own allowance.
    pub async fn probe(
        &self,
        asker: SiteId,
        seen: IpAddr,
        peer_permits: Arc<Semaphore>,
        mut addresses: Vec<String>,
    ) -> Option<DialBackResult> {
        let held_permits =
            (peer_permits.try_acquire_owned().ok()?, self.permits.clone().try_acquire_owned().ok()?);
        addresses.retain(|address| address.len() <= limits::ADDRESS_BYTES);
        let outcome = self.scout().ok()?.connect(asker, &addresses).await.map(drop);
        tokio::spawn(async move {
            tokio::time::sleep(PROBE_COOLDOWN).await;
            drop(held_permits);
        });
        Some(DialBackResult { seen, outcome })
    }
}
