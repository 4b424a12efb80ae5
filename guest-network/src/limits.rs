//! How much one sandbox may hold open. The counts leave a quarter of the process's descriptors to its other work.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// The largest datagram.
pub const DATAGRAM_BYTES: usize = 65_535;
/// How long a UDP flow lasts in which neither end sends.
pub const UDP_IDLE: Duration = Duration::from_secs(120);
/// How long a query waits for a name server.
pub const QUERY_WAIT: Duration = Duration::from_secs(10);
/// The largest head of a request to the proxy, or of a response.
pub const HEAD_BYTES: usize = 64 << 10;
pub const HEAD_FIELDS: usize = 256;
/// How long the proxy waits for the head of a request.
pub const HEAD_WAIT: Duration = Duration::from_secs(60);

/// Each takes up to two descriptors.
pub fn connections() -> usize {
    share_of_descriptors(4).min(1024)
}

pub fn udp_flows() -> usize {
    share_of_descriptors(8).min(256)
}

/// For each of up to three name servers.
pub fn queries() -> usize {
    share_of_descriptors(24).min(64)
}

fn share_of_descriptors(divisor: u64) -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    usize::try_from(descriptors / divisor).unwrap_or(usize::MAX).max(1)
}
