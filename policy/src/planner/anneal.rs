//! The slow gains: simulated annealing over moves and swaps.
//!
//! The makespan is a poor guide, since most changes leave it alone. The search lowers the priced load instead,
//! plus a fine on all that a machine runs past a target, which it keeps just under the best makespan so far.

use fastrand::Rng;

use super::descent::NOISE;
use super::layout::{Exchange, Layout};
use super::prices::{Prices, cheapest, prices};
use super::{Effort, Mapping, Matrix};

const STAGES: u64 = 32;
/// The first temperature, as a share of a mean task's cost, and its factor from stage to stage.
const HEAT: f64 = 0.1;
const COOLING: f64 = 0.89;
/// The first fine, in prices, and its factor from stage to stage.
const FINE: f64 = 0.5;
const TIGHTENING: f64 = 1.08;
/// How far the target is under the best makespan, in temperatures.
const DEPTH: f64 = 1.0;
/// How many of a machine's tasks are tried for one swap.
const PARTNERS: usize = 16;
/// The steps that a trial, or ranking one option, is counted as.
const OVERHEAD: u64 = 8;

/// No mapping ends before `floor`.
pub fn anneal(matrix: &Matrix, start: Mapping, floor: f64, effort: &mut Effort) -> Mapping {
    if start.makespan <= floor || !effort.spend(2 * matrix.cells()) {
        return start;
    }
    let prices = effort.lend(4, |effort| prices(matrix, start.makespan, effort));
    let floor = floor.max(prices.bound);
    let options = options(matrix, &prices, start.makespan, effort);
    if options.is_empty() {
        return start;
    }
    let mut search = Search {
        layout: Layout::new(matrix, &start),
        prices: prices.of,
        dice: Rng::with_seed(0),
        best: start.clone(),
        moved: Vec::new(),
        heat: HEAT * start.makespan / matrix.tasks().max(matrix.machines()) as f64,
        fine: FINE,
        target: 0.0,
    };
    for stages_left in (1..=STAGES).rev() {
        if search.best.makespan * (1.0 - NOISE) <= floor {
            break;
        }
        effort.lend(stages_left, |effort| search.stage(&options, floor, effort));
        search.heat *= COOLING;
        search.fine *= TIGHTENING;
    }
    // Summed afresh, because running totals drift.
    start.or_better(Mapping::of(matrix, search.best.assignment))
}

/// The pairs of task and machine that could be in a mapping that ends before `ceiling`, likeliest first.
fn options(matrix: &Matrix, prices: &Prices, ceiling: f64, effort: &mut Effort) -> Vec<(usize, usize)> {
    let mut options = Vec::new();
    for (task, row) in matrix.rows().enumerate() {
        let Some((_, least)) = cheapest(row, &prices.of, ceiling) else { return Vec::new() };
        for (machine, (&time, price)) in row.iter().zip(&prices.of).enumerate() {
            let premium = time * price - least;
            if time < ceiling && premium < ceiling - prices.bound {
                options.push((premium.to_bits(), task * matrix.machines() + machine));
            }
        }
    }
    if !effort.spend(OVERHEAD * options.len() as u64) {
        return Vec::new();
    }
    options.sort_unstable();
    options.into_iter().map(|(_, cell)| (cell / matrix.machines(), cell % matrix.machines())).collect()
}

struct Search<'a> {
    layout: Layout<'a>,
    prices: Vec<f64>,
    dice: Rng,
    best: Mapping,
    /// The tasks moved since `best`, until there are so many that copying all is as quick.
    moved: Vec<usize>,
    heat: f64,
    fine: f64,
    target: f64,
}

impl Search<'_> {
    fn stage(&mut self, options: &[(usize, usize)], floor: f64, effort: &mut Effort) {
        let mut last = self.layout.last();
        self.aim(floor);
        while effort.spend(OVERHEAD) {
            let draw = self.dice.f64();
            let (task, to) = options[(draw * draw * options.len() as f64) as usize];
            if self.layout.assignment[task] == to {
                continue;
            }
            if !effort.spend(OVERHEAD + self.layout.held[to].len().min(PARTNERS) as u64) {
                break;
            }
            let (exchange, rise) = self.trial(task, to);
            // The count of leading zeros falls off exponentially, and is the same on every platform.
            if rise > self.heat * (f64::from(self.dice.u32(..).leading_zeros()) + 0.5) {
                continue;
            }
            self.layout.apply(exchange);
            if self.moved.len() < self.layout.assignment.len() {
                self.moved.extend([task].into_iter().chain(exchange.partner));
            }
            // While one machine is known to be late, the others need no look.
            let record = self.best.makespan * (1.0 - NOISE);
            if self.layout.loads[last] < record && effort.spend(self.prices.len() as u64) {
                last = self.layout.last();
                if self.layout.loads[last] < record {
                    self.keep(self.layout.loads[last]);
                    self.aim(floor);
                }
            }
        }
    }

    /// The best way to give `task` to `to`, and what it adds to the cost.
    fn trial(&mut self, task: usize, to: usize) -> (Exchange, f64) {
        let Layout { matrix, loads, held, assignment, .. } = &self.layout;
        let from = assignment[task];
        let (target, mean_price) = (self.target, 1.0 / self.prices.len() as f64);
        // Even a machine that is free must not run late.
        let rates = [from, to].map(|at| (self.prices[at], self.fine * self.prices[at].max(mean_price / 4.0)));
        let cost = |(price, fine): (f64, f64), load: f64| {
            price * load + fine * if load > target { load - target } else { 0.0 }
        };
        let both = |here, there| cost(rates[0], here) + cost(rates[1], there);

        let (here, there) = (loads[from] - matrix.time(task, from), loads[to] + matrix.time(task, to));
        let (mut partner, mut least) = (None, both(here, there));
        let spare = held[to].len().saturating_sub(PARTNERS);
        let first = self.dice.u64(..=spare as u64) as usize;
        for &(other, shed) in held[to][first..].iter().take(PARTNERS) {
            let cost = both(here + matrix.time(other, from), there - shed);
            if cost < least {
                (partner, least) = (Some(other), cost);
            }
        }
        (Exchange { task, to, partner }, least - both(loads[from], loads[to]))
    }

    fn aim(&mut self, floor: f64) {
        self.target = floor.max(self.best.makespan - DEPTH * self.heat * self.prices.len() as f64);
    }

    fn keep(&mut self, makespan: f64) {
        let now = &self.layout.assignment;
        if self.moved.len() < now.len() {
            self.moved.iter().for_each(|&task| self.best.assignment[task] = now[task]);
        } else {
            self.best.assignment.clone_from(now);
        }
        self.moved.clear();
        self.best.makespan = makespan;
    }
}
