//! Real agents on slow, lossy, translated and broken links, in network namespaces.
//!
//! Needs root and Debian's iproute2, nftables, vde-switch, vde-wirefilter and busybox-static.
//! So `cargo test` leaves it out:
//!
//! ```text
//! cargo test --test network -- --nocapture
//! ```
//!
//! Failover and healing times are printed, never asserted. `GRIDLB_ROUNDS` sets how many are taken.

mod addresses;
mod array_job;
mod bridged_grid;
mod doctor;
#[path = "../harness/mod.rs"]
mod harness;
mod hung_mounts;
mod namespace;
mod partition;
mod wide_area;

use std::time::Duration;

fn rounds() -> usize {
    std::env::var("GRIDLB_ROUNDS").map_or(2, |rounds| rounds.parse().expect("GRIDLB_ROUNDS is a number"))
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    let [least, median, most] = [0, times.len() / 2, times.len() - 1].map(|at| times[at].as_millis());
    println!("{what}: median {median} ms, from {least} to {most} in {} rounds", times.len());
}
