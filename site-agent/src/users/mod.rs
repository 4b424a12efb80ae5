//! Users' accounts on this machine, and the rights with which each job runs.

mod account_cache;
mod trust;

pub use account_cache::AccountCache;
pub use trust::{RunRights, TrustPolicy};

/// Whether the agent runs as root, and so serves all the users of its machine.
pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
