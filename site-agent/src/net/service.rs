//! The tasks behind a [`Net`](super::Net): accepting, dialling, and telling the host what each link brings.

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

use super::dial_back::{self, Prober};
use super::door::{self, Admitted, Door};
use super::inquiry::Answer;
use super::link::{BULK_PRIORITY, Close, Link, Opening};
use super::peers::{Peer, Peers, Standing};
use super::{Error, Host, Identity, Miss, dial, lock, read_frame, socket, tls, write_frame};

/// Connections that are not yet through the door.
const HANDSHAKES: usize = 256;
/// Past this many, a dialer must first show that its address is its own.
const UNPROVEN_HANDSHAKES: usize = 32;
/// From one address, or one IPv6 network, so that a single host cannot hold the door shut.
const HANDSHAKES_EACH: usize = 64;
const CONNECTIONS: usize = 2 * limits::SITES;
const OPENING_BYTES: usize = 8 << 10;
/// The least time between dials to one peer, and that after a refusal.
const PAUSE: Duration = Duration::from_millis(100);
const REFUSED_PAUSE: Duration = Duration::from_secs(1);
/// How long a replaced connection's successor may take to arrive.
const SUCCESSION: Duration = Duration::from_secs(1);

/// Each handshake under way holds a clone of its dialer's entry.
type Slots = HashMap<IpAddr, Arc<()>>;

pub struct Service<H> {
    pub host: Arc<H>,
    pub grid: SiteId,
    pub process: u64,
    pub identity: Arc<Identity>,
    pub endpoint: Endpoint,
    pub peers: Arc<Peers>,
    pub prober: Arc<Prober>,
}

impl<H: Host> Service<H> {
    /// Ends when the endpoint is closed.
    pub async fn run(self: Arc<Self>, mut dials: mpsc::UnboundedReceiver<Arc<Peer>>) {
        let mut slots = Slots::new();
        loop {
            tokio::select! {
                Some(peer) = dials.recv() => drop(tokio::spawn(self.clone().keep_dialling(peer))),
                incoming = self.endpoint.accept() => match incoming {
                    Some(incoming) => self.screen(incoming, &mut slots),
                    None => return,
                },
            }
        }
    }

    fn screen(self: &Arc<Self>, incoming: Incoming, slots: &mut Slots) {
        slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        let under_way = |slot: &Arc<()>| Arc::strong_count(slot) - 1;
        let all: usize = slots.values().map(under_way).sum();
        let slot = slots.entry(match incoming.remote_address().ip().to_canonical() {
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
            ip => ip,
        });
        let slot = slot.or_default();
        if all >= UNPROVEN_HANDSHAKES && !incoming.remote_address_validated() {
            let _ = incoming.retry();
        } else if self.endpoint.open_connections() < CONNECTIONS
            && all < HANDSHAKES
            && under_way(slot) < HANDSHAKES_EACH
        {
            tokio::spawn(self.clone().accept(incoming, slot.clone()));
        } else {
            incoming.refuse();
        }
    }

    async fn accept(self: Arc<Self>, incoming: Incoming, _slot: Arc<()>) {
        let Ok(Ok(connection)) = timeout(door::PATIENCE, incoming).await else { return };
        let Some(site) = tls::peer(&connection) else { return };
        match self.door().answer(connection, site).await {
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
                    Error::Unreached(misses) if misses.0.is_empty() || misses.has(Miss::Silent) => PAUSE,
                    _ => REFUSED_PAUSE,
                }
            });
            sleep(pause).await;
        }
    }

    /// Gives the time to leave before another dial.
    async fn dial(self: &Arc<Self>, peer: &Arc<Peer>) -> Result<Duration, Error> {
        let addresses = || self.host.addresses(peer.site);
        let connection = dial::reach(&self.endpoint, &self.identity, peer.site, addresses).await?;
        let Some(number) = peer.next_number() else { return Ok(PAUSE) };
        let Some(admitted) = self.door().enter(connection, peer.site, number).await? else {
            return Ok(REFUSED_PAUSE);
        };
        self.install(peer.clone(), admitted, self.identity.site());
        Ok(PAUSE)
    }

    fn door(&self) -> Door<'_, H> {
        Door { host: &self.host, grid: self.grid, process: self.process }
    }

    fn install(self: &Arc<Self>, peer: Arc<Peer>, admitted: Admitted, dialer: SiteId) {
        let Admitted { connection, send, recv, process, number, release } = admitted;
        let link = Arc::new(Link::new(connection, release));
        let _turn = lock(&peer.turn);
        if peer.offer(&link, Standing { process, number, dialer }) {
            self.host.connected(peer.site);
            let probes = Arc::new(Semaphore::new(dial_back::AT_ONCE_EACH));
            tokio::spawn(
                Arc::new(Session { service: self.clone(), peer: peer.clone(), link, probes }).run(send, recv),
            );
        }
    }
}

