//! A job as it is submitted.

use std::collections::BTreeMap;
use std::path::PathBuf;

use common::{InheritedSettings, JobClass, Labels, SiteName, SlurmStyle};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::JobRef;

/// A request to run a job.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewJob {
    /// Repeating a submit with the same UUID gives the same job.
    pub uuid: Option<Uuid>,
    /// The job's name. By default, the program's file name.
    pub name: Option<String>,
    /// The program, or with `script` the script's file name, and then the arguments. No shell reads them. A bare
    /// name is looked up on the job's `PATH`, and a relative path in the job's directory.
    #[schema(example = json!(["echo", "hello"]))]
    pub command: Vec<String>,
    /// The text of a script that travels with the job.
    pub script: Option<String>,
    /// The file at the site that `script` was read from. A retry looks there for changes.
    #[schema(value_type = Option<String>)]
    pub script_source: Option<PathBuf>,
    /// The job's whole environment, but for what gridlb adds. `PATH` is by default the system's.
    pub env: BTreeMap<String, String>,
    /// Absolute paths that the job must be able to read wherever it runs.
    #[schema(value_type = Vec<String>)]
    pub needs: Vec<PathBuf>,
    /// Run in this directory, and not in a fresh one.
    #[schema(value_type = Option<String>)]
    pub workdir: Option<PathBuf>,
    /// Where `gridlb-ID` is made, for the files that the job creates. By default the site keeps them for as long
    /// as it keeps the job.
    #[schema(value_type = Option<String>)]
    pub submit_dir: Option<PathBuf>,
    /// Where the files that the job creates go, instead of under `submit_dir`.
    #[schema(value_type = Option<String>)]
    pub results: Option<PathBuf>,
    /// The cores for each task. By default, 1.
    #[schema(minimum = 1, maximum = 1_000_000)]
    pub cores: Option<u32>,
    /// The indices of an array's tasks, such as `1-100`, `1,2,5` or `1-9:2`.
    pub array: Option<String>,
    /// How long a task should take. It is not a limit.
    #[schema(exclusive_minimum = 0)]
    pub estimate_seconds: Option<f64>,
    /// Run at this site and nowhere else.
    pub site: Option<SiteName>,
    /// How many further attempts a task gets if it fails or is lost.
    #[schema(maximum = 1_000)]
    pub retries: u32,
    /// The memory for each task. It is set aside for the task, and is also its limit.
    pub memory_bytes: u64,
    /// The GPUs for each task.
    #[schema(maximum = 1_024)]
    pub gpus: u32,
    /// Labels that a site must have in order to run the job.
    #[schema(value_type = BTreeMap<String, String>)]
    pub require: Labels,
    /// A task that runs for longer is stopped.
    #[schema(exclusive_minimum = 0)]
    pub time_limit_seconds: Option<f64>,
    /// A job with a higher priority goes first. By default, 0.
    pub priority: i32,
    /// One of this site's queues. By default, the first that names the job's user.
    pub queue: Option<String>,
    /// When the job should have ended. This orders a queue that goes by deadlines, and paces a budget.
    pub deadline: Option<Timestamp>,
    /// The most credits that the job may bid for contended cores.
    #[schema(exclusive_minimum = 0)]
    pub budget: Option<f64>,
    /// Whether the job mostly computes or uses the disk. By default, this is learned from its first task.
    pub class: Option<JobClass>,
    /// The reservation whose cores the job waits for and runs on.
    pub reservation: Option<JobRef>,
    /// Whether to hold the job, so that none of its tasks starts until it is released.
    pub held: bool,
    /// The most of an array's tasks that run at once.
    #[schema(minimum = 1)]
    pub at_once: Option<u32>,
    /// Makes an array with one task for each line, numbered from 1. Each task gets its line as its last argument.
    pub lines: Option<Vec<String>>,
    /// The file at the site that `lines` were read from. A retry looks there for changes.
    #[schema(value_type = Option<String>)]
    pub lines_source: Option<PathBuf>,
    /// Jobs of this site that must all succeed first.
    pub after: Vec<JobRef>,
    /// Inputs that are at the site already.
    #[serde(deserialize_with = "crate::strict_json::objects")]
    pub inputs: Vec<Input>,
    /// Inputs that come with the request.
    #[serde(deserialize_with = "crate::strict_json::objects")]
    pub files: Vec<InlineFile>,
    /// Patterns for the files to keep as results. By default, all that the job creates or changes.
    pub outputs: Vec<String>,
    /// Gives the job Slurm's variables and output files.
    #[serde(deserialize_with = "crate::strict_json::optional_object")]
    pub slurm: Option<SlurmStyle>,
    /// The umask, niceness and limits that the job would inherit from a shell. What is left out is the site's own.
    #[serde(deserialize_with = "crate::strict_json::optional_object")]
    pub process: Option<InheritedSettings>,
    /// Whether the job's standard input will be sent after the submit. If not, it is empty.
    pub stdin: bool,
}

/// A file or folder that each task finds in its directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Input {
    /// An absolute path at this site.
    #[schema(value_type = String)]
    pub source: PathBuf,
    /// A relative path, without `..`. An empty one puts a folder's contents at the top.
    #[schema(value_type = String)]
    pub name: PathBuf,
}

/// A file that comes with the request, and that each task finds in its directory.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct InlineFile {
    /// A relative path, without `..`.
    #[schema(value_type = String)]
    pub name: PathBuf,
    pub content: String,
    /// Whether `content` is in base64, which it must be unless it is text.
    #[serde(default)]
    pub base64: bool,
    #[serde(default)]
    pub executable: bool,
}

/// Returns the command that starts a program which is among the job's inputs, and so has no absolute path yet.
pub fn in_job_directory(path: String) -> Vec<String> {
    vec!["/bin/sh".into(), "-c".into(), r#"exec "$0" "$@""#.into(), path]
}

/// The result of submitting a job.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Submitted {
    pub id: JobRef,
    /// Warnings about anything that the submitter may not expect.
    pub notices: Vec<String>,
}
