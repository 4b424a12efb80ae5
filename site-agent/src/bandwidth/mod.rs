//! Measures how fast inputs go to each other site, in real transfers or with a probe.

mod meter;
mod probe;

pub use meter::TransferMeter;
pub use probe::{BandwidthProber, PROBE_BYTES};

/// Returns bytes a second.
fn rate(bytes: u64, took: std::time::Duration) -> u64 {
    (bytes as f64 / took.as_secs_f64().max(1e-6)) as u64
}
