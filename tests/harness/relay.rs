//! A slow, long link in front of a site, on loopback.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::{Grid, Site};

const LOOPBACK: &str = "127.0.0.1:0";
/// A packet that would queue for longer is dropped, as at a router.
const BUFFER: Duration = Duration::from_millis(100);

/// Each way.
#[derive(Clone, Copy)]
pub struct Wire {
    pub bytes_per_second: u32,
    pub delay: Duration,
}

/// Passes packets until it is dropped.
pub struct Relay(Runtime);

impl Grid {
    /// Starts a site that others can dial only over `wire`. Whom it dials itself needs a relay too.
    pub fn enter_behind(&mut self, wire: Wire, mut site: Site) -> Relay {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let front = Arc::new(runtime.block_on(UdpSocket::bind(LOOPBACK)).unwrap());
        site.options.extend(["--advertise".into(), front.local_addr().unwrap().to_string()]);
        let target = Arc::new(OnceLock::new());
        runtime.spawn(relay(wire, front, target.clone()));
        let at = self.enter(site);
        let log = self[at].log();
        let address = log.split("listens on UDP ").nth(1).and_then(|rest| rest.split(',').next());
        target.set(address.unwrap().parse().unwrap()).unwrap();
        Relay(runtime)
    }
}

/// Each dialer gets a socket of its own towards the site, as behind NAT.
async fn relay(wire: Wire, front: Arc<UdpSocket>, target: Arc<OnceLock<SocketAddr>>) {
    let (inward, outward) = (Lane::open(wire), Lane::open(wire));
    let (mut backs, mut packet) = (HashMap::new(), [0; 2048]);
    while let Ok((bytes, dialer)) = front.recv_from(&mut packet).await {
        let Some(&target) = target.get() else { continue };
        if let Entry::Vacant(entry) = backs.entry(dialer) {
            let back = Arc::new(UdpSocket::bind(LOOPBACK).await.unwrap());
            entry.insert(back.clone());
            let (front, outward) = (front.clone(), outward.clone());
            tokio::spawn(async move {
                while let Ok(bytes) = back.recv(&mut packet).await {
                    outward.carry(&packet[..bytes], &front, dialer);
                }
            });
        }
        inward.carry(&packet[..bytes], &backs[&dialer], target);
    }
}

/// One direction of the wire.
struct Lane {
    wire: Wire,
    busy_until: Mutex<Instant>,
    line: mpsc::UnboundedSender<Packet>,
}

struct Packet {
    due: Instant,
    bytes: Vec<u8>,
    from: Arc<UdpSocket>,
    to: SocketAddr,
}

impl Lane {
    fn open(wire: Wire) -> Arc<Self> {
        let (line, mut packets) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(Packet { due, bytes, from, to }) = packets.recv().await {
                sleep_until(due).await;
                let _ = from.send_to(&bytes, to).await;
            }
        });
        Arc::new(Self { wire, busy_until: Mutex::new(Instant::now()), line })
    }

    fn carry(&self, bytes: &[u8], from: &Arc<UdpSocket>, to: SocketAddr) {
        let (now, mut busy_until) = (Instant::now(), self.busy_until.lock().unwrap());
        if *busy_until <= now + BUFFER {
            *busy_until =
                now.max(*busy_until) + Duration::from_secs(bytes.len() as u64) / self.wire.bytes_per_second;
            let due = *busy_until + self.wire.delay;
            let _ = self.line.send(Packet { due, bytes: bytes.into(), from: from.clone(), to });
        }
    }
}
