//! Calls that stand for many others, so that a large array or a long list of jobs costs few round trips.

use std::collections::BTreeMap;

use common::SiteName;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Adjustment, Changed, JobRef, JobSummary, Note, Problem, Task};

/// The most tasks of one state in an [`Overview`].
pub const SAMPLE_LIMIT: usize = 20;
/// The most tasks in one [`Outputs`].
pub const OUTPUTS_LIMIT: usize = 1_024;
/// So many ids always fit in one request.
pub const CHANGES_LIMIT: usize = 500;

/// All of a job's tasks, summed up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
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
    /// One for each kind of note that its tasks have.
    #[serde(default)]
    pub notes: Vec<NoteCount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NoteCount {
    /// As the task `first` has it.
    pub note: Note,
    pub first: u32,
    /// How many tasks have a note of this kind.
    pub tasks: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OutputsQuery {
    /// The lowest task index to list.
    pub from: u32,
    /// By default, as many as one answer may hold.
    pub limit: Option<usize>,
    /// Leave out the tasks that nothing has happened to.
    pub touched: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Outputs {
    pub id: JobRef,
    pub is_array: bool,
    /// By index.
    pub tasks: Vec<TaskOutput>,
    /// The `from` that gives the next page.
    pub next: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TaskOutput {
    /// Without its line.
    pub task: Task,
    /// Only if it has ended, and printed little, all in UTF-8. Otherwise ask for its logs.
    pub printed: Option<Printed>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

/// One change, made to each job in turn.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Changes {
    pub ids: Vec<JobRef>,
    #[serde(deserialize_with = "crate::strict_json::change")]
    pub change: Change,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Cancel,
    Adjust(#[serde(deserialize_with = "crate::strict_json::object")] Adjustment),
}

/// What came of it for one id.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeResult {
    Changed(Changed),
    Refused(Problem),
}

#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SummariesQuery {
    /// Up to 500 jobs or tasks, with commas between.
    #[param(example = "lab-42,lab-43.7")]
    pub ids: String,
}

/// What is known of one id.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SummaryResult {
    Found(Box<JobSummary>),
    Refused(Problem),
}
