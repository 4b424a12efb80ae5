//! Accepts and dials connections, and starts a session for each that is admitted.

use std::sync::Arc;
use std::time::Duration;

use common::{Signer, SiteId};
use quinn::{Endpoint, Incoming};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::connection::PeerConnection;
use super::dial_back::DialBackProber;
use super::handshake::{self, AdmittedConnection, Handshake};
use super::handshake_limit::{HandshakeLimiter, HandshakePermit};
use super::peers::{ConnectionRank, Peer, PeerTable};
use super::session::PeerSession;
use super::{AddressFailure, NetworkError, NetworkHandler, SiteIdentity, dial, lock, tls};

/// The least time between two dials to one peer.
const REDIAL_DELAY: Duration = Duration::from_millis(100);
/// The longer delay that follows a refusal, or any failure but silence.
const REFUSED_REDIAL_DELAY: Duration = Duration::from_secs(1);

/// The state that the background tasks of a [`Network`](super::Network) share.
pub struct NetworkService<H> {
    pub handler: Arc<H>,
    pub grid: SiteId,
    pub process_id: u64,
    pub identity: Arc<SiteIdentity>,
    pub endpoint: Endpoint,
    pub peers: Arc<PeerTable>,
    pub prober: Arc<DialBackProber>,
}

impl<H: NetworkHandler> NetworkService<H> {
    /// Accepts connections and starts dials, until the endpoint is closed.
    pub async fn run(self: Arc<Self>, mut dials: mpsc::UnboundedReceiver<Arc<Peer>>) {
        let mut limiter = HandshakeLimiter::default();
        loop {
            tokio::select! {
                Some(peer) = dials.recv() => {
                    tokio::spawn(self.clone().keep_dialling(peer));
                }
                incoming = self.endpoint.accept() => {
                    let Some(incoming) = incoming else { return };
                    if let Some((incoming, permit)) = limiter.admit(incoming, &self.endpoint) {
                        tokio::spawn(self.clone().accept(incoming, permit));
                    }
                }
            }
        }
    }

    async fn accept(self: Arc<Self>, incoming: Incoming, _permit: HandshakePermit) {
        let Ok(Ok(connection)) = timeout(handshake::STEP_TIMEOUT, incoming).await else { return };
        let Some(site) = tls::peer(&connection) else { return };
        match self.handshake().accept(connection, site).await {
            Ok(Some(admitted)) => self.install(self.peers.entry(site), admitted, site),
            Ok(None) => {}
            Err(error) => tracing::debug!(peer = %site, %error, "a dialer did not finish the handshake"),
        }
    }

    async fn keep_dialling(self: Arc<Self>, peer: Arc<Peer>) {
        while peer.site != self.identity.site() && peer.begin_dial() {
            let pause = self.dial(&peer).await.unwrap_or_else(|error| {
                tracing::debug!(peer = %peer.site, %error, "cannot connect");
                match error {
                    NetworkError::Unreached(failures)
                        if failures.0.is_empty() || failures.has(AddressFailure::Silent) =>
                    {
                        REDIAL_DELAY
                    }
                    _ => REFUSED_REDIAL_DELAY,
                }
            });
            sleep(pause).await;
        }
    }

    /// Dials once, and returns how long to wait before dialling again.
    async fn dial(self: &Arc<Self>, peer: &Arc<Peer>) -> Result<Duration, NetworkError> {
        let addresses = || self.handler.addresses(peer.site);
        let connection = dial::connect(&self.endpoint, &self.identity, peer.site, addresses).await?;
        let Some(number) = peer.next_number() else { return Ok(REDIAL_DELAY) };
        let Some(admitted) = self.handshake().initiate(connection, peer.site, number).await? else {
            return Ok(REFUSED_REDIAL_DELAY);
        };
        self.install(peer.clone(), admitted, self.identity.site());
        Ok(REDIAL_DELAY)
    }

    fn handshake(&self) -> Handshake<'_, H> {
        Handshake { handler: &self.handler, grid: self.grid, process_id: self.process_id }
    }

    /// Makes the connection the peer's current one and starts its session, unless another outranks it.
    fn install(self: &Arc<Self>, peer: Arc<Peer>, admitted: AdmittedConnection, dialer: SiteId) {
        let AdmittedConnection { connection, send, recv, process_id, number, release } = admitted;
        let connection = Arc::new(PeerConnection::new(connection, release));
        let _guard = lock(&peer.handler_lock);
        if peer.offer(&connection, ConnectionRank { process_id, number, dialer }) {
            self.handler.connected(peer.site);
            tokio::spawn(PeerSession::new(self.clone(), peer.clone(), connection).run(send, recv));
        }
    }
}
