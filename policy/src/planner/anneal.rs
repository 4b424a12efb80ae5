//! Improves a mapping by simulated annealing over moves and swaps.
//!
//! The makespan is a poor guide, since most changes leave it alone. The search instead lowers the load weighted by
//! machine prices, plus a penalty on all the time that a machine runs past a target. It keeps that target just
//! under the best makespan so far.

use fastrand::Rng;

use super::descent::ROUNDING_ERROR;
use super::machine_prices::{MachinePrices, cheapest, prices};
use super::working_mapping::{TaskExchange, WorkingMapping};
use super::{Mapping, RunTimeMatrix, StepBudget};

const STAGES: u64 = 32;
/// The first stage's temperature, as a share of a mean task's cost.
const INITIAL_TEMPERATURE: f64 = 0.1;
const COOLING_FACTOR: f64 = 0.89;
/// The first stage's penalty for running past the target, as a multiple of the machine's price.
const INITIAL_PENALTY: f64 = 0.5;
const PENALTY_GROWTH: f64 = 1.08;
/// How far the target is under the best makespan, in temperatures.
const TARGET_MARGIN: f64 = 1.0;
/// How many of a machine's tasks are tried for one swap.
const MAX_SWAP_PARTNERS: usize = 16;
/// The steps that a trial, or ranking one option, is counted as.
const STEPS_PER_TRIAL: u64 = 8;

/// Searches for a better mapping than `start`. No mapping can end before `lower_bound`.
pub fn anneal(matrix: &RunTimeMatrix, start: Mapping, lower_bound: f64, effort: &mut StepBudget) -> Mapping {
    if start.makespan <= lower_bound || !effort.spend(2 * matrix.cells()) {
        return start;
    }
    let prices = effort.lend(4, |effort| prices(matrix, start.makespan, effort));
    let lower_bound = lower_bound.max(prices.bound);
    let options = options(matrix, &prices, start.makespan, effort);
    if options.is_empty() {
        return start;
    }
    let mut search = AnnealingSearch {
        working: WorkingMapping::new(matrix, &start),
        prices: prices.of,
        random: Rng::with_seed(0),
        best: start.clone(),
        moved: Vec::new(),
        temperature: INITIAL_TEMPERATURE * start.makespan / matrix.tasks().max(matrix.machines()) as f64,
        penalty: INITIAL_PENALTY,
        target: 0.0,
    };
    for stages_left in (1..=STAGES).rev() {
        if search.best.makespan * (1.0 - ROUNDING_ERROR) <= lower_bound {
            break;
        }
        effort.lend(stages_left, |effort| search.stage(&options, lower_bound, effort));
        search.temperature *= COOLING_FACTOR;
        search.penalty *= PENALTY_GROWTH;
    }
    // The makespan is summed afresh, because running totals drift.
    start.or_better(Mapping::of(matrix, search.best.assignment))
}

/// The pairs of task and machine that could be in a mapping that ends before `ceiling`, likeliest first.
fn options(
    matrix: &RunTimeMatrix,
    prices: &MachinePrices,
    ceiling: f64,
    effort: &mut StepBudget,
) -> Vec<(usize, usize)> {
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
    if !effort.spend(STEPS_PER_TRIAL * options.len() as u64) {
        return Vec::new();
    }
    options.sort_unstable();
    options.into_iter().map(|(_, cell)| (cell / matrix.machines(), cell % matrix.machines())).collect()
}

struct AnnealingSearch<'a> {
    working: WorkingMapping<'a>,
    prices: Vec<f64>,
    random: Rng,
    best: Mapping,
    /// The tasks moved since `best`, until there are so many that copying all is as quick.
    moved: Vec<usize>,
    temperature: f64,
    penalty: f64,
    target: f64,
}

impl AnnealingSearch<'_> {
    fn stage(&mut self, options: &[(usize, usize)], lower_bound: f64, effort: &mut StepBudget) {
        let mut last = self.working.last();
        self.update_target(lower_bound);
        while effort.spend(STEPS_PER_TRIAL) {
            let draw = self.random.f64();
            let (task, to) = options[(draw * draw * options.len() as f64) as usize];
            if self.working.assignment[task] == to {
                continue;
            }
            if !effort.spend(STEPS_PER_TRIAL + self.working.tasks_on[to].len().min(MAX_SWAP_PARTNERS) as u64)
            {
                break;
            }
            let (exchange, rise) = self.trial(task, to);
            // The count of leading zeros falls off exponentially, and is the same on every platform.
            if rise > self.temperature * (f64::from(self.random.u32(..).leading_zeros()) + 0.5) {
                continue;
            }
            self.working.apply(exchange);
            if self.moved.len() < self.working.assignment.len() {
                self.moved.extend([task].into_iter().chain(exchange.partner));
            }
            // While one machine is known to be late, the others need not be checked.
            let record = self.best.makespan * (1.0 - ROUNDING_ERROR);
            if self.working.loads[last] < record && effort.spend(self.prices.len() as u64) {
                last = self.working.last();
                if self.working.loads[last] < record {
                    self.record_best(self.working.loads[last]);
                    self.update_target(lower_bound);
                }
            }
        }
    }

    /// The best way to give `task` to `to`, and what it adds to the cost.
    fn trial(&mut self, task: usize, to: usize) -> (TaskExchange, f64) {
        let WorkingMapping { matrix, loads, tasks_on, assignment, .. } = &self.working;
        let from = assignment[task];
        let (target, mean_price) = (self.target, 1.0 / self.prices.len() as f64);
        // Even a machine whose price is zero must be penalised for running late.
        let rates =
            [from, to].map(|at| (self.prices[at], self.penalty * self.prices[at].max(mean_price / 4.0)));
        let cost = |(price, penalty): (f64, f64), load: f64| {
            price * load + penalty * if load > target { load - target } else { 0.0 }
        };
        let both = |here, there| cost(rates[0], here) + cost(rates[1], there);

        let (here, there) = (loads[from] - matrix.time(task, from), loads[to] + matrix.time(task, to));
        let (mut partner, mut least) = (None, both(here, there));
        let spare = tasks_on[to].len().saturating_sub(MAX_SWAP_PARTNERS);
        let first = self.random.u64(..=spare as u64) as usize;
        for &(other, shed) in tasks_on[to][first..].iter().take(MAX_SWAP_PARTNERS) {
            let cost = both(here + matrix.time(other, from), there - shed);
            if cost < least {
                (partner, least) = (Some(other), cost);
            }
        }
        (TaskExchange { task, to, partner }, least - both(loads[from], loads[to]))
    }

    fn update_target(&mut self, lower_bound: f64) {
        self.target =
            lower_bound.max(self.best.makespan - TARGET_MARGIN * self.temperature * self.prices.len() as f64);
    }

    fn record_best(&mut self, makespan: f64) {
        let now = &self.working.assignment;
        if self.moved.len() < now.len() {
            for &task in &self.moved {
                self.best.assignment[task] = now[task];
            }
        } else {
            self.best.assignment.clone_from(now);
        }
        self.moved.clear();
        self.best.makespan = makespan;
    }
}
