//! Measures the planner on random matrices of other sizes and kinds, so that it is not judged on one family alone.

use std::time::Duration;

use fastrand::Rng;
use gridlb_policy::planner::{Algorithm, RunTimeMatrix, map, thorough};

use crate::{LIVE_EFFORT, between, percent_over, timed};

#[derive(Clone, Copy, Debug)]
enum MatrixKind {
    /// Every time is drawn by itself.
    Unrelated,
    /// A task's size times a factor drawn for each machine, sorted so that the same machines are always faster.
    Consistent,
    /// A task's size over the machine's speed.
    Related,
    /// As related, but each task can run on about a quarter of the machines.
    Restricted,
}

const KINDS: [MatrixKind; 4] =
    [MatrixKind::Unrelated, MatrixKind::Consistent, MatrixKind::Related, MatrixKind::Restricted];

pub fn run() {
    println!("\nThe default against the best heuristic, at an effort of {LIVE_EFFORT}: means of 100 seeds");
    for (tasks, machines) in [(4, 4), (16, 4), (64, 8), (64, 64)] {
        for kind in KINDS {
            report(kind, tasks, machines, 100, |_| LIVE_EFFORT);
        }
    }
    println!("\nThe same at the effort of `gridlb plan`: one seed");
    for (tasks, machines) in [(100, 50), (200, 10), (2_000, 64), (100_000, 100)] {
        for kind in KINDS {
            report(kind, tasks, machines, 1, thorough);
        }
    }
}

fn report(kind: MatrixKind, tasks: usize, machines: usize, seeds: u32, effort: fn(&RunTimeMatrix) -> u64) {
    let (mut change, mut total) = (0.0, Duration::ZERO);
    for seed in 0..seeds {
        let matrix = draw(kind, tasks, machines, &mut Rng::with_seed(seed.into()));
        let heuristics = Algorithm::ALL[1..].iter().filter(|algorithm| algorithm.suits(&matrix));
        let start = heuristics.map(|&it| map(&matrix, it, 0).makespan).fold(f64::INFINITY, f64::min);
        let (mapping, time) = timed(&matrix, Algorithm::Default, effort(&matrix));
        change += percent_over(mapping.makespan, start) / f64::from(seeds);
        total += time;
    }
    println!("  {tasks:6} x {machines:<4}{:11}{change:+7.2}% in {:.2?}", format!("{kind:?}"), total / seeds);
}

fn draw(kind: MatrixKind, tasks: usize, machines: usize, random: &mut Rng) -> RunTimeMatrix {
    let speeds: Vec<f64> = (0..machines).map(|_| between(random, 1.0, 4.0)).collect();
    let mut times = Vec::new();
    for _ in 0..tasks {
        let (size, home) = (between(random, 1.0, 100.0), random.usize(..machines));
        let time = |machine: usize| match kind {
            MatrixKind::Unrelated => between(random, 1.0, 100.0),
            MatrixKind::Consistent => size * between(random, 1.0, 10.0),
            MatrixKind::Restricted if machine != home && random.f64() > 0.25 => f64::INFINITY,
            MatrixKind::Related | MatrixKind::Restricted => size / speeds[machine],
        };
        let mut row: Vec<f64> = (0..machines).map(time).collect();
        if matches!(kind, MatrixKind::Consistent) {
            row.sort_by(f64::total_cmp);
        }
        times.extend(row);
    }
    RunTimeMatrix::new(machines, times).expect("every task has a home")
}
