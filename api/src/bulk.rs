//! Calls that stand for many others, so that a large array or a long list of jobs costs few round trips.

use std::collections::BTreeMap;

use common::SiteName;
use serde::{Deserialize, Serialize};

use crate::{Adjustment, Changed, JobRef, Problem, Task};

/// The most tasks of one state in an [`Overview`].
pub const SAMPLE_LIMIT: usize = 20;
/// The most tasks in one [`Outputs`].
pub const OUTPUTS_LIMIT: usize = 1_024;
/// So many ids always fit in one request.
pub const CHANGES_LIMIT: usize = 500;

/// All of a job's tasks, summed up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overview {
    /// The first few in each state, by index, and without their lines.
    pub sample: Vec<Task>,
    /// How many are or were last at each.
    pub sites: BTreeMap<SiteName, u64>,
    pub cpu_seconds: f64,
    /// Of the largest task, if any has run.
    pub peak_memory_bytes: Option<u64>,
    /// Whether any has created files.
    pub has_results: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OutputsQuery {
    /// The lowest task index to list.
    pub from: u32,
    /// By default [`OUTPUTS_LIMIT`].
    pub limit: Option<usize>,
    /// Leave out the tasks that nothing has happened to.
    pub touched: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outputs {
    pub id: JobRef,
    pub is_array: bool,
    /// By index.
    pub tasks: Vec<TaskOutput>,
    /// The `from` that gives the next page.
    pub next: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskOutput {
    /// Without its line.
    pub task: Task,
    /// Only if it has ended, and printed little, all in UTF-8. Otherwise ask for its logs.
    pub printed: Option<Printed>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

/// One change, made to each job in turn.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Changes {
    pub ids: Vec<JobRef>,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Cancel,
    Adjust(Adjustment),
}

/// What came of it for one id.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeResult {
    Changed(Changed),
    Refused(Problem),
}
