//! Experiments on the rules for reservations and bids, over random workloads. Every setting and rule gets the same
//! seeds.

mod bidding_game;
mod budgets;
mod confidence_interval;
mod plot;
mod reservations;

use std::num::NonZero;
use std::{panic, thread};

pub use budgets::{BudgetPoint, BudgetResults};
pub use confidence_interval::ConfidenceInterval;
pub use reservations::{FitRuleStats, ReservationPoint, ReservationResults, VariedParameter};

/// A function that is called each time that a seed is done.
pub type ProgressCallback<'a> = &'a (dyn Fn() + Sync);

/// Runs `trial` for each seed on all cores, and returns the results in the order of the seeds.
fn for_each_seed<T: Send>(seeds: u32, progress: ProgressCallback, trial: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let seeds: Vec<u64> = (0..seeds.into()).collect();
    let each = seeds.len().div_ceil(thread::available_parallelism().map_or(1, NonZero::get)).max(1);
    let work =
        |part: &[u64]| part.iter().map(|&seed| trial(seed)).inspect(|_| progress()).collect::<Vec<_>>();
    thread::scope(|scope| {
        let start = |part| (part, thread::Builder::new().spawn_scoped(scope, move || work(part)));
        let threads: Vec<_> = seeds.chunks(each).map(start).collect();
        let results = threads.into_iter().flat_map(|(part, thread)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|bug| panic::resume_unwind(bug)),
            Err(_) => work(part),
        });
        results.collect()
    })
}
