//! A probe sends bursts of filler the way that inputs would go, and the receiver times their arrival.
//!
//! A short burst goes first, and sizes the second, so that a slow link is not flooded.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use common::SiteId;
use scheduler::Event;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::rate;
use crate::core::AgentCore;
use crate::net::{LateBoundNetwork, RecvStream, SendStream, read_frame, write_frame};
use crate::transfer::StreamRequest;

/// The sizes that an owner may allow for one probe. No site takes more.
pub const PROBE_BYTES: RangeInclusive<u64> = 2 * FIRST_BURST_BYTES..=16 << 20;
const FIRST_BURST_BYTES: u64 = 32 << 10;
/// The second burst is sized to take this long, and is cut off when the probe has taken `MAX_PROBE_TIME`.
const TARGET_BURST_TIME: Duration = Duration::from_millis(750);
const MAX_PROBE_TIME: Duration = Duration::from_secs(2);
/// The time limit of the whole exchange, including the wait for the receiver's turn.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);
/// A site that probes again within this time is given the last result.
const RESULT_TTL: Duration = Duration::from_secs(60);
/// The most that a burst's second half may be believed to beat the whole by.
const MAX_SLOW_START_FACTOR: u64 = 4;
const FRAME_BYTES: usize = 32;

/// Sends probes and answers them. One goes out at a time, and one comes in, or they would measure each other.
pub struct BandwidthProber {
    core: Arc<AgentCore>,
    net: LateBoundNetwork,
    /// The most bytes that one of this site's probes may send. With `None`, it sends no probes.
    max_bytes: Option<u64>,
    sending: Mutex<()>,
    /// When each peer last probed, and with what result.
    received: Mutex<HashMap<SiteId, (Instant, Option<u64>)>>,
}

/// What the receiver of a probe says to its sender.
#[derive(Serialize, Deserialize)]
enum BandwidthProbeReply {
    /// Send a burst of this many bytes.
    Send(u64),
    /// Ends the probe, with the rate in bytes a second.
    Rate(u64),
}

impl BandwidthProber {
    pub fn new(core: &Arc<AgentCore>, net: &LateBoundNetwork, max_bytes: Option<u64>) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            net: net.clone(),
            max_bytes,
            sending: Mutex::default(),
            received: Mutex::default(),
        })
    }

    /// Measures the link to a peer, and tells the scheduler the rate if that works.
    pub async fn probe(self: Arc<Self>, peer: SiteId) {
        let Some(max_bytes) = self.max_bytes else { return };
        let _turn = self.sending.lock().await;
        let start = Instant::now();
        let rate = timeout(EXCHANGE_TIMEOUT, self.send_bursts(peer, max_bytes)).await.ok().flatten();
        tracing::debug!(%peer, rate, took = ?start.elapsed(), "probed a link");
        if let Some(rate) = rate {
            self.core.handle(Event::Bandwidth(peer, rate));
        }
    }

    async fn send_bursts(&self, peer: SiteId, mut left: u64) -> Option<u64> {
        let (mut send, mut recv) = self.net.open(peer).await.ok()?;
        write_frame(&mut send, &StreamRequest::Probe(left)).await.ok()?;
        loop {
            match read_frame(&mut recv, FRAME_BYTES).await.ok()? {
                BandwidthProbeReply::Rate(rate) => {
                    // Otherwise the rest of a burst that was cut off would still be sent.
                    let _ = send.reset(0u32.into());
                    return Some(rate);
                }
                BandwidthProbeReply::Send(bytes) => {
                    left = left.checked_sub(bytes)?;
                    // This fails if the receiver has seen enough, and then its reply is on the way.
                    let _ = send.write_chunk(vec![0; bytes as usize].into()).await;
                }
            }
        }
    }

    /// Receives a peer's probe, and tells it the rate.
    pub async fn serve(&self, peer: SiteId, max_bytes: u64, mut send: SendStream, mut recv: RecvStream) {
        let Ok(mut received) = timeout(EXCHANGE_TIMEOUT, self.received.lock()).await else { return };
        received.retain(|_, (last, _)| last.elapsed() < RESULT_TTL);
        let rate = match received.get(&peer) {
            Some(&(_, rate)) => rate,
            None => {
                let rate = measure(max_bytes.min(*PROBE_BYTES.end()), &mut send, &mut recv).await;
                received.insert(peer, (Instant::now(), rate));
                rate
            }
        };
        drop((received, recv));
        if let Some(rate) = rate {
            let _ = timeout(EXCHANGE_TIMEOUT, write_frame(&mut send, &BandwidthProbeReply::Rate(rate))).await;
        }
    }
}

