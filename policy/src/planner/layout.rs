//! A mapping that a search is changing.

use super::{Mapping, Matrix};

/// Gives `task` to the machine `to`, and perhaps takes one of that machine's tasks in return.
#[derive(Clone, Copy)]
pub struct Exchange {
    pub task: usize,
    pub to: usize,
    pub partner: Option<usize>,
}

pub struct Layout<'a> {
    pub matrix: &'a Matrix,
    pub assignment: Vec<usize>,
    pub loads: Vec<f64>,
    /// Each machine's tasks, with their times there.
    pub held: Vec<Vec<(usize, f64)>>,
    /// Where each task is in `held`.
    places: Vec<usize>,
}

impl<'a> Layout<'a> {
    pub fn new(matrix: &'a Matrix, mapping: &Mapping) -> Self {
        let mut held = vec![Vec::new(); matrix.machines()];
        let hold = |(task, &machine): (usize, &usize)| {
            held[machine].push((task, matrix.time(task, machine)));
            held[machine].len() - 1
        };
        let places = mapping.assignment.iter().enumerate().map(hold).collect();
        let loads = matrix.loads(&mapping.assignment);
        Self { matrix, assignment: mapping.assignment.clone(), loads, held, places }
    }

    /// The machine that ends last.
    pub fn last(&self) -> usize {
        (0..self.loads.len()).max_by(|&a, &b| self.loads[a].total_cmp(&self.loads[b])).unwrap_or(0)
    }

    pub fn apply(&mut self, Exchange { task, to, partner }: Exchange) {
        if let Some(partner) = partner {
            self.shift(partner, self.assignment[task]);
        }
        self.shift(task, to);
    }

    fn shift(&mut self, task: usize, to: usize) {
        let (from, place) = (self.assignment[task], self.places[task]);
        self.loads[from] -= self.held[from].swap_remove(place).1;
        if let Some(&(filler, _)) = self.held[from].get(place) {
            self.places[filler] = place;
        }
        let time = self.matrix.time(task, to);
        (self.assignment[task], self.places[task]) = (to, self.held[to].len());
        self.held[to].push((task, time));
        self.loads[to] += time;
    }
}
