//! Times real agents on loopback. `cargo bench --bench grid -- [NAME]...` runs some or all of the cases.

mod commands;
mod failover;
#[path = "../harness/mod.rs"]
mod harness;
mod transfer;

/// The name, whether it runs when none is given, and the case.
const CASES: &[(&str, bool, fn())] = &[
    ("spread", true, failover::spread),
    ("failover", true, failover::failover),
    ("throughput", true, commands::throughput),
    ("commands", true, commands::commands),
    ("workloads", true, commands::workloads),
    ("calm", false, failover::calm),
    ("transfer", false, transfer::transfer),
];

fn main() {
    let names: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for name in &names {
        let known: Vec<_> = CASES.iter().map(|case| case.0).collect();
        assert!(known.contains(&name.as_str()), "there is no case {name}: choose from {known:?}");
    }
    println!("| Case | Median | Least | Most | Runs |\n| --- | --- | --- | --- | --- |");
    for &(name, usual, case) in CASES {
        if if names.is_empty() { usual } else { names.iter().any(|given| given == name) } {
            case();
        }
    }
}

fn row(case: &str, unit: &str, mut samples: Vec<f64>) {
    samples.sort_by(f64::total_cmp);
    let show = |value: f64| format!("{value:.*} {unit}", if value < 100.0 { 2 } else { 0 });
    let (median, least, most) = (samples[samples.len() / 2], samples[0], samples[samples.len() - 1]);
    println!("| {case} | {} | {} | {} | {} |", show(median), show(least), show(most), samples.len());
}
