//! Asking a site for its release and its clock, which changes nothing at either end.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use common::{SiteId, WallTime};
use quinn::{Connection, Endpoint, EndpointConfig};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::link::{Link, Opening};
use super::{Error, Identity, Unreached, dial, door, read_frame, socket};

const PATIENCE: Duration = Duration::from_secs(4);
const ANSWER_BYTES: usize = 16;

/// A site that has answered.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub release: String,
    /// Where the answer came from.
    pub address: SocketAddr,
    pub clock: Offset,
}

/// The least by which another site's clock differs from ours, given how long its answer took.
#[derive(Clone, Copy, Debug)]
pub enum Offset {
    Ahead(Duration),
    Behind(Duration),
}

#[derive(Serialize, Deserialize)]
pub struct Answer(WallTime);

impl Answer {
    pub fn now() -> Self {
        Self(SystemTime::now().into())
    }
}

/// Dials from a new port, because NAT and firewalls let in packets from one that the other site has dialled.
pub struct Scout {
    endpoint: Endpoint,
    identity: Arc<Identity>,
}

impl Scout {
    pub fn new(ip: IpAddr, identity: Arc<Identity>) -> io::Result<Self> {
        let endpoint = socket::endpoint(SocketAddr::new(ip, 0), EndpointConfig::default(), None)?;
        Ok(Self { endpoint, identity })
    }

    pub async fn inquire(&self, grid: SiteId, site: SiteId, addresses: &[String]) -> Result<Sighting, Error> {
        let connection = self.reach(site, addresses).await?;
        sight(&connection, door::inquire(&connection, grid)).await
    }

    pub(super) async fn reach(&self, site: SiteId, addresses: &[String]) -> Result<Connection, Unreached> {
        dial::reach(&self.endpoint, &self.identity, site, || addresses.to_vec()).await
    }
}

pub async fn ask(link: &Link) -> Result<Sighting, Error> {
    let exchange = async {
        let (_send, mut recv) = link.open(&Opening::Inquire).await?;
        Ok((link.release.clone(), read_frame(&mut recv, ANSWER_BYTES).await?))
    };
    sight(&link.connection, exchange).await
}

async fn sight(
    connection: &Connection,
    exchange: impl Future<Output = Result<(String, Answer), Error>>,
) -> Result<Sighting, Error> {
    let (asked, began) = (WallTime::from(SystemTime::now()), Instant::now());
    let (release, Answer(theirs)) = door::patiently(PATIENCE, exchange).await?;
    let clock = if theirs < asked {
        Offset::Behind(asked - theirs)
    } else {
        Offset::Ahead(theirs - (asked + began.elapsed()))
    };
    Ok(Sighting { release, address: socket::remote(connection), clock })
}
