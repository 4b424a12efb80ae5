//! How fast inputs go to each other site: seen in real transfers, or found by a probe.

mod meter;
mod probe;

pub use meter::Meters;
pub use probe::{PROBE_BYTES, Probes};

/// Bytes a second.
fn rate(bytes: u64, took: std::time::Duration) -> u64 {
    (bytes as f64 / took.as_secs_f64().max(1e-6)) as u64
}
