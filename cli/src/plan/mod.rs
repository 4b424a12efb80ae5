//! `gridlb plan`: maps a file's tasks to its machines, with no agent.

mod matrix_file;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use policy::planner::{self, Algorithm};
use serde::Serialize;

use crate::output::{self, CommandOutput, OutputFormat, table, text};

/// The options of `gridlb plan`.
#[derive(Debug, clap::Args)]
pub struct PlanArgs {
    /// A text file. Its first line is `TASKS MACHINES`, and then come each task's times on each machine, with inf
    /// where it cannot run
    matrix: PathBuf,
    /// One of default, bnpp, min-min, max-min and sufferage. The default starts from the best of the others, and
    /// improves on it
    #[arg(long, default_value_t, hide_default_value = true, value_name = "NAME")]
    algorithm: Algorithm,
    #[command(flatten)]
    format: OutputFormat,
}

pub fn plan(PlanArgs { matrix: path, algorithm, format }: PlanArgs) -> Result<ExitCode> {
    let matrix = matrix_file::read(&path)?;
    let (tasks, machines) = (matrix.tasks(), matrix.machines());
    if let Some(most) = algorithm.most_tasks(machines).filter(|&most| tasks > most) {
        bail!(
            "{path:?} has {tasks} tasks, and {algorithm} takes at most {most} on {}: use default, bnpp or min-min",
            text::count(machines as u64, "machine")
        );
    }
    if algorithm == Algorithm::Default && !Algorithm::Sufferage.suits(&matrix) {
        output::notice("too many tasks for max-min and sufferage: starting from bnpp and min-min alone");
    }
    let mapping = planner::map(&matrix, algorithm, planner::thorough(&matrix));
    let ends = matrix.loads(&mapping.assignment);
    format.print(&PlanOutput { makespan: mapping.makespan, assignment: mapping.assignment, ends })?;
    Ok(ExitCode::SUCCESS)
}

/// The machine that each task is assigned to, and when each machine finishes.
#[derive(Serialize)]
struct PlanOutput {
    makespan: f64,
    assignment: Vec<usize>,
    #[serde(skip)]
    ends: Vec<f64>,
}

impl CommandOutput for PlanOutput {
    fn lines(&self) -> Vec<String> {
        let mut tasks = vec![0_u64; self.ends.len()];
        for &machine in &self.assignment {
            tasks[machine] += 1;
        }
        let rows = self.ends.iter().zip(tasks).enumerate().map(|(machine, (&end, tasks))| {
            let busy = if end > 0.0 { 100.0 * end / self.makespan } else { 0.0 };
            [machine.to_string(), tasks.to_string(), rounded(end), format!("{busy:.1}%")]
        });
        let heading = [format!("Makespan: {}", rounded(self.makespan)), String::new()];
        heading.into_iter().chain(table::render(["MACHINE", "TASKS", "ENDS", "BUSY"], rows)).collect()
    }

    fn hints(&self) -> Vec<String> {
        vec!["add --json for each task's machine".into()]
    }
}

/// Rounds to ten significant digits, since times come in any unit, and sums end in rounding noise.
fn rounded(time: f64) -> String {
    format!("{time:.9e}").parse().unwrap_or(time).to_string()
}