async fn measure(max_bytes: u64, send: &mut SendStream, recv: &mut RecvStream) -> Option<u64> {
    let deadline = Instant::now() + MAX_PROBE_TIME;
    let left = max_bytes.checked_sub(FIRST_BURST_BYTES)?;
    let first_burst = BurstArrivals::request(FIRST_BURST_BYTES, deadline, send, recv).await;
    let first = first_burst.rate();
    let bytes = first.map_or(left, |rate| left.min((rate as f64 * TARGET_BURST_TIME.as_secs_f64()) as u64));
    if first_burst.bytes() < FIRST_BURST_BYTES || bytes < FIRST_BURST_BYTES {
        return first;
    }
    BurstArrivals::request(bytes, deadline, send, recv).await.rate().or(first)
}

/// The times at which a burst arrived, each with the bytes that had come by then. The round trip before the
/// first is left out.
struct BurstArrivals(Vec<(Instant, u64)>);

impl BurstArrivals {
    async fn request(bytes: u64, deadline: Instant, send: &mut SendStream, recv: &mut RecvStream) -> Self {
        let mut burst = Self(Vec::new());
        let arrivals = async {
            write_frame(send, &BandwidthProbeReply::Send(bytes)).await.ok()?;
            while burst.bytes() < bytes {
                // The read is unordered, so that a lost packet does not hold up those behind it.
                let chunk = recv.read_chunk(usize::MAX, false).await.ok()??;
                // One sample for each KiB bounds the memory, however small the pieces are.
                let total = burst.bytes() + chunk.bytes.len() as u64;
                burst.0.pop_if(|(_, last)| *last >> 10 == total >> 10);
                burst.0.push((Instant::now(), total));
            }
            Some(())
        };
        let _ = timeout_at(deadline, arrivals).await;
        burst
    }

    fn bytes(&self) -> u64 {
        self.0.last().map_or(0, |&(_, bytes)| bytes)
    }

    /// Returns the burst's rate, or that of its second half if slow start held the first back.
    fn rate(&self) -> Option<u64> {
        // The last eighth is left out: lost packets come again a round trip later, however fast the link.
        let most = self.0.partition_point(|&(_, bytes)| bytes < self.bytes() - self.bytes() / 8);
        let (&(end, all), earlier) = self.0.get(..=most)?.split_last()?;
        let since = |&(start, bytes): &(Instant, u64)| rate(all - bytes, end - start);
        let whole = since(earlier.first()?);
        let late = earlier.iter().rfind(|&&(_, bytes)| bytes <= all / 2).map_or(whole, since);
        Some(late.clamp(whole, whole.saturating_mul(MAX_SLOW_START_FACTOR)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate_of(samples: &[(u64, u64)]) -> Option<u64> {
        let start = Instant::now();
        BurstArrivals(samples.iter().map(|&(ms, bytes)| (start + Duration::from_millis(ms), bytes)).collect())
            .rate()
    }

    #[test]
    fn slow_start_is_left_out_within_reason() {
        assert_eq!(rate_of(&[(0, 0), (250, 100), (750, 500), (1_000, 1_000)]), Some(2_000));
        assert_eq!(rate_of(&[(0, 0), (1_000, 500), (1_000, 1_000)]), Some(4_000));
    }

    #[test]
    fn a_late_last_packet_costs_nothing() {
        assert_eq!(rate_of(&[(0, 0), (250, 500), (500, 1_000), (900, 1_010)]), Some(2_000));
    }

    #[test]
    fn one_packet_or_none_says_nothing() {
        assert_eq!([rate_of(&[]), rate_of(&[(0, 1_200)])], [None, None]);
    }
}
