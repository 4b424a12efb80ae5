//! Four ways to order tasks. Each gives the next task to the machine where it ends first.
//!
//! Ties go to the first task, and then to the first machine.

use super::RunTimeMatrix;

/// Wei Nini and Song Yi's order: by falling mean time, each machine weighing as its own mean time does.
pub fn bnpp(matrix: &RunTimeMatrix) -> Vec<usize> {
    let weights = matrix.means();
    // Unlike in the paper, a task's mean leaves out the machines that cannot run it.
    let weigh = |row: &[f64]| {
        let usable = row.iter().zip(&weights).filter(|(time, _)| time.is_finite());
        let (sum, total) =
            usable.fold((0.0, 0.0), |(sum, total), (time, weight)| (sum + time * weight, total + weight));
        if total > 0.0 { sum / total } else { 0.0 }
    };
    let mut order: Vec<(usize, f64)> = matrix.rows().map(weigh).enumerate().collect();
    order.sort_by(|a, b| b.1.total_cmp(&a.1));

    let mut assignment = vec![0; matrix.tasks()];
    let mut loads = vec![0.0; matrix.machines()];
    for (task, _) in order {
        let [best, _] = earliest_two(matrix.row(task), &loads);
        assignment[task] = best.machine;
        loads[best.machine] = best.at;
    }
    assignment
}

/// Maps next the task that can end first. That is some machine's shortest task, so sorting once is enough.
pub fn min_min(matrix: &RunTimeMatrix) -> Vec<usize> {
    let shortest_last = |machine: usize| {
        let mut column: Vec<_> = matrix.rows().map(|row| row[machine].to_bits()).zip(0_usize..).collect();
        column.sort_unstable();
        column.iter().rev().map(|&(_, task)| task).collect()
    };
    let mut stacks: Vec<Vec<usize>> = (0..matrix.machines()).map(shortest_last).collect();
    let mut assignment = vec![None; matrix.tasks()];
    let mut loads = vec![0.0; matrix.machines()];
    loop {
        let offers = stacks.iter_mut().enumerate().filter_map(|(machine, stack)| {
            while stack.pop_if(|task| assignment[*task].is_some()).is_some() {}
            stack.last().map(|&task| (loads[machine] + matrix.time(task, machine), task, machine))
        });
        let Some((end, task, machine)) = offers.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))) else {
            return assignment.into_iter().flatten().collect();
        };
        assignment[task] = Some(machine);
        loads[machine] = end;
    }
}

/// Maps next the task whose earliest end is latest.
pub fn max_min(matrix: &RunTimeMatrix) -> Vec<usize> {
    by_urgency::<1>(matrix, |[best, _]| best.at)
}

/// Maps next the task that would lose most by going to its second-best machine.
pub fn sufferage(matrix: &RunTimeMatrix) -> Vec<usize> {
    by_urgency::<2>(matrix, |[best, second]| second.at - best.at)
}

#[derive(Clone, Copy)]
struct CompletionTime {
    machine: usize,
    at: f64,
}

/// Maps the most urgent task next. Loads only grow, so a task's urgency needs recomputing only when one of its
/// `WATCHED` earliest completion times changes.
fn by_urgency<const WATCHED: usize>(
    matrix: &RunTimeMatrix,
    urgency: impl Fn(&[CompletionTime; 2]) -> f64,
) -> Vec<usize> {
    let mut assignment = vec![0; matrix.tasks()];
    let mut loads = vec![0.0; matrix.machines()];
    let mut waiting: Vec<_> = matrix.rows().map(|row| earliest_two(row, &loads)).enumerate().collect();
    let mut grown = None;
    while !waiting.is_empty() {
        let (mut next, mut highest) = (0, f64::NEG_INFINITY);
        for (place, (task, ends)) in waiting.iter_mut().enumerate() {
            if ends[..WATCHED].iter().any(|end| Some(end.machine) == grown) {
                *ends = earliest_two(matrix.row(*task), &loads);
            }
            if urgency(ends) > highest {
                (next, highest) = (place, urgency(ends));
            }
        }
        let (task, [best, _]) = waiting.remove(next);
        assignment[task] = best.machine;
        loads[best.machine] = best.at;
        grown = Some(best.machine);
    }
    assignment
}

fn earliest_two(row: &[f64], loads: &[f64]) -> [CompletionTime; 2] {
    let mut ends = [CompletionTime { machine: 0, at: f64::INFINITY }; 2];
    for (machine, (time, load)) in row.iter().zip(loads).enumerate() {
        let end = CompletionTime { machine, at: load + time };
        if end.at < ends[1].at {
            ends = if end.at < ends[0].at { [end, ends[0]] } else { [ends[0], end] };
        }
    }
    ends
}
