//! Times real agents on loopback. `cargo bench --bench grid -- [NAME]...` runs some or all of the cases.
//!
//! `peers` and `reality` have tables of their own, and `peers:ROW` is one row of the first.
//! `GRIDLB_BENCH_SCALE=0.05` shrinks their sizes and rounds for a trial.

mod commands;
mod failover;
#[path = "../harness/mod.rs"]
mod harness;
mod http;
mod measure;
mod peers;
mod sharing;
mod sim_accuracy;
mod transfer;

/// The name, whether it runs when none is given, and the case.
const CASES: &[(&str, bool, fn())] = &[
    ("spread", true, failover::spread),
    ("failover", true, failover::failover),
    ("commands", true, commands::commands),
    ("workloads", true, commands::workloads),
    ("calm", false, failover::calm),
    ("http", false, http::http),
    ("sharing", false, sharing::sharing),
    ("transfer", false, transfer::transfer),
];

fn main() {
    let mut names: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let mut known: Vec<_> = CASES.iter().map(|case| case.0.to_owned()).collect();
    known.extend(peers::names().chain(["reality".into()]));
    for name in &names {
        assert!(known.contains(name), "there is no case {name}: choose from {known:?}");
    }
    if names.is_empty() {
        names.extend(CASES.iter().filter(|case| case.1).map(|case| case.0.to_owned()));
    }
    let cases: Vec<_> = CASES.iter().filter(|case| names.iter().any(|name| name == case.0)).collect();
    if !cases.is_empty() {
        println!("| Case | Median | Least | Most | Runs |\n| --- | --- | --- | --- | --- |");
        cases.iter().for_each(|case| case.2());
        println!();
    }
    peers::run(&names);
    if names.iter().any(|name| name == "reality") {
        sim_accuracy::compare();
    }
}

fn row(case: &str, unit: &str, mut samples: Vec<f64>) {
    samples.sort_by(f64::total_cmp);
    let show = |value: f64| format!("{value:.*} {unit}", if value < 100.0 { 2 } else { 0 });
    let (median, least, most) = (samples[samples.len() / 2], samples[0], samples[samples.len() - 1]);
    println!("| {case} | {} | {} | {} | {} |", show(median), show(least), show(most), samples.len());
}
