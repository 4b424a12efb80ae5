//! How long each task takes on each machine.

/// The run time of each task on each machine.
#[derive(Clone, Debug, PartialEq)]
pub struct RunTimeMatrix {
    machines: usize,
    times: Vec<f64>,
}

/// Why some times do not form a matrix. Tasks and machines are counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadMatrix {
    #[error("there are no machines")]
    NoMachines,
    #[error("{times} times do not make whole rows of {machines}")]
    Ragged { times: usize, machines: usize },
    #[error(
        "the time of task {task} on machine {machine} is not a number from 0 to {:e}",
        RunTimeMatrix::LONGEST
    )]
    Time { task: usize, machine: usize },
    #[error("task {task} can run on no machine")]
    Nowhere { task: usize },
}

impl RunTimeMatrix {
    /// The longest finite time, low enough that no sum or product overflows.
    pub const LONGEST: f64 = 1e100;

    /// `times` has one row for each task, with a time for each machine. Infinity means that the task cannot run
    /// there.
    pub fn new(machines: usize, times: Vec<f64>) -> Result<Self, BadMatrix> {
        if machines == 0 {
            return Err(BadMatrix::NoMachines);
        }
        if !times.len().is_multiple_of(machines) {
            return Err(BadMatrix::Ragged { times: times.len(), machines });
        }
        let allowed = |time: f64| time == f64::INFINITY || (0.0..=Self::LONGEST).contains(&time);
        for (task, row) in times.chunks_exact(machines).enumerate() {
            if let Some(machine) = row.iter().position(|&time| !allowed(time)) {
                return Err(BadMatrix::Time { task, machine });
            }
            if row.iter().all(|time| time.is_infinite()) {
                return Err(BadMatrix::Nowhere { task });
            }
        }
        // Negative zero would sort ahead of zero.
        Ok(Self { machines, times: times.into_iter().map(f64::abs).collect() })
    }

    pub fn tasks(&self) -> usize {
        self.times.len() / self.machines
    }

    pub fn machines(&self) -> usize {
        self.machines
    }

    pub fn time(&self, task: usize, machine: usize) -> f64 {
        self.times[task * self.machines + machine]
    }

    /// When each machine ends, given a machine for each task.
    pub fn loads(&self, assignment: &[usize]) -> Vec<f64> {
        let mut loads = vec![0.0; self.machines];
        for (row, &machine) in self.rows().zip(assignment) {
            loads[machine] += row[machine];
        }
        loads
    }

    pub(super) fn cells(&self) -> u64 {
        self.times.len() as u64
    }

    pub(super) fn row(&self, task: usize) -> &[f64] {
        &self.times[task * self.machines..][..self.machines]
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = &[f64]> {
        self.times.chunks_exact(self.machines)
    }

    /// The longest that any task takes on its best machine, which is a lower bound on the makespan.
    pub(super) fn longest_task(&self) -> f64 {
        self.rows().map(|row| row.iter().copied().fold(f64::INFINITY, f64::min)).fold(0.0, f64::max)
    }

    /// Each machine's mean time over the tasks that it can run, or 0 if there are none.
    pub(super) fn means(&self) -> Vec<f64> {
        let mut sums = vec![(0.0, 0_usize); self.machines];
        for row in self.rows() {
            for ((sum, count), time) in sums.iter_mut().zip(row).filter(|(_, time)| time.is_finite()) {
                *sum += time;
                *count += 1;
            }
        }
        sums.into_iter().map(|(sum, count)| sum / count.max(1) as f64).collect()
    }
}
