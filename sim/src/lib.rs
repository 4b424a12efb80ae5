//! Runs the daemon's own scheduler in virtual time. One seed decides everything, so any run can be replayed.
//!
//! - [`world`] simulates the machines and the network. It drives each site as the daemon does, and checks nothing.
//! - [`checks`] watches a world from the outside, and panics when a promise is broken.
//! - [`random_faults`] draws users and faults from a seed, heals the world, and demands that it settles.
//! - [`replay`] runs traces of jobs for `gridlb sim`. [`replay_input`] reads them, and [`replay_report`] sums them up.
//! - [`experiment`] measures the rules for reservations and for bids, each on its own.
//!
//! `GRIDLB_SEEDS=0..100000 cargo test --release -p gridlb-sim seeds` runs more than the usual thousand.

pub mod checks;
pub mod experiment;
pub mod random_faults;
pub mod replay;
pub mod replay_input;
pub mod replay_report;
pub mod world;

use std::time::Duration;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}
