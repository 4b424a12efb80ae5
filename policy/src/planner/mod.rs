//! Maps a batch of independent tasks to machines, so that the last one ends early.

mod algorithm;
mod anneal;
mod descent;
mod heuristics;
mod machine_prices;
mod matrix;
#[cfg(test)]
mod tests;
mod working_mapping;

pub use algorithm::{Algorithm, UnknownAlgorithm};
pub use matrix::{BadMatrix, RunTimeMatrix};

/// An assignment of tasks to machines.
#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    /// When the last machine ends.
    pub makespan: f64,
    /// A machine for each task.
    pub assignment: Vec<usize>,
}

/// Maps the tasks to machines. The same arguments always give the same mapping.
///
/// `effort` bounds the default algorithm's search, in steps of about one look-up in the matrix. The heuristics that
/// it starts from are not counted: it runs all four, except those that do not [suit](Algorithm::suits) the matrix.
pub fn map(matrix: &RunTimeMatrix, algorithm: Algorithm, effort: u64) -> Mapping {
    let assignment = match algorithm {
        Algorithm::Default => return search(matrix, effort),
        Algorithm::Bnpp => heuristics::bnpp(matrix),
        Algorithm::MinMin => heuristics::min_min(matrix),
        Algorithm::MaxMin => heuristics::max_min(matrix),
        Algorithm::Sufferage => heuristics::sufferage(matrix),
    };
    Mapping::of(matrix, assignment)
}

/// The effort for a caller who can wait: about a second, and more for a matrix with millions of cells.
pub fn thorough(matrix: &RunTimeMatrix) -> u64 {
    (200 * matrix.cells()).max(300_000_000)
}

fn search(matrix: &RunTimeMatrix, effort: u64) -> Mapping {
    let others = [Algorithm::MinMin, Algorithm::MaxMin, Algorithm::Sufferage];
    let others = others.into_iter().filter(|other| other.suits(matrix)).map(|other| map(matrix, other, 0));
    let start = others.fold(map(matrix, Algorithm::Bnpp, 0), Mapping::or_better);

    let lower_bound = matrix.longest_task();
    if start.makespan <= lower_bound || matrix.machines() == 1 {
        return start;
    }
    // A small matrix has few mappings worth trying.
    let mut effort = StepBudget(effort.min(matrix.cells().saturating_mul(200 * matrix.tasks() as u64)));
    let descended = effort.lend(2, |effort| descent::descend(matrix, start, effort));
    anneal::anneal(matrix, descended, lower_bound, &mut effort)
}

impl Mapping {
    fn of(matrix: &RunTimeMatrix, assignment: Vec<usize>) -> Self {
        Self { makespan: matrix.loads(&assignment).into_iter().fold(0.0, f64::max), assignment }
    }

    fn or_better(self, other: Self) -> Self {
        if other.makespan < self.makespan { other } else { self }
    }
}

/// The steps that a search has left.
struct StepBudget(u64);

impl StepBudget {
    /// Takes `steps` from the budget. If too few are left, this takes none and returns `false`.
    fn spend(&mut self, steps: u64) -> bool {
        let Some(left) = self.0.checked_sub(steps) else { return false };
        self.0 = left;
        true
    }

    /// Lets `work` use up to one `parts`-th of the budget, and keeps what it leaves.
    fn lend<T>(&mut self, parts: u64, work: impl FnOnce(&mut Self) -> T) -> T {
        let mut loan = Self(self.0 / parts);
        self.0 -= loan.0;
        let result = work(&mut loan);
        self.0 += loan.0;
        result
    }
}
