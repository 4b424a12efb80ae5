//! What a job is, and how one attempt at it ended.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Environment, JobNo, Note, ProcessState, Requirements, WallTime, limits, wire};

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
    pub needs: Vec<PathBuf>,
    pub place: Place,
    /// What each task needs of its site. Memory, if asked for, is also a limit.
    #[serde(rename = "kit")]
    pub requirements: Arc<Requirements>,
    pub time_limit: Option<Duration>,
    /// The manifest of the files that each task's fresh directory starts with.
    pub inputs: Option<Digest>,
    /// Patterns for the files that come home. If empty, all that the task created or changed do.
    pub outputs: Vec<String>,
    pub slurm: Option<SlurmStyle>,
    /// By its number at the job's origin.
    #[serde(default)]
    pub reservation: Option<JobNo>,
    #[serde(default)]
    pub process: ProcessState,
    /// Whether its submitter streams its standard input. If not, that is empty.
    #[serde(default)]
    pub stdin: bool,
}

/// What a task spends its time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobClass {
    Cpu,
    Disk,
}

/// A BLAKE3 hash, which names stored content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub [u8; 32]);

/// For a script written for Slurm, which expects its variables and its output files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SlurmStyle {
    /// A file name pattern, as for `sbatch --output`.
    pub output: String,
    /// Without one, standard error goes to `output` too.
    pub error: Option<String>,
    pub append: bool,
    pub is_array: bool,
}

/// The submitter, as the origin knows them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    /// An absolute path, found at submit.
    Path(PathBuf),
    /// A script that travels with the job. `name` is a bare file name.
    Script { name: String, text: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// A new directory for each attempt, whose files come home.
    Fresh,
    /// An existing directory. Without a `proof` for other sites to find there, the job cannot move.
    InPlace { dir: PathBuf, proof: Option<Uuid> },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadJob {
    #[error("a job needs from 1 to {} cores: change --cores", limits::CORES)]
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
    #[error("{0:?} cannot name an environment variable: write --env NAME=VALUE")]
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
    /// Checked at submit, and again by each site that is offered the job.
    pub fn validate(&self) -> Result<(), BadJob> {
        if !(1..=limits::CORES).contains(&self.requirements.resources.cores) {
            return Err(BadJob::Cores);
        } else if !self.requirements.is_within_limits() {
            return Err(BadJob::Requirements);
        } else if !self.process.is_valid() {
            return Err(BadJob::Process);
        }
        let mut paths: Vec<&PathBuf> = self.needs.iter().collect();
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
        if let Place::InPlace { dir, .. } = &self.place {
            paths.push(dir);
        }
        if let Some(path) = paths.iter().find(|path| !path.is_absolute()) {
            return Err(BadJob::Relative(path.to_path_buf()));
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(BadJob::Variable(name.clone()));
        }
        let patterns = self.slurm.iter().flat_map(|slurm| slurm.error.iter().chain([&slurm.output]));
        let words = (self
            .args
            .iter()
            .chain([&self.user.name])
            .chain(&self.outputs)
            .chain(patterns)
            .map(|word| [word.as_bytes(), &[]]))
        .chain(paths.iter().map(|path| [path.as_os_str().as_encoded_bytes(), &[]]))
        .chain(self.env.iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()]));
        let mut total = 0;
        for [head, tail] in words {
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
        self.place == Place::Fresh
    }

    pub fn can_move(&self) -> bool {
        !matches!(self.place, Place::InPlace { proof: None, .. })
    }
}

/// How a run ended, and what it left.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub exit: Exit,
    pub started: Option<WallTime>,
    pub usage: Usage,
    pub output: Output,
    /// For a confined run that failed: a line of its standard error that says it was denied something.
    pub denied: Option<String>,
    /// Add to these with [`Outcome::add_note`].
    #[serde(default)]
    pub notes: Vec<Note>,
}

impl Outcome {
    /// The outcome of a run that left nothing behind.
    pub fn bare(exit: Exit) -> Self {
        Self {
            exit,
            started: None,
            usage: Usage::default(),
            output: Output::default(),
            denied: None,
            notes: Vec::new(),
        }
    }

    /// A note of a loss turns a success into [`Exit::Incomplete`].
    pub fn add_note(&mut self, note: Note) {
        note.add_to(&mut self.notes, &mut self.exit);
    }

    /// The outcome as another site has sent it, without the notes that are too many or too long to store.
    pub fn within_limits(mut self) -> Self {
        for note in std::mem::take(&mut self.notes) {
            self.add_note(note);
        }
        self.notes.retain(|note| wire::size(note) <= limits::NOTE_BYTES);
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// Stopped on request, before or after its start.
    Cancelled,
    /// Stopped on reaching its time limit.
    OutOfTime,
    /// Stopped on passing its memory limit.
    OutOfMemory,
    /// Stopped for its memory or GPUs, which another queue had lent. Only a task with retries left is.
    Preempted,
    /// Never placed, because this job, which it was to follow, did not succeed.
    Orphaned(JobNo),
    /// The command certainly never began, for this reason.
    NotStarted(String),
    /// Given back unstarted: it was claimed ahead and no core came free, or it was withdrawn from a cluster.
    Returned,
    /// Nobody knows whether the command began or how it ended, for this reason.
    Lost(String),
    /// The command exited with 0, but something of its input, output or files is missing. A [`Note`] says what.
    Incomplete,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub elapsed: Duration,
    pub cpu: Duration,
    pub peak_memory: u64,
    /// Read from and written to disks, by the command itself.
    #[serde(default)]
    pub disk_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    /// All that the run left. It is small, so it goes wherever the outcome goes.
    Inline {
        #[serde(with = "crate::bytes")]
        stdout: Vec<u8>,
        #[serde(with = "crate::bytes")]
        stderr: Vec<u8>,
    },
    /// Long output or created files, which the origin must fetch before the task counts as ended.
    Spooled {
        files: bool,
        /// How many bytes of stdout and of stderr the origin must find. Zero where that is not known.
        #[serde(default)]
        lengths: [u64; 2],
    },
}

impl Default for Output {
    fn default() -> Self {
        Self::Inline { stdout: Vec::new(), stderr: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    #[default]
    Stdout,
    Stderr,
}

impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        })
    }
}
