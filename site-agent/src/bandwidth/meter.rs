//! The rate of real transfers of inputs. Those that overlap share the link, so they are measured as one.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use common::SiteId;

use super::rate;
use crate::lock;

/// A transfer of this size always counts. With fewer bytes, round trips and slow start may set the time.
const FAST_SAMPLE_BYTES: u64 = 8 << 20;
/// A transfer of this size counts if the link is so slow that it takes `SLOW_SAMPLE_TIME`.
const SLOW_SAMPLE_BYTES: u64 = 256 << 10;
const SLOW_SAMPLE_TIME: Duration = Duration::from_secs(2);

/// Times the transfers of inputs to each site.
#[derive(Default)]
pub struct TransferMeter(Mutex<HashMap<SiteId, BusyPeriod>>);

/// A time in which some transfer to one site was always under way.
struct BusyPeriod {
    began: Instant,
    open: usize,
    /// The bytes so far. This is `None` once a transfer has broken off, as nobody knows how much of that
    /// arrived.
    delivered: Option<u64>,
}

impl TransferMeter {
    /// Notes the start of a transfer. Each call needs one of [`Self::end`].
    pub fn begin(&self, peer: SiteId, now: Instant) {
        lock(&self.0).entry(peer).or_insert(BusyPeriod { began: now, open: 0, delivered: Some(0) }).open += 1;
    }

    /// Returns the rate, if this was the last transfer and they were large enough to mean something.
    pub fn end(&self, peer: SiteId, now: Instant, delivered: Option<u64>) -> Option<u64> {
        let mut periods = lock(&self.0);
        let period = periods.get_mut(&peer)?;
        period.delivered = period.delivered.zip(delivered).map(|(earlier, bytes)| earlier + bytes);
        period.open -= 1;
        if period.open > 0 {
            return None;
        }
        let BusyPeriod { began, delivered, .. } = periods.remove(&peer)?;
        let (bytes, took) = (delivered?, now - began);
        (bytes >= FAST_SAMPLE_BYTES || bytes >= SLOW_SAMPLE_BYTES && took >= SLOW_SAMPLE_TIME)
            .then(|| rate(bytes, took))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is reported of transfers that begin together, and end after `seconds`.
    fn reported(transfers: &[Option<u64>], seconds: u64) -> Vec<u64> {
        let (meter, peer, now) = (TransferMeter::default(), SiteId([1; 32]), Instant::now());
        for _ in transfers {
            meter.begin(peer, now);
        }
        let end = now + Duration::from_secs(seconds);
        transfers.iter().filter_map(|&delivered| meter.end(peer, end, delivered)).collect()
    }

    #[test]
    fn transfers_that_overlap_add_up() {
        assert_eq!(reported(&[Some(4_000_000), Some(6_000_000)], 1), [10_000_000]);
    }

    #[test]
    fn a_small_transfer_counts_only_if_it_is_slow_and_a_broken_one_never() {
        assert_eq!(reported(&[Some(1_000_000)], 10), [100_000]);
        assert!(reported(&[Some(1_000_000)], 1).is_empty());
        assert!(reported(&[None, Some(FAST_SAMPLE_BYTES)], 10).is_empty());
    }
}
