//! Runs one admitted connection: writes its queue, and passes what arrives to the handler.

use std::sync::Arc;
use std::time::Duration;

use common::message::Message;
use common::{limits, wire};
use quinn::{ConnectionError, RecvStream, SendStream};
use tokio::io::BufReader;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::connection::{BULK_PRIORITY, CloseCode, PeerConnection, StreamHeader};
use super::peers::Peer;
use super::remote_info::ClockReading;
use super::service::NetworkService;
use super::{NetworkError, NetworkHandler, dial_back, framing, lock, read_frame, socket, write_frame};

const MAX_HEADER_BYTES: usize = 8 << 10;
/// How long to wait for the new connection after the peer has closed this one as replaced.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(1);

/// The life of one connection, from [`NetworkHandler::connected`] to its end.
pub struct PeerSession<H> {
    service: Arc<NetworkService<H>>,
    peer: Arc<Peer>,
    connection: Arc<PeerConnection>,
    /// Limits the dial-backs that this peer may ask for at once.
    probes: Arc<Semaphore>,
}

impl<H: NetworkHandler> PeerSession<H> {
    pub fn new(
        service: Arc<NetworkService<H>>,
        peer: Arc<Peer>,
        connection: Arc<PeerConnection>,
    ) -> Arc<Self> {
        let probes = Arc::new(Semaphore::new(dial_back::MAX_PROBES_PER_PEER));
        Arc::new(Self { service, peer, connection, probes })
    }

    pub async fn run(self: Arc<Self>, mut send: SendStream, recv: RecvStream) {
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
        // A reset shows that the peer has restarted, and that it missed what was sent.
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
        let mut recv = BufReader::new(recv);
        let mut burst = Vec::new();
        loop {
            match read_frame(&mut recv, limits::FRAME_BYTES).await {
                Ok(message) => {
                    burst.push(message);
                    if !framing::starts_with_whole_frame(recv.buffer()) {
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
                let seen = socket::remote(&self.connection.quic).ip();
                let report =
                    self.service.prober.probe(self.peer.site, seen, self.probes.clone(), addresses).await;
                let _ = write_frame(&mut send, &report).await;
            }
            Ok(StreamHeader::Inquire) => {
                let _ = write_frame(&mut send, &ClockReading::now()).await;
            }
            Err(NetworkError::Stream(_)) => {}
            Err(error) => self.reject(&error),
        }
    }

    async fn deliver(&self, messages: Vec<Message>) {
        self.call_handler(|handler| handler.messages(self.peer.site, messages));
        // quinn's reads never yield while there is data, and a backlog must not starve heartbeats.
        tokio::task::coop::consume_budget().await;
    }

    /// Calls the handler, unless this connection has been replaced or aborted.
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
