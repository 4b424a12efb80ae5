//! A UDP proxy that makes the path between two sites slow, lossy or cut.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::net::UdpSocket;
use tokio::sync::mpsc;

use super::*;

/// The running proxy, which stops when it is dropped.
pub struct FaultyPath {
    _runtime: Runtime,
    pub address: String,
    cut: Arc<AtomicBool>,
}

impl FaultyPath {
    /// Passes packets between `site` and whoever else writes, each way after `delay`.
    pub fn to(site: &TestSite, delay: Duration, percent_lost: u8) -> Self {
        let runtime = runtime();
        let target: SocketAddr = site.address.parse().unwrap();
        let socket = Arc::new(runtime.block_on(UdpSocket::bind(LOOPBACK)).unwrap());
        let address = socket.local_addr().unwrap().to_string();
        let cut = Arc::new(AtomicBool::new(false));
        let (line, mut arrivals) = mpsc::unbounded_channel();
        let (inlet, is_cut) = (socket.clone(), cut.clone());
        runtime.spawn(async move {
            let (mut packet, mut dialer, mut random) = ([0; 2048], target, fastrand::Rng::with_seed(1));
            while let Ok((bytes, from)) = inlet.recv_from(&mut packet).await {
                let to = if from == target { dialer } else { target };
                if from != target {
                    dialer = from;
                }
                if !is_cut.load(Ordering::Relaxed) && random.u8(..100) >= percent_lost {
                    let _ = line.send((Instant::now() + delay, packet[..bytes].to_vec(), to));
                }
            }
        });
        runtime.spawn(async move {
            while let Some((due, packet, to)) = arrivals.recv().await {
                tokio::time::sleep_until(due.into()).await;
                let _ = socket.send_to(&packet, to).await;
            }
        });
        Self { _runtime: runtime, address, cut }
    }

    pub fn cut(&self, cut: bool) {
        self.cut.store(cut, Ordering::Relaxed);
    }
}
