//! The tasks behind a [`Network`](super::Net): accepting, dialling, and telling the host what each link brings.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use common::message::Message;
use common::{Signer, SiteId, limits, wire};
use quinn::{ConnectionError, Endpoint, Incoming, RecvStream, SendStream};
use tokio::io::BufReader;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use super::connection::{BULK_PRIORITY, CloseCode, PeerConnection, StreamHeader};
use super::dial_back::{self, DialBackProber};
use super::handshake::{self, AdmittedConnection, Handshake};
use super::peers::{ConnectionRank, Peer, PeerTable};
use super::remote_info::ClockReading;
use super::{
    AddressFailure, NetworkError, NetworkHandler, SiteIdentity, dial, lock, read_frame, socket, tls,
    write_frame,
};

/// Connections that are not yet through the door.
const MAX_HANDSHAKES: usize = 256;
/// Past this many, a dialer must first show that its address is its own.
const MAX_UNVALIDATED_HANDSHAKES: usize = 32;
/// From one address, or one IPv6 network, so that a single host cannot hold the door shut.
const MAX_HANDSHAKES_PER_HOST: usize = 64;
const MAX_CONNECTIONS: usize = 2 * limits::SITES;
const MAX_HEADER_BYTES: usize = 8 << 10;
/// The least time between dials to one peer, and that after a refusal.
const REDIAL_DELAY: Duration = Duration::from_millis(100);
const REFUSED_REDIAL_DELAY: Duration = Duration::from_secs(1);
/// How long a replaced connection's successor may take to arrive.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(1);