/// One link, from `connected` to its end.
struct Session<H> {
    service: Arc<Service<H>>,
    peer: Arc<Peer>,
    link: Arc<Link>,
    probes: Arc<Semaphore>,
}

impl<H: Host> Session<H> {
    async fn run(self: Arc<Self>, mut send: SendStream, recv: RecvStream) {
        let Self { service, peer, link, .. } = &*self;
        let redial = || service.peers.dial(peer);
        let writing = async {
            if link.write(&mut send).await.is_err() {
                link.close(Close::Done);
            }
        };
        // The readers end by themselves, once they have delivered all that arrived before the close.
        tokio::select! {
            _ = async { tokio::join!(self.read_control(recv), self.read_datagrams(), self.accept_streams()) } => {}
            _ = async { tokio::join!(writing, link.watch(redial)) } => {}
        }
        // After a reset we know that the peer is back, and that it missed what we sent.
        let restarted = link.connection.close_reason() == Some(ConnectionError::Reset);
        let replaced = link.awaits_successor();
        if replaced {
            sleep(SUCCESSION).await;
        }
        let _turn = lock(&peer.turn);
        if peer.retire(link) {
            service.host.disconnected(peer.site);
            if (restarted || replaced) && !link.is_cut() {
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
                    if !super::frame::is_whole(recv.buffer()) {
                        self.deliver(std::mem::take(&mut burst)).await;
                    }
                }
                Err(Error::Stream(_)) => return self.link.close(Close::Done),
                Err(error) => return self.reject(&error),
            }
        }
    }

    async fn read_datagrams(&self) {
        while let Ok(datagram) = self.link.connection.read_datagram().await {
            match wire::decode(&datagram) {
                Ok(message) => self.deliver(vec![message]).await,
                Err(error) => return self.reject(&error.into()),
            }
        }
    }

    async fn accept_streams(self: &Arc<Self>) {
        while let Ok((send, recv)) = self.link.connection.accept_bi().await {
            tokio::spawn(self.clone().serve_stream(send, recv));
        }
    }

    async fn serve_stream(self: Arc<Self>, mut send: SendStream, mut recv: RecvStream) {
        let _ = send.set_priority(BULK_PRIORITY);
        match read_frame(&mut recv, OPENING_BYTES).await {
            Ok(Opening::Bulk) => self.tell(|host| host.stream(self.peer.site, send, recv)),
            Ok(Opening::DialBack(addresses)) => {
                let (asker, seen) = (self.peer.site, socket::remote(&self.link.connection).ip());
                let report = self.service.prober.probe(asker, seen, self.probes.clone(), addresses).await;
                let _ = write_frame(&mut send, &report).await;
            }
            Ok(Opening::Inquire) => _ = write_frame(&mut send, &Answer::now()).await,
            Err(Error::Stream(_)) => {}
            Err(error) => self.reject(&error),
        }
    }

    async fn deliver(&self, messages: Vec<Message>) {
        self.tell(|host| host.messages(self.peer.site, messages));
        // quinn's reads never yield while there is data, and a backlog must not starve heartbeats.
        tokio::task::coop::consume_budget().await;
    }

    fn tell(&self, news: impl FnOnce(&H)) {
        let _turn = lock(&self.peer.turn);
        if self.peer.is_current(&self.link) && !self.link.is_cut() {
            news(&self.service.host);
        }
    }

    fn reject(&self, error: &Error) {
        tracing::warn!(peer = %self.peer.site, %error, "closing the connection");
        self.link.cut(Close::Malformed);
    }
}
