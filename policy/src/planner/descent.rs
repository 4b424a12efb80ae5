//! The quick gains: relieves the machine that ends last, for as long as one move or swap can.

use super::layout::{Exchange, Layout};
use super::{Effort, Mapping, Matrix};

/// A smaller gain than this share may be a rounding error.
pub const NOISE: f64 = 1e-9;

pub fn descend(matrix: &Matrix, start: Mapping, effort: &mut Effort) -> Mapping {
    let mut layout = Layout::new(matrix, &start);
    while let Some(exchange) = relief(&layout, effort) {
        layout.apply(exchange);
    }
    start.or_better(Mapping::of(matrix, layout.assignment))
}

/// The exchange after which the later of its two machines ends first.
fn relief(layout: &Layout, effort: &mut Effort) -> Option<Exchange> {
    let Layout { matrix, loads, held, .. } = layout;
    let from = layout.last();
    let (mut best, mut end) = (None, loads[from] * (1.0 - NOISE));
    for &(task, time) in &held[from] {
        if !effort.spend((matrix.machines() + matrix.tasks()) as u64) {
            break;
        }
        let left = loads[from] - time;
        for (to, &there) in matrix.row(task).iter().enumerate() {
            if to == from || there.max(left) >= end {
                continue;
            }
            let swaps = held[to].iter().map(|&(other, time)| (Some(other), matrix.time(other, from), time));
            for (partner, gained, shed) in [(None, 0.0, 0.0)].into_iter().chain(swaps) {
                let later = (left + gained).max(loads[to] + there - shed);
                if later < end {
                    (best, end) = (Some(Exchange { task, to, partner }), later);
                }
            }
        }
    }
    best
}
