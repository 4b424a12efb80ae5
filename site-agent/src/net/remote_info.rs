//! Asks another site for its release and its clock, which changes nothing at either end.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use common::{SiteId, WallTime};
use quinn::{Connection, Endpoint, EndpointConfig};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::connection::{PeerConnection, StreamHeader};
use super::{DialError, NetworkError, SiteIdentity, dial, handshake, read_frame, socket};

const INQUIRY_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ANSWER_BYTES: usize = 16;

/// What an inquiry found out about another site.
#[derive(Clone, Debug)]
pub struct RemoteInfo {
    pub release: String,
    /// Where the answer came from.
    pub address: SocketAddr,
    pub clock: ClockOffset,
}

/// The least by which another site's clock differs from this site's, allowing for the time that its answer took.
#[derive(Clone, Copy, Debug)]
pub enum ClockOffset {
    Ahead(Duration),
    Behind(Duration),
}

/// The answer to an inquiry: the time on the answering site's clock.
#[derive(Serialize, Deserialize)]
pub struct ClockReading(WallTime);

impl ClockReading {
    pub fn now() -> Self {
        Self(SystemTime::now().into())
    }
}

/// A temporary endpoint for testing whether a site can be dialled. It uses a new port, because NAT and firewalls
/// let in packets from a port that the other site has already dialled.
pub struct ProbeEndpoint {
    endpoint: Endpoint,
    identity: Arc<SiteIdentity>,
}

impl ProbeEndpoint {
    pub fn new(ip: IpAddr, identity: Arc<SiteIdentity>) -> io::Result<Self> {
        let endpoint = socket::endpoint(SocketAddr::new(ip, 0), EndpointConfig::default(), None)?;
        Ok(Self { endpoint, identity })
    }

    pub async fn inquire(
        &self,
        grid: SiteId,
        site: SiteId,
        addresses: &[String],
    ) -> Result<RemoteInfo, NetworkError> {
        let connection = self.connect(site, addresses).await?;
        timed_inquiry(&connection, handshake::inquire(&connection, grid)).await
    }

    pub(super) async fn connect(&self, site: SiteId, addresses: &[String]) -> Result<Connection, DialError> {
        dial::connect(&self.endpoint, &self.identity, site, || addresses.to_vec()).await
    }
}

/// Inquires over an existing connection.
pub async fn ask(connection: &PeerConnection) -> Result<RemoteInfo, NetworkError> {
    let exchange = async {
        let (_send, mut recv) = connection.open(&StreamHeader::Inquire).await?;
        Ok((connection.release.clone(), read_frame(&mut recv, MAX_ANSWER_BYTES).await?))
    };
    timed_inquiry(&connection.quic, exchange).await
}

async fn timed_inquiry(
    connection: &Connection,
    exchange: impl Future<Output = Result<(String, ClockReading), NetworkError>>,
) -> Result<RemoteInfo, NetworkError> {
    let asked = WallTime::from(SystemTime::now());
    let began = Instant::now();
    let (release, ClockReading(theirs)) = handshake::with_timeout(INQUIRY_TIMEOUT, exchange).await?;
    let clock = if theirs < asked {
        ClockOffset::Behind(asked - theirs)
    } else {
        ClockOffset::Ahead(theirs - (asked + began.elapsed()))
    };
    Ok(RemoteInfo { release, address: socket::remote(connection), clock })
}
