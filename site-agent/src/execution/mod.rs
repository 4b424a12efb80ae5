//! Runs tasks at this site: checks that a guest could run here, prepares each run, and hands it to the backend.

mod backend;
mod launch;
mod preflight;
mod shared_dir_proof;
mod stdin_relay;

pub use backend::BackendSupervisor;
pub use launch::Launcher;
pub use preflight::Preflight;
pub use shared_dir_proof::SharedDirProofs;
pub use stdin_relay::StdinRelays;
