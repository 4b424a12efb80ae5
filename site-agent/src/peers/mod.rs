//! The agent's side of the network: it lets other sites in, and answers their messages and streams.

mod flows;
mod network_handler;
mod reachability;
mod streams;

pub use flows::FlowCounter;
pub use network_handler::{AgentNetworkHandler, secret_hash};
pub use reachability::set_dialable;
pub use streams::StreamServer;