/// Each handshake under way holds a clone of its dialer's entry.
type HandshakesByHost = HashMap<IpAddr, Arc<()>>;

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
    /// Ends when the endpoint is closed.
    pub async fn run(self: Arc<Self>, mut dials: mpsc::UnboundedReceiver<Arc<Peer>>) {
        let mut handshakes = HandshakesByHost::new();
        loop {
            tokio::select! {
                Some(peer) = dials.recv() => drop(tokio::spawn(self.clone().keep_dialling(peer))),
                incoming = self.endpoint.accept() => match incoming {
                    Some(incoming) => self.accept_or_refuse(incoming, &mut handshakes),
                    None => return,
                },
            }
        }
    }

    fn accept_or_refuse(self: &Arc<Self>, incoming: Incoming, handshakes: &mut HandshakesByHost) {
        handshakes.retain(|_, counter| Arc::strong_count(counter) > 1);
        let under_way = |counter: &Arc<()>| Arc::strong_count(counter) - 1;
        let all: usize = handshakes.values().map(under_way).sum();
        let counter = handshakes.entry(match incoming.remote_address().ip().to_canonical() {
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
            ip => ip,
        });
        let counter = counter.or_default();
        if all >= MAX_UNVALIDATED_HANDSHAKES && !incoming.remote_address_validated() {
            let _ = incoming.retry();
        } else if self.endpoint.open_connections() < MAX_CONNECTIONS
            && all < MAX_HANDSHAKES
            && under_way(counter) < MAX_HANDSHAKES_PER_HOST
        {
            tokio::spawn(self.clone().accept(incoming, counter.clone()));
        } else {
            incoming.refuse();
        }
    }

    async fn accept(self: Arc<Self>, incoming: Incoming, _counter: Arc<()>) {
        let Ok(Ok(connection)) = timeout(handshake::STEP_TIMEOUT, incoming).await else { return };
        let Some(site) = tls::peer(&connection) else { return };
        match self.handshake().accept(connection, site).await {
            Ok(Some(admitted)) => self.install(self.peers.entry(site), admitted, site),
            Ok(None) => {}
            Err(error) => tracing::debug!(peer = %site, %error, "a dialer did not get through the door"),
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

    /// Gives the time to leave before another dial.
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

    fn install(self: &Arc<Self>, peer: Arc<Peer>, admitted: AdmittedConnection, dialer: SiteId) {
        let AdmittedConnection { connection, send, recv, process_id, number, release } = admitted;
        let connection = Arc::new(PeerConnection::new(connection, release));
        let _guard = lock(&peer.handler_lock);
        if peer.offer(&connection, ConnectionRank { process_id, number, dialer }) {
            self.handler.connected(peer.site);
            let probes = Arc::new(Semaphore::new(dial_back::MAX_PROBES_PER_PEER));
            tokio::spawn(
                Arc::new(PeerSession { service: self.clone(), peer: peer.clone(), connection, probes })
                    .run(send, recv),
            );
        }
    }
}

/// One link, from `connected` to its end.
struct PeerSession<H> {
    service: Arc<NetworkService<H>>,
    peer: Arc<Peer>,
    connection: Arc<PeerConnection>,
    probes: Arc<Semaphore>,
}

impl<H: NetworkHandler> PeerSession<H> {
    async fn run(self: Arc<Self>, mut send: SendStream, recv: RecvStream) {
        let Self { service, peer, connection, .. } = &*self;
        let redial = || service.peers.dial(peer);
        let writing = async {
            if connection.write(&mut send).await.is_err() {
                connection.close(CloseCode::Done);
            }
        };
        // The readers end by themselves, once they have delivered all that arrived before the close.
        tokio::select! {
            _ = async { tokio::join!(self.read_control(recv), self.read_datagrams(), self.accept_streams()) } => {}
            _ = async { tokio::join!(writing, connection.watch(redial)) } => {}
        }
        // After a reset we know that the peer is back, and that it missed what we sent.
        let restarted = connection.quic.close_reason() == Some(ConnectionError::Reset);
        let replaced = connection.awaits_replacement();
        if replaced {
            sleep(REPLACEMENT_TIMEOUT).await;
        }
        let _guard = lock(&peer.handler_lock);
        if peer.retire(connection) {
            service.handler.disconnected(peer.site);
            if (restarted || replaced) && !connection.is_aborted() {
                redial();
            }
        }
    }

    async fn read_control(&self, recv: RecvStream) {
        let (mut recv, mut burst) = (BufReader::new(recv), Vec::new());
        loop {
            match read_frame(&mut recv, limits::FRAME_BYTES).await {
                Ok(message) => {
                    burst.push(message);
                    if !super::framing::starts_with_whole_frame(recv.buffer()) {
                        self.deliver(std::mem::take(&mut burst)).await;
                    }
                }
                Err(NetworkError::Stream(_)) => return self.connection.close(CloseCode::Done),
                Err(error) => return self.reject(&error),
            }
        }
    }

    async fn read_datagrams(&self) {
        while let Ok(datagram) = self.connection.quic.read_datagram().await {
            match wire::decode(&datagram) {
                Ok(message) => self.deliver(vec![message]).await,
                Err(error) => return self.reject(&error.into()),
            }
        }
    }

    async fn accept_streams(self: &Arc<Self>) {
        while let Ok((send, recv)) = self.connection.quic.accept_bi().await {
            tokio::spawn(self.clone().serve_stream(send, recv));
        }
    }

    async fn serve_stream(self: Arc<Self>, mut send: SendStream, mut recv: RecvStream) {
        let _ = send.set_priority(BULK_PRIORITY);
        match read_frame(&mut recv, MAX_HEADER_BYTES).await {
            Ok(StreamHeader::Bulk) => self.call_handler(|handler| handler.stream(self.peer.site, send, recv)),
            Ok(StreamHeader::DialBack(addresses)) => {
                let (asker, seen) = (self.peer.site, socket::remote(&self.connection.quic).ip());
                let report = self.service.prober.probe(asker, seen, self.probes.clone(), addresses).await;
                let _ = write_frame(&mut send, &report).await;
            }
            Ok(StreamHeader::Inquire) => _ = write_frame(&mut send, &ClockReading::now()).await,
            Err(NetworkError::Stream(_)) => {}
            Err(error) => self.reject(&error),
        }
    }

    async fn deliver(&self, messages: Vec<Message>) {
        self.call_handler(|handler| handler.messages(self.peer.site, messages));
        // quinn's reads never yield while there is data, and a backlog must not starve heartbeats.
        tokio::task::coop::consume_budget().await;
    }

    fn call_handler(&self, call: impl FnOnce(&H)) {
        let _guard = lock(&self.peer.handler_lock);
        if self.peer.is_current(&self.connection) && !self.connection.is_aborted() {
            call(&self.service.handler);
        }
    }

    fn reject(&self, error: &NetworkError) {
        tracing::warn!(peer = %self.peer.site, %error, "closing the connection");
        self.connection.abort(CloseCode::Malformed);
    }
}
