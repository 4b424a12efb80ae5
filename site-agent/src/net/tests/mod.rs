//! Sites on loopback, each with a host that writes down what it hears.

mod admission;
mod links;
mod relay;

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
enum Event {
    Connected,
    Disconnected,
    Refused(Rejection),
    Message(Message),
    Applied,
}

#[derive(Default)]
struct Mock {
    addresses: Mutex<HashMap<SiteId, Vec<String>>>,
    refusal: Mutex<Option<Refusal>>,
    events: Mutex<Vec<Event>>,
}

impl Mock {
    fn note(&self, event: Event) {
        lock(&self.events).push(event);
    }

    fn verdict(&self) -> Result<(), Refusal> {
        lock(&self.refusal).clone().map_or(Ok(()), Err)
    }
}

impl Host for Mock {
    fn addresses(&self, site: SiteId) -> Vec<String> {
        lock(&self.addresses).get(&site).cloned().unwrap_or_default()
    }

    fn credentials(&self) -> Vec<RosterRecord> {
        vec![record()]
    }

    fn admit(&self, _: SiteId, credentials: Vec<RosterRecord>) -> Result<(), Refusal> {
        assert_eq!(credentials.len(), 1);
        self.verdict()
    }

    async fn redeem(&self, peer: SiteId, application: Application) -> Result<Vec<RosterRecord>, Refusal> {
        self.note(Event::Applied);
        self.verdict()?;
        assert_eq!(application.secret, SECRET);
        let fact = RosterChange::Join { site: peer, name: application.name, admin: false, at: WallTime(0) };
        Ok(vec![RosterRecord::unverified(GRID, fact, record().signature); common::limits::SITES])
    }

    fn connected(&self, _: SiteId) {
        self.note(Event::Connected);
    }

    fn disconnected(&self, _: SiteId) {
        self.note(Event::Disconnected);
    }

    fn refused(&self, _: SiteId, why: Rejection) {
        self.note(Event::Refused(why));
    }

    fn messages(&self, _: SiteId, messages: Vec<Message>) {
        messages.into_iter().for_each(|message| self.note(Event::Message(message)));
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

/// It has a runtime of its own, so dropping it is as abrupt as `kill -9`.
struct Site {
    runtime: Runtime,
    id: SiteId,
    identity: Arc<Identity>,
    address: String,
    host: Arc<Mock>,
    net: Net,
}

impl Site {
    fn new() -> Self {
        Self::start(LOOPBACK, Arc::new(Identity::generate()), GRID)
    }

    fn start(listen: &str, identity: Arc<Identity>, grid: SiteId) -> Self {
        let runtime = runtime();
        let _inside = runtime.enter();
        let socket = Socket::bind(listen, identity.clone()).unwrap();
        let address = socket.local_addr().to_string();
        let host = Arc::new(Mock::default());
        let net = socket.serve(grid, host.clone());
        Self { runtime, id: identity.site(), identity, address, host, net }
    }

    fn learn(&self, site: SiteId, address: &str) {
        lock(&self.host.addresses).insert(site, vec![address.to_owned()]);
    }

    fn dial(&self, other: &Self) {
        self.learn(other.id, &other.address);
        self.net.send(other.id, datagram(0));
    }

    fn events(&self) -> Vec<Event> {
        lock(&self.host.events).clone()
    }

    fn count(&self, event: &Event) -> usize {
        lock(&self.host.events).iter().filter(|heard| *heard == event).count()
    }

    #[track_caller]
    fn expect(&self, event: Event) {
        until(|| self.count(&event) > 0);
    }

    /// Sends, as the scheduler would, until `other` hears it.
    #[track_caller]
    fn get_through(&self, other: &Self, message: Message) {
        until(|| {
            self.net.send(other.id, message.clone());
            other.count(&Event::Message(message.clone())) > 0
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

/// The first has dialled the second.
fn pair() -> (Site, Site) {
    let (a, b) = (Site::new(), Site::new());
    a.dial(&b);
    a.expect(Event::Connected);
    b.expect(Event::Connected);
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
    let fact = RosterChange::Drain { site: GRID, draining: false, version: 0 };
    RosterRecord::unverified(GRID, fact, common::Signature(vec![0; 64]))
}

fn ordered(number: u64) -> Message {
    Message::Greeting(Greeting::Hello { roster: number })
}

fn datagram(number: u64) -> Message {
    Message::Election(ElectionMessage::Doubt { round: Time(number) })
}
