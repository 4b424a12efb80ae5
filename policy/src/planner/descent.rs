//! Improves a mapping greedily: takes work off the machine that ends last, for as long as one move or swap helps.

use super::working_mapping::{TaskExchange, WorkingMapping};
use super::{Mapping, RunTimeMatrix, StepBudget};

/// A smaller gain than this share may be a rounding error.
pub const ROUNDING_ERROR: f64 = 1e-9;

pub fn descend(matrix: &RunTimeMatrix, start: Mapping, effort: &mut StepBudget) -> Mapping {
    let mut working = WorkingMapping::new(matrix, &start);
    while let Some(exchange) = best_exchange(&working, effort) {
        working.apply(exchange);
    }
    start.or_better(Mapping::of(matrix, working.assignment))
}

/// Finds the exchange after which the later of its two machines ends soonest.
fn best_exchange(working: &WorkingMapping, effort: &mut StepBudget) -> Option<TaskExchange> {
    let WorkingMapping { matrix, loads, tasks_on, .. } = working;
    let from = working.last();
    let (mut best, mut end) = (None, loads[from] * (1.0 - ROUNDING_ERROR));
    for &(task, time) in &tasks_on[from] {
        if !effort.spend((matrix.machines() + matrix.tasks()) as u64) {
            break;
        }
        let left = loads[from] - time;
        for (to, &there) in matrix.row(task).iter().enumerate() {
            if to == from || there.max(left) >= end {
                continue;
            }
            let swaps =
                tasks_on[to].iter().map(|&(other, time)| (Some(other), matrix.time(other, from), time));
            for (partner, gained, shed) in [(None, 0.0, 0.0)].into_iter().chain(swaps) {
                let later = (left + gained).max(loads[to] + there - shed);
                if later < end {
                    (best, end) = (Some(TaskExchange { task, to, partner }), later);
                }
            }
        }
    }
    best
}
