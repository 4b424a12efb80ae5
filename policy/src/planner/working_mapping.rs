//! A mapping that a search is changing.

use super::{Mapping, RunTimeMatrix};

/// Gives `task` to the machine `to`, and perhaps takes one of that machine's tasks in return.
#[derive(Clone, Copy)]
pub struct TaskExchange {
    pub task: usize,
    pub to: usize,
    pub partner: Option<usize>,
}

/// A mapping with each machine's load and tasks, kept up to date as tasks move.
pub struct WorkingMapping<'a> {
    pub matrix: &'a RunTimeMatrix,
    pub assignment: Vec<usize>,
    pub loads: Vec<f64>,
    /// Each machine's tasks, with their times there.
    pub tasks_on: Vec<Vec<(usize, f64)>>,
    /// Each task's position in its machine's list in `tasks_on`.
    positions: Vec<usize>,
}

impl<'a> WorkingMapping<'a> {
    pub fn new(matrix: &'a RunTimeMatrix, mapping: &Mapping) -> Self {
        let mut tasks_on = vec![Vec::new(); matrix.machines()];
        let hold = |(task, &machine): (usize, &usize)| {
            tasks_on[machine].push((task, matrix.time(task, machine)));
            tasks_on[machine].len() - 1
        };
        let positions = mapping.assignment.iter().enumerate().map(hold).collect();
        let loads = matrix.loads(&mapping.assignment);
        Self { matrix, assignment: mapping.assignment.clone(), loads, tasks_on, positions }
    }

    /// The machine that ends last.
    pub fn last(&self) -> usize {
        (0..self.loads.len()).max_by(|&a, &b| self.loads[a].total_cmp(&self.loads[b])).unwrap_or(0)
    }

    pub fn apply(&mut self, TaskExchange { task, to, partner }: TaskExchange) {
        if let Some(partner) = partner {
            self.shift(partner, self.assignment[task]);
        }
        self.shift(task, to);
    }

    fn shift(&mut self, task: usize, to: usize) {
        let (from, place) = (self.assignment[task], self.positions[task]);
        self.loads[from] -= self.tasks_on[from].swap_remove(place).1;
        if let Some(&(filler, _)) = self.tasks_on[from].get(place) {
            self.positions[filler] = place;
        }
        let time = self.matrix.time(task, to);
        self.assignment[task] = to;
        self.positions[task] = self.tasks_on[to].len();
        self.tasks_on[to].push((task, time));
        self.loads[to] += time;
    }
}
