//! Finds out whether this site can be dialled, by asking a peer to try.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use common::{SiteId, limits};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::connection::{PeerConnection, StreamHeader};
use super::{DialError, ProbeEndpoint, SiteIdentity, handshake, read_frame};

/// Long enough for a whole dial and a round trip.
const DIAL_BACK_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_PROBES: usize = 16;
/// Enough for a peer's `gridlb doctor` and its regular check at once, while an earlier probe cools down.
pub const MAX_PROBES_PER_PEER: usize = 3;
/// How long a finished probe still counts against the limits. This bounds how fast peers can make this site send.
const PROBE_COOLDOWN: Duration = Duration::from_secs(1);
const MAX_ANSWER_BYTES: usize = 8 << 10;

/// What a peer found when it tried to dial this site.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DialBackResult {
    /// The address that the peer sees this site's connection come from.
    pub seen: IpAddr,
    pub outcome: Result<(), DialError>,
}

/// Asks the peer to dial this site at `addresses`. Returns `None` if it could not try, or did not answer.
pub async fn ask(connection: &PeerConnection, addresses: Vec<String>) -> Option<DialBackResult> {
    let exchange = async {
        let (_send, mut recv) = connection.open(&StreamHeader::DialBack(addresses)).await?;
        read_frame(&mut recv, MAX_ANSWER_BYTES).await
    };
    handshake::with_timeout(DIAL_BACK_TIMEOUT, exchange).await.ok()?
}

/// Dials peers that ask to be dialled back, a limited number at a time.
pub struct DialBackProber {
    ip: IpAddr,
    identity: Arc<SiteIdentity>,
    permits: Arc<Semaphore>,
}

impl DialBackProber {
    pub fn new(ip: IpAddr, identity: Arc<SiteIdentity>) -> Self {
        Self { ip, identity, permits: Semaphore::new(MAX_PROBES).into() }
    }

    pub fn new_endpoint(&self) -> std::io::Result<ProbeEndpoint> {
        ProbeEndpoint::new(self.ip, self.identity.clone())
    }

    /// Dials `asker` at `addresses`. Returns `None` if this site cannot try now. `peer_permits` is the asker's own
    /// limit.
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
        let outcome = self.new_endpoint().ok()?.connect(asker, &addresses).await.map(drop);
        tokio::spawn(async move {
            tokio::time::sleep(PROBE_COOLDOWN).await;
            drop(held_permits);
        });
        Some(DialBackResult { seen, outcome })
    }
}
