//! Connects to a site. All its addresses are tried at once, and the first that shows the right key wins.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;
use std::{fmt, io};

use common::{SiteId, limits};
use futures_util::future::select_ok;
use futures_util::stream::{FuturesUnordered, StreamExt};
use quinn::{ClientConfig, Connection, Endpoint};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::{SiteIdentity, lock, tls};

/// How often a dial starts fresh attempts. QUIC waits twice as long after each loss, so a fresh attempt notices a
/// repaired path sooner.
const ROUND_DURATION: Duration = Duration::from_millis(1_500);
const ROUNDS: usize = 3;
/// How many of a host name's IPv4 addresses are tried, and how many of its IPv6 addresses.
const MAX_RESOLVED_PER_FAMILY: usize = 4;

/// Limits concurrent DNS lookups. One cannot be cancelled, so a dead name server could otherwise occupy every
/// blocking thread.
static LOOKUPS: Semaphore = Semaphore::const_new(64);

/// Why one address did not lead to the site. The variants are ordered from the least informative to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AddressFailure {
    /// The host name could not be looked up.
    Unresolved,
    /// Nothing answered.
    Silent,
    /// This site's socket cannot send there, as when it listens on IPv4 and the address is IPv6.
    Undialable,
    /// The TLS handshake began, but did not finish.
    BrokenOff,
    /// A different site answered.
    WrongKey,
}

/// A site could not be reached. This lists each address that was tried, and how it failed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct DialError(pub Vec<(String, AddressFailure)>);

/// Opens a TLS connection to `peer`. `addresses` is called again in each round, since the site may have moved.
pub async fn connect(
    endpoint: &Endpoint,
    identity: &SiteIdentity,
    peer: SiteId,
    addresses: impl Fn() -> Vec<String>,
) -> Result<Connection, DialError> {
    let dial = Dialer { endpoint, config: tls::client(identity, peer), failures: Mutex::default() };
    let mut attempts = FuturesUnordered::new();
    'rounds: for _ in 0..ROUNDS {
        attempts.extend(addresses().into_iter().take(limits::ADDRESSES).map(|address| dial.attempt(address)));
        let end = Instant::now() + ROUND_DURATION;
        while let Ok(outcome) = timeout_at(end, attempts.next()).await {
            match outcome {
                Some(Some(connection)) => return Ok(connection),
                Some(None) => {}
                None => break 'rounds,
            }
        }
    }
    Err(lock(&dial.failures).clone())
}

/// Looks up `HOST:PORT`. On success there is at least one address.
pub async fn resolve(address: String) -> io::Result<Vec<SocketAddr>> {
    if let Ok(numeric) = address.parse() {
        return Ok(vec![numeric]);
    }
    let permit = LOOKUPS.acquire().await.map_err(io::Error::other)?;
    let lookup = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        runner::socket_addresses(&address)
    });
    let (v4, v6): (Vec<_>, Vec<_>) = lookup.await??.into_iter().partition(SocketAddr::is_ipv4);
    let found: Vec<_> =
        [v4, v6].into_iter().flat_map(|family| family.into_iter().take(MAX_RESOLVED_PER_FAMILY)).collect();
    if found.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(found) }
}

/// What the concurrent attempts of one dial share.
struct Dialer<'a> {
    endpoint: &'a Endpoint,
    config: ClientConfig,
    failures: Mutex<DialError>,
}

impl Dialer<'_> {
    /// Tries one address. The failure of each step is recorded before the step, since the dial may time out during
    /// it.
    async fn attempt(&self, address: String) -> Option<Connection> {
        self.record_failure(&address, AddressFailure::Unresolved);
        let resolved = resolve(address.clone()).await.ok()?;
        self.record_failure(&address, AddressFailure::Silent);
        match select_ok(resolved.into_iter().map(|at| Box::pin(self.handshake(at)))).await {
            Ok((connection, _)) => Some(connection),
            Err(failure) => {
                self.record_failure(&address, failure);
                None
            }
        }
    }

    async fn handshake(&self, address: SocketAddr) -> Result<Connection, AddressFailure> {
        let connecting = self.endpoint.connect_with(self.config.clone(), address, tls::NAME);
        let outcome = connecting.map_err(|_| AddressFailure::Undialable)?.await;
        outcome.map_err(|error| {
            if tls::is_wrong_key(&error) { AddressFailure::WrongKey } else { AddressFailure::BrokenOff }
        })
    }

    fn record_failure(&self, address: &str, failure: AddressFailure) {
        let DialError(failures) = &mut *lock(&self.failures);
        match failures.iter_mut().find(|(known, _)| known == address) {
            Some((_, known)) => *known = failure.max(*known),
            None => failures.push((address.into(), failure)),
        }
    }
}

impl DialError {
    pub fn at(&self, address: &str) -> Option<AddressFailure> {
        self.0.iter().find(|(tried, _)| tried == address).map(|&(_, failure)| failure)
    }

    pub fn with(&self, wanted: AddressFailure) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(_, failure)| *failure == wanted).map(|(address, _)| address.as_str())
    }

    pub fn has(&self, failure: AddressFailure) -> bool {
        self.with(failure).next().is_some()
    }
}

impl fmt::Display for DialError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [
            (AddressFailure::Silent, "no answer from"),
            (AddressFailure::WrongKey, "a different site answers at"),
            (AddressFailure::BrokenOff, "the handshake was broken off at"),
            (AddressFailure::Unresolved, "cannot look up"),
            (AddressFailure::Undialable, "the --listen address cannot send to"),
        ];
        let parts = kinds.into_iter().filter(|&(failure, _)| self.has(failure));
        let parts: Vec<_> = parts
            .map(|(failure, words)| format!("{words} {}", self.with(failure).collect::<Vec<_>>().join(", ")))
            .collect();
        if parts.is_empty() {
            f.write_str("there is no address to dial")
        } else {
            f.write_str(&parts.join("; "))
        }
    }
}
