//! Repeats Wei Nini and Song Yi's two experiments, over many seeds.
//!
//! The task sizes, the counts of tasks and nodes, and the length of a round are from their paper. The other
//! parameters are not.

use fastrand::Rng;
use gridlb_policy::planner::{Algorithm, RunTimeMatrix, map};

use crate::{LIVE_EFFORT, between};

const SEEDS: u64 = 1_000;
const NODES: usize = 10;
const ROUND_SECONDS: f64 = 6.0;
/// Tasks in a round: about what one can finish, and well over it.
const BATCHES: [usize; 2] = [25, 40];

pub fn run() {
    println!("\nMeans of {SEEDS} seeds with 95% intervals; then the difference from BNPP, seed by seed");
    compare("Makespan of 20 tasks, in seconds", |random, algorithm| {
        let speeds = speeds(random);
        map(&batch(random, &speeds, 20), algorithm, LIVE_EFFORT).makespan
    });
    for size in BATCHES {
        println!("\n1,000 tasks in rounds of {size}");
        compare("Standard deviation of the nodes' completion rates, in points", |random, algorithm| {
            deviation(
                &rounds(random, algorithm, size).map(|node| 100.0 * node.finished / node.given.max(1.0)),
            )
        });
        compare("Percent not finished within their round", |random, algorithm| {
            rounds(random, algorithm, size).iter().map(|node| node.given - node.finished).sum::<f64>() / 10.0
        });
    }
}

/// Draws the nodes' speeds in MIPS. The range puts makespans near the published ones.
fn speeds(random: &mut Rng) -> [f64; NODES] {
    std::array::from_fn(|_| between(random, 20_000.0, 60_000.0))
}

/// Load and bandwidth are drawn anew for each batch, and the planner knows them exactly.
fn batch(random: &mut Rng, speeds: &[f64; NODES], tasks: usize) -> RunTimeMatrix {
    let nodes = speeds.map(|speed| (speed, between(random, 0.0, 1.0), between(random, 10.0, 100.0)));
    let row = |_| {
        let (instructions, megabytes) = (between(random, 1_000.0, 100_000.0), between(random, 1.0, 10.0));
        nodes.map(|(speed, load, bandwidth)| megabytes / bandwidth + instructions / speed * (1.0 + load))
    };
    RunTimeMatrix::new(NODES, (0..tasks).flat_map(row).collect()).expect("the times are positive")
}

#[derive(Clone, Copy, Default)]
struct NodeCounts {
    given: f64,
    finished: f64,
}

/// A node starts each round idle, and runs its tasks in the order of their arrival.
fn rounds(random: &mut Rng, algorithm: Algorithm, size: usize) -> [NodeCounts; NODES] {
    let (speeds, mut counts) = (speeds(random), [NodeCounts::default(); NODES]);
    for _ in 0..1_000 / size {
        let (matrix, mut clocks) = (batch(random, &speeds, size), [0.0; NODES]);
        for (task, node) in map(&matrix, algorithm, LIVE_EFFORT).assignment.into_iter().enumerate() {
            clocks[node] += matrix.time(task, node);
            counts[node].given += 1.0;
            counts[node].finished += f64::from(clocks[node] <= ROUND_SECONDS);
        }
    }
    counts
}

/// Every algorithm meets the same instances. A lower score is better.
fn compare(title: &str, score: impl Fn(&mut Rng, Algorithm) -> f64) {
    let scores = |it| (0..SEEDS).map(|seed| score(&mut Rng::with_seed(seed), it)).collect::<Vec<_>>();
    let bnpp = scores(Algorithm::Bnpp);
    println!("{title}");
    for algorithm in Algorithm::ALL {
        let own = scores(algorithm);
        let differences: Vec<f64> = own.iter().zip(&bnpp).map(|(own, bnpp)| own - bnpp).collect();
        let wins = differences.iter().filter(|&&difference| difference < 0.0).count();
        let losses = differences.iter().filter(|&&difference| difference > 0.0).count();
        let (own, differences) = (interval(&own), interval(&differences));
        println!("  {algorithm:10}{own}  {differences}  beats BNPP {wins:4}, loses {losses:4}");
    }
}

fn interval(values: &[f64]) -> String {
    format!("{:7.3} ± {:.3}", mean(values), 1.96 * deviation(values) / (values.len() as f64).sqrt())
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn deviation(values: &[f64]) -> f64 {
    let mean = mean(values);
    (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (values.len() - 1) as f64).sqrt()
}
