//! The types for following and changing jobs that have been submitted.

use std::path::PathBuf;

use common::{Channel, JobClass, Labels, SiteName, SlurmStyle};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::JobRef;

/// The most jobs or tasks in one answer.
pub const PAGE_LIMIT: usize = 10_000;

/// The state of a job or a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending,
    Running,
    Suspended,
    Succeeded,
    Failed,
    Cancelled,
    Unreachable,
    Lost,
}

impl State {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Suspended | Self::Unreachable)
    }
}

/// How many tasks are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub pending: u64,
    pub running: u64,
    pub suspended: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub unreachable: u64,
    pub lost: u64,
}

impl Counts {
    pub fn ended(&self) -> u64 {
        self.succeeded + self.failed + self.cancelled + self.lost
    }

    pub fn total(&self) -> u64 {
        self.ended() + self.pending + self.running + self.suspended + self.unreachable
    }

    /// The state of a job with these tasks. It ends with its last task, and succeeds only if all of them did.
    pub fn state(&self) -> State {
        let in_order = [
            (self.running, State::Running),
            (self.unreachable, State::Unreachable),
            (self.suspended, State::Suspended),
            (self.pending, State::Pending),
            (self.lost, State::Lost),
            (self.failed, State::Failed),
            (self.cancelled, State::Cancelled),
        ];
        in_order.into_iter().find(|&(count, _)| count > 0).map_or(State::Succeeded, |(_, state)| state)
    }
}

/// A job, without its command and its tasks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobSummary {
    pub id: JobRef,
    pub state: State,
    pub name: String,
    pub user: String,
    /// The job's queue. It is null if its site had no queues.
    pub queue: Option<String>,
    pub cores: u32,
    pub array: Option<String>,
    pub counts: Counts,
    pub submitted: Timestamp,
    pub ended: Option<Timestamp>,
    /// Why the job's pending or suspended tasks wait.
    pub reason: Option<String>,
    /// Names the kind of `reason` for programs, such as `site-busy`.
    pub reason_code: Option<String>,
    /// Whether any of the job's tasks has ended with a note.
    #[serde(default)]
    pub has_notes: bool,
    /// How many tasks have succeeded, but had their files put somewhere else than planned. Each one's `results`
    /// says where.
    #[serde(default)]
    pub displaced: u32,
}

/// A job in full, with a page of its tasks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Job {
    #[serde(flatten)]
    pub summary: JobSummary,
    pub command: Vec<String>,
    #[schema(value_type = Option<String>)]
    pub workdir: Option<PathBuf>,
    /// Where the files that the job creates go.
    #[schema(value_type = Option<String>)]
    pub results: Option<PathBuf>,
    pub estimate_seconds: Option<f64>,
    pub retries: u32,
    pub memory_bytes: Option<u64>,
    pub gpus: u32,
    #[schema(value_type = BTreeMap<String, String>)]
    pub require: Labels,
    pub time_limit_seconds: Option<f64>,
    pub priority: i32,
    pub deadline: Option<Timestamp>,
    pub budget: Option<f64>,
    /// The job's class, as it was given or as it has been learned.
    pub class: Option<JobClass>,
    pub reservation: Option<JobRef>,
    pub at_once: Option<u32>,
    pub after: Vec<JobRef>,
    /// For a Slurm script, the files that its output is written to.
    pub slurm: Option<SlurmStyle>,
    /// A page of the job's tasks, sorted by index.
    pub tasks: Vec<Task>,
    /// The `from` that gives the next page of tasks.
    pub next: Option<u32>,
}

/// One task of a job. A job that is not an array has one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Task {
    pub index: u32,
    /// The task's line of an `--each-line` file.
    pub line: Option<String>,
    pub state: State,
    pub site: Option<SiteName>,
    /// The command's exit code, or 128 plus the signal's number if a signal ended it.
    pub exit_code: Option<i32>,
    /// How many attempts have been given a site.
    pub attempts: u32,
    /// How many further attempts were given back or cancelled before their start.
    pub unstarted: u32,
    /// The `attempt` to ask for in order to get the task's output: the one whose result counts or, until there is
    /// one, the latest.
    #[serde(default)]
    pub attempt: u32,
    /// Whether the last attempt went to another site.
    pub forwarded: bool,
    pub started: Option<Timestamp>,
    pub elapsed_seconds: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    /// Where the files that the task created are, if there were any.
    #[schema(value_type = Option<String>)]
    pub results: Option<PathBuf>,
    /// Why the task is in this state, where the state and the exit code do not say.
    pub reason: Option<String>,
    /// Names the kind of `reason` for programs, such as `out-of-time`.
    pub reason_code: Option<String>,
    /// What else the task's owner should know about the attempt whose result counts.
    #[serde(default)]
    pub notes: Vec<Note>,
}

/// Something that a task's owner should know about an attempt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Note {
    /// Names the kind of note, such as `output-over-limit`.
    pub code: String,
    pub message: String,
    /// Whether something is missing, so that the task could not succeed.
    pub loss: bool,
}

impl Task {
    /// The number by which the output of its latest attempt is asked for.
    pub fn latest_attempt(&self) -> u32 {
        self.attempts.saturating_add(self.unstarted)
    }
}

/// Chooses a page of jobs.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct JobsQuery {
    /// Only jobs with a lower number.
    pub before: Option<u64>,
    /// The most jobs to list. By default, 50.
    pub limit: Option<usize>,
    /// Only jobs that have not ended.
    pub active: bool,
    pub state: Option<State>,
    /// Only jobs whose name contains this.
    pub name: Option<String>,
    pub user: Option<String>,
}

/// A page of jobs.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobPage {
    /// The jobs, newest first.
    pub jobs: Vec<JobSummary>,
    /// The `before` that gives the next page.
    pub next: Option<u64>,
}

/// Chooses a page of a job's tasks.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct JobQuery {
    /// The lowest task index to list.
    pub from: u32,
    /// The most tasks to list. By default, as many as one answer may hold.
    pub limit: Option<usize>,
}

/// The options for waiting until a job ends.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    /// Answer after this long even if the job has not ended.
    pub timeout_ms: Option<u64>,
}

/// Chooses the part of a task's output to send. For an array, the id must name one task.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    pub channel: Channel,
    /// How many bytes to skip.
    pub offset: u64,
    /// Send at most this many of the bytes written so far, skipping more if need be. The answer's header
    /// `Gridlb-Offset` says how many were skipped.
    pub tail: Option<u64>,
    /// Keep sending until the attempt ends.
    pub follow: bool,
    /// The attempt, counted from 1. By default it is the one whose result counts or, until there is one, the
    /// latest. If an earlier attempt then succeeds first, the answer breaks off: ask again from the start.
    pub attempt: Option<u32>,
}

/// Chooses one of the files that a task created.
#[derive(Clone, Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct FileQuery {
    /// The file's path within the task's results.
    #[param(value_type = String)]
    pub path: PathBuf,
}

/// The result of cancelling or adjusting a job.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Changed)]
pub struct JobChangeResult {
    pub id: JobRef,
    /// How many tasks the call affected.
    pub tasks: u64,
}

/// A change to a job that has not ended. A field that is left out stays as it is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Adjustment {
    /// Whether the job is held. While it is, none of its waiting tasks starts.
    pub held: Option<bool>,
    pub priority: Option<i32>,
}

/// A request to delete old jobs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Prune {
    /// Jobs that ended at least this long ago are deleted, with their output. Their results stay, unless the site was keeping those.
    pub older_than_seconds: u64,
}

/// How many jobs were deleted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Pruned {
    pub jobs: u64,
}
