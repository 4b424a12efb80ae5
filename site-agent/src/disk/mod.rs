//! The state directory, and the ways in which the agent reads and writes files without blocking its runtime.

pub mod chunks;
mod durable_write;
pub mod fs_timeout;
mod state_dir;

pub use durable_write::{private_file, sync_parent};
pub use state_dir::StateDir;
