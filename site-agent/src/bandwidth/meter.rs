//! The rate of real transfers of inputs. Those that overlap share the link, so they are measured as one.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use common::SiteId;

use super::rate;
use crate::lock;

/// With fewer bytes, round trips and slow start set the time, unless the link is slow enough to take `LONG`.
const LARGE: u64 = 8 << 20;
const LEAST: u64 = 256 << 10;
const LONG: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Meters(Mutex<HashMap<SiteId, Spell>>);

/// A time in which some transfer to one site was always under way.
struct Spell {
    began: Instant,
    open: usize,
    /// `None` once one has broken off, as nobody knows how much of that arrived.
    delivered: Option<u64>,
}

impl Meters {
    /// Each call needs one of [`Self::end`].
    pub fn begin(&self, peer: SiteId, now: Instant) {
        lock(&self.0).entry(peer).or_insert(Spell { began: now, open: 0, delivered: Some(0) }).open += 1;
    }

    /// Returns the rate, if this was the last transfer and they were large enough to mean something.
    pub fn end(&self, peer: SiteId, now: Instant, delivered: Option<u64>) -> Option<u64> {
        let mut spells = lock(&self.0);
        let spell = spells.get_mut(&peer)?;
        spell.delivered = spell.delivered.zip(delivered).map(|(earlier, bytes)| earlier + bytes);
        spell.open -= 1;
        if spell.open > 0 {
            return None;
        }
        let Spell { began, delivered, .. } = spells.remove(&peer)?;
        let (bytes, took) = (delivered?, now - began);
        (bytes >= LARGE || bytes >= LEAST && took >= LONG).then(|| rate(bytes, took))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is reported of transfers that begin together, and end after `seconds`.
    fn reported(transfers: &[Option<u64>], seconds: u64) -> Vec<u64> {
        let (meters, peer, now) = (Meters::default(), SiteId([1; 32]), Instant::now());
        transfers.iter().for_each(|_| meters.begin(peer, now));
        let end = now + Duration::from_secs(seconds);
        transfers.iter().filter_map(|&delivered| meters.end(peer, end, delivered)).collect()
    }

    #[test]
    fn transfers_that_overlap_add_up() {
        assert_eq!(reported(&[Some(4_000_000), Some(6_000_000)], 1), [10_000_000]);
    }

    #[test]
    fn a_small_transfer_counts_only_if_it_is_slow_and_a_broken_one_never() {
        assert_eq!(reported(&[Some(1_000_000)], 10), [100_000]);
        assert!(reported(&[Some(1_000_000)], 1).is_empty());
        assert!(reported(&[None, Some(LARGE)], 10).is_empty());
    }
}
