//! What a unit of each machine's time is worth: the dual of the problem with tasks that can be split.
//!
//! With prices that add up to 1, a mapping's priced load is a mean of its loads, so at most its makespan.
//! Buying every task where it is cheapest therefore gives a lower bound, and a good mapping pays little more.

use super::{RunTimeMatrix, StepBudget};

const ROUNDS: u64 = 1_000;

/// A price for each machine's time, and the lower bound on the makespan that follows from them.
#[derive(Clone)]
pub struct MachinePrices {
    pub of: Vec<f64>,
    /// No mapping has a makespan below the lesser of this and the ceiling.
    pub bound: f64,
}

/// Raises the price of machines in demand, round by round. Times of `ceiling` and more are left out.
pub fn prices(matrix: &RunTimeMatrix, ceiling: f64, effort: &mut StepBudget) -> MachinePrices {
    let speed = |mean: f64| ceiling / mean.max(ceiling / matrix.cells() as f64);
    let mut of: Vec<f64> = matrix.means().into_iter().map(speed).collect();
    normalise(&mut of);
    let mut best = MachinePrices { of: of.clone(), bound: 0.0 };

    let rounds = (effort.0 / matrix.cells()).min(ROUNDS);
    effort.spend(rounds * matrix.cells());
    let mut step = 0.5;
    for _ in 0..rounds {
        let mut demand = vec![0.0; matrix.machines()];
        for row in matrix.rows() {
            if let Some((machine, _)) = cheapest(row, &of, ceiling) {
                demand[machine] += row[machine];
            }
        }
        let bound: f64 = demand.iter().zip(&of).map(|(demand, price)| demand * price).sum();
        if bound > best.bound {
            best = MachinePrices { of: of.clone(), bound };
        }
        for (price, demand) in of.iter_mut().zip(demand) {
            *price *= 1.0 + step * (demand / bound - 1.0).min(1.0);
        }
        normalise(&mut of);
        step *= 1.0 - 7.0 / (rounds + 14) as f64;
    }
    best
}

/// The machine where a task costs least, and that cost.
pub fn cheapest(row: &[f64], prices: &[f64], ceiling: f64) -> Option<(usize, f64)> {
    let mut best = (0, f64::INFINITY);
    for (machine, (&time, price)) in row.iter().zip(prices).enumerate() {
        if time * price < best.1 && time < ceiling {
            best = (machine, time * price);
        }
    }
    best.1.is_finite().then_some(best)
}

fn normalise(prices: &mut [f64]) {
    let total: f64 = prices.iter().sum();
    for price in prices {
        *price /= total;
    }
}
