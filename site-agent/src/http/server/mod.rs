//! The two listeners, the control socket and TCP, and the limits on what callers may keep open.

pub mod connection_limit;
pub mod control_socket;
pub mod stream_limit;
mod tcp;
pub mod tcp_connections;
mod tls;
