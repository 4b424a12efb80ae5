//! Reaching a site: handshakes race to all its addresses, and the first with the right key wins.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use common::{SiteId, limits};
use futures_util::future::select_ok;
use futures_util::stream::{FuturesUnordered, StreamExt};
use quinn::{ClientConfig, Connection, Endpoint};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::{Error, Identity, tls};

/// QUIC waits twice as long after each loss. Fresh handshakes this often notice a healed path sooner.
const ROUND: Duration = Duration::from_millis(1_500);
const ROUNDS: usize = 3;
/// Of those that one name stands for.
const RESOLVED: usize = 4;

/// A lookup cannot be cancelled, so a dead name server must not get every blocking thread.
static LOOKUPS: Semaphore = Semaphore::const_new(64);

/// `addresses` is asked again in each round, as the site may have moved.
pub async fn reach(
    endpoint: &Endpoint,
    identity: &Identity,
    peer: SiteId,
    addresses: impl Fn() -> Vec<String>,
) -> Result<Connection, Error> {
    let config = tls::client(identity, peer);
    let mut attempts = FuturesUnordered::new();
    let mut tried = Vec::new();
    for _ in 0..ROUNDS {
        tried = addresses();
        tried.truncate(limits::ADDRESSES);
        attempts.extend(tried.iter().map(|address| attempt(endpoint, &config, address.clone())));
        let end = Instant::now() + ROUND;
        let mut failure = Error::NoAddress;
        while let Ok(outcome) = timeout_at(end, attempts.next()).await {
            match outcome {
                Some(Ok(connection)) => return Ok(connection),
                // A wrong key says more than an address that led nowhere.
                Some(Err(_)) if matches!(failure, Error::WrongKey(_)) => {}
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            }
        }
    }
    Err(Error::NoAnswer(tried))
}

async fn attempt(endpoint: &Endpoint, config: &ClientConfig, address: String) -> Result<Connection, Error> {
    let resolved = resolve(address.clone()).await.map_err(|cause| Error::Lookup { address, cause })?;
    let handshakes = resolved.into_iter().map(|address| Box::pin(handshake(endpoint, config, address)));
    Ok(select_ok(handshakes).await?.0)
}

async fn handshake(
    endpoint: &Endpoint,
    config: &ClientConfig,
    address: SocketAddr,
) -> Result<Connection, Error> {
    let connecting = endpoint
        .connect_with(config.clone(), address, tls::NAME)
        .map_err(|cause| Error::Undialable { address, cause })?;
    connecting
        .await
        .map_err(|error| if tls::is_wrong_key(&error) { Error::WrongKey(address) } else { error.into() })
}

/// Gives at least one address.
async fn resolve(address: String) -> io::Result<Vec<SocketAddr>> {
    if let Ok(numeric) = address.parse() {
        return Ok(vec![numeric]);
    }
    let permit = LOOKUPS.acquire().await.map_err(io::Error::other)?;
    let lookup = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        runner::socket_addresses(&address)
    });
    let (v4, v6): (Vec<_>, Vec<_>) = lookup.await??.into_iter().partition(SocketAddr::is_ipv4);
    let found: Vec<_> = [v4, v6].into_iter().flat_map(|family| family.into_iter().take(RESOLVED)).collect();
    if found.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(found) }
}
