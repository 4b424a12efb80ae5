//! QUIC's settings. A connection has small limits until its peer is admitted, and large ones afterwards.

use std::sync::Arc;
use std::time::Duration;

use quinn::congestion::BbrConfig;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    AckFrequencyConfig, ClientConfig, Connection, EndpointConfig, ServerConfig, TransportConfig, VarInt,
};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;

use super::SiteIdentity;

const IDLE_TIMEOUT_MILLIS: u32 = 10_000;
const INITIAL_RTT: Duration = Duration::from_millis(50);
const UNADMITTED_WINDOW: u32 = 64 << 10;
/// This allows 20 MB/s on each stream at a round trip of 100 ms.
const STREAM_WINDOW: u32 = 2 << 20;
/// The most bulk streams that each end may have open.
const MAX_BULK_STREAMS: u32 = 64;
/// This is more than all streams together can fill, so that stuck transfers never block the control stream.
const MEMBER_WINDOW: u32 = (2 * MAX_BULK_STREAMS + 4) * STREAM_WINDOW;
/// Old heartbeats are worthless, so few are kept.
const DATAGRAM_BYTES: usize = 32 << 10;

/// Derives the endpoint's keys from the site's. They are then the same after a restart, so the first packet of a
/// dead connection is answered by a reset.
pub fn endpoint(identity: &SiteIdentity) -> EndpointConfig {
    let tag = hmac::sign(&identity.derive("connection ids"), &[]);
    let key = u64::from_le_bytes(std::array::from_fn(|at| tag.as_ref()[at]));
    let mut config = EndpointConfig::new(Arc::new(identity.derive("stateless resets")));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(key)));
    // All peers need a reset at once, and a reset is smaller than the packet that it answers.
    config.min_reset_interval(Duration::from_micros(100));
    config
}

pub fn server(tls: QuicServerConfig) -> ServerConfig {
    let mut config = ServerConfig::with_crypto(Arc::new(tls));
    config.transport_config(before_admission()).max_incoming(1024);
    config.incoming_buffer_size(UNADMITTED_WINDOW.into()).incoming_buffer_size_total(4 << 20);
    config
}

pub fn client(tls: QuicClientConfig) -> ClientConfig {
    let mut config = ClientConfig::new(Arc::new(tls));
    config.transport_config(before_admission());
    config
}

/// Raises the limits for a peer that is admitted, or whose key this site chose to dial.
pub fn raise_limits(connection: &Connection) {
    connection.set_receive_window(MEMBER_WINDOW.into());
    connection.set_max_concurrent_bi_streams((MAX_BULK_STREAMS + 1).into());
}

fn before_admission() -> Arc<TransportConfig> {
    // A heartbeat is then acknowledged while its receiver is awake anyway, and not by a timer of its own.
    let mut at_once = AckFrequencyConfig::default();
    at_once.ack_eliciting_threshold(0u32.into());
    let mut config = TransportConfig::default();
    config
        .max_idle_timeout(Some(VarInt::from_u32(IDLE_TIMEOUT_MILLIS).into()))
        .initial_rtt(INITIAL_RTT)
        .ack_frequency_config(Some(at_once))
        // Cubic takes all loss for congestion: at 100 ms and 2% it moved 0.12 MB/s, and BBR 8 MB/s.
        .congestion_controller_factory(Arc::new(BbrConfig::default()))
        .max_concurrent_bidi_streams(1u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .receive_window(UNADMITTED_WINDOW.into())
        .stream_receive_window(STREAM_WINDOW.into())
        .send_window(MEMBER_WINDOW.into())
        .datagram_receive_buffer_size(Some(DATAGRAM_BYTES))
        .datagram_send_buffer_size(DATAGRAM_BYTES);
    Arc::new(config)
}
