//! The harness for the network's tests: sites on loopback, each with a handler that records its calls.

mod admission;
mod connections;
mod faulty_path;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use common::message::{ElectionMessage, Greeting, Message};
use common::{RosterChange, RosterRecord, Signer, SiteId, Time, WallTime};
use tokio::runtime::{Builder, Runtime};

use super::*;

const GRID: SiteId = SiteId([7; 32]);
const SECRET: [u8; 16] = [9; 16];
const LOOPBACK: &str = "127.0.0.1:0";

#[derive(Clone, Debug, PartialEq)]
enum HandlerCall {
    Connected,
    Disconnected,
    Refused(HandshakeRejection),
    Message(Message),
    Applied,
}

#[derive(Default)]
struct MockHandler {
    addresses: Mutex<HashMap<SiteId, Vec<String>>>,
    refusal: Mutex<Option<PeerRefusal>>,
    events: Mutex<Vec<HandlerCall>>,
}

impl MockHandler {
    fn note(&self, event: HandlerCall) {
        lock(&self.events).push(event);
    }

    fn verdict(&self) -> Result<(), PeerRefusal> {
        lock(&self.refusal).clone().map_or(Ok(()), Err)
    }
}

impl NetworkHandler for MockHandler {
    fn addresses(&self, site: SiteId) -> Vec<String> {
        lock(&self.addresses).get(&site).cloned().unwrap_or_default()
    }

    fn credentials(&self) -> Vec<RosterRecord> {
        vec![record()]
    }

    fn admit(&self, _: SiteId, credentials: Vec<RosterRecord>) -> Result<(), PeerRefusal> {
        assert_eq!(credentials.len(), 1);
        self.verdict()
    }

    async fn redeem(&self, peer: SiteId, request: JoinRequest) -> Result<Vec<RosterRecord>, PeerRefusal> {
        self.note(HandlerCall::Applied);
        self.verdict()?;
        assert_eq!(request.secret, SECRET);
        let change = RosterChange::Join { site: peer, name: request.name, admin: false, at: WallTime(0) };
        Ok(vec![RosterRecord::unverified(GRID, change, record().signature); common::limits::SITES])
    }

    fn connected(&self, _: SiteId) {
        self.note(HandlerCall::Connected);
    }

    fn disconnected(&self, _: SiteId) {
        self.note(HandlerCall::Disconnected);
    }

    fn refused(&self, _: SiteId, why: HandshakeRejection) {
        self.note(HandlerCall::Refused(why));
    }

    fn messages(&self, _: SiteId, messages: Vec<Message>) {
        for message in messages {
            self.note(HandlerCall::Message(message));
        }
    }

    /// Answers with the number of bytes that came.
    fn stream(&self, _: SiteId, mut send: SendStream, mut recv: RecvStream) {
        tokio::spawn(async move {
            if let Ok(bytes) = tokio::io::copy(&mut recv, &mut tokio::io::sink()).await {
                let _ = write_frame(&mut send, &bytes).await;
            }
        });
    }
}

/// A site with a runtime of its own, so that dropping it is as abrupt as `kill -9`.
struct TestSite {
    runtime: Runtime,
    id: SiteId,
    identity: Arc<SiteIdentity>,
    address: String,
    handler: Arc<MockHandler>,
    net: Network,
}

impl TestSite {
    fn new() -> Self {
        Self::start(LOOPBACK, Arc::new(SiteIdentity::generate()), GRID)
    }

    fn start(listen: &str, identity: Arc<SiteIdentity>, grid: SiteId) -> Self {
        let runtime = runtime();
        let _inside = runtime.enter();
        let socket = SiteSocket::bind(listen, identity.clone()).unwrap();
        let address = socket.local_addr().to_string();
        let handler = Arc::new(MockHandler::default());
        let net = socket.serve(grid, handler.clone());
        Self { runtime, id: identity.site(), identity, address, handler, net }
    }

    fn learn(&self, site: SiteId, address: &str) {
        lock(&self.handler.addresses).insert(site, vec![address.to_owned()]);
    }

    fn dial(&self, other: &Self) {
        self.learn(other.id, &other.address);
        self.net.send(other.id, datagram(0));
    }

    fn events(&self) -> Vec<HandlerCall> {
        lock(&self.handler.events).clone()
    }

    fn count(&self, event: &HandlerCall) -> usize {
        lock(&self.handler.events).iter().filter(|heard| *heard == event).count()
    }

    #[track_caller]
    fn expect(&self, event: HandlerCall) {
        until(|| self.count(&event) > 0);
    }

    /// Sends, as the scheduler would, until `other` hears it.
    #[track_caller]
    fn get_through(&self, other: &Self, message: Message) {
        until(|| {
            self.net.send(other.id, message.clone());
            other.count(&HandlerCall::Message(message.clone())) > 0
        });
    }

    fn upload(&self, to: SiteId, bytes: usize) -> impl Future<Output = u64> + use<> {
        let net = self.net.clone();
        async move {
            let (mut send, mut recv) = net.open(to).await.unwrap();
            send.write_all(&vec![0; bytes]).await.unwrap();
            send.finish().unwrap();
            read_frame(&mut recv, 9).await.unwrap()
        }
    }
}

/// Returns two connected sites, of which the first dialled the second.
fn pair() -> (TestSite, TestSite) {
    let (a, b) = (TestSite::new(), TestSite::new());
    a.dial(&b);
    a.expect(HandlerCall::Connected);
    b.expect(HandlerCall::Connected);
    (a, b)
}

fn runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

#[track_caller]
fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn record() -> RosterRecord {
    let change = RosterChange::Drain { site: GRID, draining: false, evicting: false, version: 0 };
    RosterRecord::unverified(GRID, change, common::Signature(vec![0; 64]))
}

fn ordered(number: u64) -> Message {
    Message::Greeting(Greeting::Hello { roster: number })
}

fn datagram(number: u64) -> Message {
    Message::Election(ElectionMessage::Doubt { round: Time(number) })
}
