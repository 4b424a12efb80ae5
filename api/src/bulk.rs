//! Calls that cover many jobs or tasks at once, so that a large array or a long list of jobs costs few round trips.

use std::collections::BTreeMap;

use common::SiteName;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Adjustment, JobChangeResult, JobRef, JobSummary, Note, Problem, Task};

/// The most tasks of one state in an [`TasksSummary`].
pub const SAMPLE_LIMIT: usize = 20;
/// The most tasks in one [`Outputs`].
pub const OUTPUTS_LIMIT: usize = 1_024;
/// This many ids always fit in one request.
pub const CHANGES_LIMIT: usize = 500;

/// A summary of all of a job's tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Overview)]
pub struct TasksSummary {
    /// The first few tasks in each state, sorted by index, without their `line`.
    pub sample: Vec<Task>,
    /// How many tasks are, or last were, at each site.
    pub sites: BTreeMap<SiteName, u64>,
    pub cpu_seconds: f64,
    /// The peak memory of the task that used most, if any has run.
    pub peak_memory_bytes: Option<u64>,
    /// Whether any task has created files.
    pub has_results: bool,
    /// One entry for each kind of note that the job's tasks have.
    #[serde(default)]
    pub notes: Vec<NoteCount>,
}

/// One kind of note, and how many tasks have it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NoteCount {
    /// The note, as the task with the index `first` has it.
    pub note: Note,
    pub first: u32,
    /// How many tasks have a note of this kind.
    pub tasks: u64,
}

/// Chooses a page of a job's tasks and their output.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct OutputsQuery {
    /// The lowest task index to list.
    pub from: u32,
    /// The most tasks to list. By default, as many as one answer may hold.
    pub limit: Option<usize>,
    /// Leave out the tasks that nothing has happened to.
    pub touched: bool,
}

/// A page of a job's tasks, with what they printed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Outputs {
    pub id: JobRef,
    pub is_array: bool,
    /// The tasks, sorted by index.
    pub tasks: Vec<TaskOutput>,
    /// The `from` that gives the next page.
    pub next: Option<u32>,
}

/// A task, with what it printed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TaskOutput {
    /// The task, without its `line`.
    pub task: Task,
    /// The task's output, if it has ended and its output is short and all UTF-8. Otherwise ask for its logs.
    pub printed: Option<PrintedText>,
}

/// A task's standard output and standard error.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Printed)]
pub struct PrintedText {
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

/// A change to make to a job: cancel it, or adjust it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Cancel,
    Adjust(#[serde(deserialize_with = "crate::strict_json::object")] Adjustment),
}

/// The result of a change for one id.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeResult {
    Changed(JobChangeResult),
    Refused(Problem),
}

/// Chooses the jobs or tasks to summarise.
#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SummariesQuery {
    /// Up to 500 ids of jobs or tasks, separated by commas.
    #[param(example = "lab-42,lab-43.7")]
    pub ids: String,
}

/// The summary of one id, or why there is none.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SummaryResult {
    Found(Box<JobSummary>),
    Refused(Problem),
}
