//! Random faults from a seed. `GRIDLB_SEEDS` is one seed or a range, and `GRIDLB_TRACE=1` prints each step.

use std::env;
use std::ops::Range;

use gridlb_sim::random_faults::run;
use gridlb_sim::world::EventTrace;

/// Enough to tell one bug from several.
const FAILURES_SHOWN: usize = 10;

#[test]
fn seeds() {
    let trace = || if env::var_os("GRIDLB_TRACE").is_some() { EventTrace::Print } else { EventTrace::Off };
    let failures = chosen().filter_map(|seed| run(seed, trace()).err()).take(FAILURES_SHOWN);
    let failures: Vec<_> = failures.map(|failure| failure.to_string()).collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn a_seed_replays_step_for_step() {
    let trace = |seed| match run(seed, EventTrace::Keep(Vec::new())) {
        Ok(EventTrace::Keep(lines)) => lines,
        _ => panic!("seed {seed} left no trace"),
    };
    for seed in 0..5 {
        assert!(trace(seed) == trace(seed), "seed {seed} ran in two ways");
    }
    assert!(trace(0) != trace(1));
}

fn chosen() -> Range<u64> {
    let Ok(text) = env::var("GRIDLB_SEEDS") else { return 0..1_000 };
    let number = |text: &str| text.parse::<u64>().expect("GRIDLB_SEEDS is like 17 or 0..1000");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}
