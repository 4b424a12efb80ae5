//! A job's specification, and the checks that it must pass.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Environment, InheritedSettings, JobNo, Requirements, limits};

/// All that a site needs to run any of a job's tasks. It is fixed at submit, and travels in offers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub uuid: Uuid,
    pub number: JobNo,
    pub user: User,
    pub program: Program,
    pub args: Vec<String>,
    pub env: Environment,
    /// Further paths that the job must be able to read, such as an active virtual environment.
    #[serde(rename = "needs")]
    pub readable_paths: Vec<PathBuf>,
    pub place: WorkingDirectory,
    /// What each task needs of its site. Memory, if asked for, is also a limit.
    #[serde(rename = "kit")]
    pub requirements: Arc<Requirements>,
    pub time_limit: Option<Duration>,
    /// The manifest of the files that each task's fresh directory starts with.
    pub inputs: Option<Digest>,
    /// Patterns for the files that are sent back to the origin. If there are none, every file that the task created
    /// or changed is sent.
    pub outputs: Vec<String>,
    pub slurm: Option<SlurmStyle>,
    /// The reservation whose cores the job uses, by its number at the job's origin.
    #[serde(default)]
    pub reservation: Option<JobNo>,
    #[serde(default)]
    pub process: InheritedSettings,
    /// Whether the submitter streams the job's standard input. If not, the input is empty.
    #[serde(default)]
    pub stdin: bool,
}

/// Whether a task spends its time computing or waiting for the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobClass {
    Cpu,
    Disk,
}

/// A BLAKE3 hash, which names stored content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

/// The settings of a script that was written for Slurm, and so expects Slurm's variables and output files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SlurmStyle {
    /// A file name pattern, as for `sbatch --output`.
    pub output: String,
    /// A file name pattern for standard error. Without one, standard error goes to `output` too.
    pub error: Option<String>,
    pub append: bool,
    pub is_array: bool,
}

/// The submitter's account at the job's origin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub name: String,
}

/// The program that a job runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    /// An absolute path, found at submit.
    Path(PathBuf),
    /// A script that travels with the job. `name` is a bare file name.
    Script { name: String, text: String },
}

/// The directory in which a job's tasks run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WorkingDirectory {
    /// Each attempt gets a new directory, whose files are sent back to the origin.
    Fresh,
    /// The tasks run in an existing directory. Another site may run them only if it finds the `proof` there, so
    /// without one the job cannot move.
    InPlace { dir: PathBuf, proof: Option<Uuid> },
}

/// Why a job's specification is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadJob {
    #[error("a job needs from 1 to {} cores", limits::CORES)]
    Cores,
    #[error(
        "a job needs at most {} GPUs and {} labels, each KEY=VALUE in {} bytes: ask for less",
        limits::GPUS,
        limits::LABELS,
        limits::LABEL_BYTES
    )]
    Requirements,
    #[error("{0:?} is not an absolute path: give it in full")]
    Relative(PathBuf),
    #[error("{0:?} is not a plain file name: rename the script")]
    ScriptName(String),
    #[error("the script is over {} KiB: keep data in files of their own", limits::SCRIPT_BYTES >> 10)]
    ScriptSize,
    #[error("{0:?} cannot name an environment variable")]
    Variable(String),
    #[error("an argument, path or variable holds a NUL byte, which no program can receive: remove it")]
    Nul,
    #[error(
        "the arguments and environment are over {} KiB together, or one is over {} KiB: pass them in a file",
        limits::COMMAND_BYTES >> 10,
        limits::ARGUMENT_BYTES >> 10
    )]
    CommandSize,
    #[error(
        "`process` takes a umask up to 511, a niceness up to 19 and one limit for each resource: change it"
    )]
    Process,
}

impl JobSpec {
    /// Checks the specification. This is done at submit, and again by each site that is offered the job.
    pub fn validate(&self) -> Result<(), BadJob> {
        if !(1..=limits::CORES).contains(&self.requirements.resources.cores) {
            return Err(BadJob::Cores);
        } else if !self.requirements.is_within_limits() {
            return Err(BadJob::Requirements);
        } else if !self.process.is_valid() {
            return Err(BadJob::Process);
        }
        let mut paths: Vec<&PathBuf> = self.readable_paths.iter().collect();
        match &self.program {
            Program::Path(path) => paths.push(path),
            Program::Script { text, .. } if text.len() > limits::SCRIPT_BYTES => {
                return Err(BadJob::ScriptSize);
            }
            Program::Script { name, .. } => {
                if matches!(name.as_str(), "" | "." | "..") || name.contains(['/', '\0']) || name.len() > 255
                {
                    return Err(BadJob::ScriptName(name.clone()));
                }
            }
        }
        if let WorkingDirectory::InPlace { dir, .. } = &self.place {
            paths.push(dir);
        }
        if let Some(path) = paths.iter().find(|path| !path.is_absolute()) {
            return Err(BadJob::Relative(path.to_path_buf()));
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(BadJob::Variable(name.clone()));
        }
        self.validate_strings(&paths)
    }

    /// Checks that every string which reaches the command is one that `exec` can pass, and that all fit together.
    fn validate_strings(&self, paths: &[&PathBuf]) -> Result<(), BadJob> {
        let patterns = self.slurm.iter().flat_map(|slurm| slurm.error.iter().chain([&slurm.output]));
        let words = self.args.iter().chain([&self.user.name]).chain(&self.outputs).chain(patterns);
        let words = words.map(|word| [word.as_bytes(), &[]]);
        let paths = paths.iter().map(|path| [path.as_os_str().as_encoded_bytes(), &[]]);
        let variables = self.env.iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        let mut total = 0;
        for [head, tail] in words.chain(paths).chain(variables) {
            let size = head.len() + tail.len() + 2;
            total += size + size_of::<usize>();
            if size > limits::ARGUMENT_BYTES || total > limits::COMMAND_BYTES {
                return Err(BadJob::CommandSize);
            }
            if head.contains(&0) || tail.contains(&0) {
                return Err(BadJob::Nul);
            }
        }
        Ok(())
    }

    pub fn is_fresh(&self) -> bool {
        self.place == WorkingDirectory::Fresh
    }

    pub fn can_move(&self) -> bool {
        !matches!(self.place, WorkingDirectory::InPlace { proof: None, .. })
    }
}
