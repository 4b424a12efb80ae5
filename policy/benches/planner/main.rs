//! Measures the planner: `cargo bench -p gridlb-policy --bench planner -- [DIR | published | shapes]...`
//!
//! DIR holds matrices and a `reference.tsv`. With no argument, it runs the two that need no files.

mod known_results;
mod paper_experiments;
mod random_matrices;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use gridlb_policy::planner::{Algorithm, Mapping, RunTimeMatrix, map};

/// What the scheduler can afford between two events.
const LIVE_EFFORT: u64 = 20_000;

fn main() -> ExitCode {
    let mut parts: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if parts.is_empty() {
        parts = vec!["published".into(), "shapes".into()];
    }
    for part in parts {
        match part.as_str() {
            "published" => paper_experiments::run(),
            "shapes" => random_matrices::run(),
            dir => {
                if let Err(error) = known_results::run(dir.as_ref()) {
                    eprintln!("{error}");
                    return ExitCode::FAILURE;
                }
            }
        }
    }
    ExitCode::SUCCESS
}

#[expect(clippy::disallowed_methods, reason = "the planner has no clock, but its benchmark needs one")]
fn timed(matrix: &RunTimeMatrix, algorithm: Algorithm, effort: u64) -> (Mapping, Duration) {
    let start = Instant::now();
    (map(matrix, algorithm, effort), start.elapsed())
}

fn percent_over(value: f64, base: f64) -> f64 {
    100.0 * (value / base - 1.0)
}

fn between(random: &mut fastrand::Rng, low: f64, high: f64) -> f64 {
    low + (high - low) * random.f64()
}
