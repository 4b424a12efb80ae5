//! A probe sends trains of filler the way that inputs would go, and the receiver times their arrival.
//!
//! A short train goes first, and sizes the second, so that a slow link is not flooded.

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
use crate::agent::Agent;
use crate::net::{RecvStream, SendStream, read_frame, write_frame};
use crate::transfer::Request;

/// What an owner may allow for one probe. No site takes more.
pub const PROBE_BYTES: RangeInclusive<u64> = 2 * SCOUT..=16 << 20;
const SCOUT: u64 = 32 << 10;
/// The second train is sized to take this long, and is cut off when the probe has taken `LONGEST`.
const AIM: Duration = Duration::from_millis(750);
const LONGEST: Duration = Duration::from_secs(2);
/// For the whole exchange, with the wait for the receiver's turn.
const PATIENCE: Duration = Duration::from_secs(5);
/// A site that probes again within this time is given the last result.
const REST: Duration = Duration::from_secs(60);
/// The most that a train's second half may be believed to beat the whole by.
const RAMP: u64 = 4;
const FRAME_BYTES: usize = 32;

/// One probe goes out at a time, and one comes in, or they would measure each other.
#[derive(Default)]
pub struct Probes {
    sending: Mutex<()>,
    /// When each peer last probed, and with what result.
    received: Mutex<HashMap<SiteId, (Instant, Option<u64>)>>,
}

/// From the receiver. The sender's request says how many bytes it would send at most.
#[derive(Serialize, Deserialize)]
enum Reply {
    /// Send a train of this many bytes.
    Send(u64),
    /// In bytes a second.
    Rate(u64),
}

impl Agent {
    pub async fn probe(self: Arc<Self>, peer: SiteId) {
        let Some(most) = self.settings.probe else { return };
        let _turn = self.probes.sending.lock().await;
        let start = Instant::now();
        let rate = timeout(PATIENCE, self.send_trains(peer, most)).await.ok().flatten();
        tracing::debug!(%peer, rate, took = ?start.elapsed(), "probed a link");
        if let Some(rate) = rate {
            self.handle(Event::Bandwidth(peer, rate));
        }
    }

    async fn send_trains(&self, peer: SiteId, mut left: u64) -> Option<u64> {
        let (mut send, mut recv) = self.net().open(peer).await.ok()?;
        write_frame(&mut send, &Request::Probe(left)).await.ok()?;
        loop {
            match read_frame(&mut recv, FRAME_BYTES).await.ok()? {
                Reply::Rate(rate) => {
                    // Otherwise the rest of a train that was cut off would still be sent.
                    let _ = send.reset(0u32.into());
                    return Some(rate);
                }
                Reply::Send(bytes) => {
                    left = left.checked_sub(bytes)?;
                    // This fails if the receiver has seen enough, and then its reply is on the way.
                    let _ = send.write_chunk(vec![0; bytes as usize].into()).await;
                }
            }
        }
    }

    pub async fn serve_probe(&self, peer: SiteId, most: u64, mut send: SendStream, mut recv: RecvStream) {
        let Ok(mut received) = timeout(PATIENCE, self.probes.received.lock()).await else { return };
        received.retain(|_, (last, _)| last.elapsed() < REST);
        let rate = match received.get(&peer) {
            Some(&(_, rate)) => rate,
            None => {
                let rate = measure(most.min(*PROBE_BYTES.end()), &mut send, &mut recv).await;
                received.insert(peer, (Instant::now(), rate));
                rate
            }
        };
        drop((received, recv));
        if let Some(rate) = rate {
            let _ = timeout(PATIENCE, write_frame(&mut send, &Reply::Rate(rate))).await;
        }
    }
}

async fn measure(most: u64, send: &mut SendStream, recv: &mut RecvStream) -> Option<u64> {
    let (deadline, left) = (Instant::now() + LONGEST, most.checked_sub(SCOUT)?);
    let scout = Train::call(SCOUT, deadline, send, recv).await;
    let first = scout.rate();
    let bytes = first.map_or(left, |rate| left.min((rate as f64 * AIM.as_secs_f64()) as u64));
    if scout.bytes() < SCOUT || bytes < SCOUT {
        return first;
    }
    Train::call(bytes, deadline, send, recv).await.rate().or(first)
}

/// Times, each with the bytes that had come by then. The round trip before the first is left out.
struct Train(Vec<(Instant, u64)>);

impl Train {
    async fn call(bytes: u64, deadline: Instant, send: &mut SendStream, recv: &mut RecvStream) -> Self {
        let mut train = Self(Vec::new());
        let arrivals = async {
            write_frame(send, &Reply::Send(bytes)).await.ok()?;
            while train.bytes() < bytes {
                // Unordered, so that a lost packet does not hold up those behind it.
                let chunk = recv.read_chunk(usize::MAX, false).await.ok()??;
                // One mark for each KiB bounds the memory, however small the pieces are.
                let total = train.bytes() + chunk.bytes.len() as u64;
                train.0.pop_if(|(_, last)| *last >> 10 == total >> 10);
                train.0.push((Instant::now(), total));
            }
            Some(())
        };
        let _ = timeout_at(deadline, arrivals).await;
        train
    }

    fn bytes(&self) -> u64 {
        self.0.last().map_or(0, |&(_, bytes)| bytes)
    }

    /// That of the second half, if slow start held the first back.
    fn rate(&self) -> Option<u64> {
        // The last eighth is left out: lost packets come again a round trip later, however fast the link.
        let most = self.0.partition_point(|&(_, bytes)| bytes < self.bytes() - self.bytes() / 8);
        let (&(end, all), earlier) = self.0.get(..=most)?.split_last()?;
        let since = |&(start, bytes): &(Instant, u64)| rate(all - bytes, end - start);
        let whole = since(earlier.first()?);
        let late = earlier.iter().rfind(|&&(_, bytes)| bytes <= all / 2).map_or(whole, since);
        Some(late.clamp(whole, whole.saturating_mul(RAMP)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate_of(marks: &[(u64, u64)]) -> Option<u64> {
        let start = Instant::now();
        Train(marks.iter().map(|&(ms, bytes)| (start + Duration::from_millis(ms), bytes)).collect()).rate()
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
