//! How one attempt at a task ended, and what it left behind.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cause::{EvictionCause, LossCause, StartFailure};
use crate::{JobNo, Note, WallTime, limits, wire};

/// How a run ended, and what it left.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub exit: Exit,
    pub started: Option<WallTime>,
    pub usage: ResourceUsage,
    pub output: Output,
    /// If a sandboxed run failed, this is a line of its standard error which says that it was denied something.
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
            usage: ResourceUsage::default(),
            output: Output::default(),
            denied: None,
            notes: Vec::new(),
        }
    }

    /// A note of a loss turns a success into [`Exit::Incomplete`].
    pub fn add_note(&mut self, note: Note) {
        note.add_to(&mut self.notes, &mut self.exit);
    }

    /// Cleans an outcome that another site has sent, by dropping the notes that are too many or too long to store.
    pub fn within_limits(mut self) -> Self {
        for note in std::mem::take(&mut self.notes) {
            self.add_note(note);
        }
        self.notes.retain(|note| wire::size(note) <= limits::NOTE_BYTES);
        self
    }
}

/// How a run ended. The causes are boxed, since a site may hold a million exits and few have one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The run was stopped on request, before or after its start.
    Cancelled,
    /// The run was stopped on reaching its time limit.
    OutOfTime,
    /// The run was stopped on passing its memory limit.
    OutOfMemory,
    /// The run was stopped because another queue took back the memory or GPUs that it had lent. This happens only
    /// to a task with retries left.
    Preempted,
    /// The task was never placed, because it depended on this job, which did not succeed.
    #[serde(rename = "Orphaned")]
    DependencyFailed(JobNo),
    /// The command certainly never began, for this reason.
    NotStarted(Box<StartFailure>),
    /// The run was given back before its start: it was claimed ahead and no core came free, or it was withdrawn
    /// from a cluster.
    Returned,
    /// Nobody knows whether the command began or how it ended, for this reason.
    Lost(Box<LossCause>),
    /// The command exited with 0, but something of its input, output or files is missing. A [`Note`] says what.
    Incomplete,
    /// The run was a guest, and its site stopped it after its start, for this reason.
    Evicted(EvictionCause),
}

impl Exit {
    pub fn not_started(failure: impl Into<StartFailure>) -> Self {
        Self::NotStarted(Box::new(failure.into()))
    }

    pub fn lost(cause: LossCause) -> Self {
        Self::Lost(Box::new(cause))
    }
}

/// The time and the resources that a run used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceUsage {
    pub elapsed: Duration,
    pub cpu: Duration,
    pub peak_memory: u64,
    /// The bytes that the command itself read from and wrote to disks.
    #[serde(default)]
    pub disk_bytes: u64,
}

/// Where a run's output is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    /// The run left only this output. It is small, so it travels with the outcome.
    Inline {
        #[serde(with = "crate::bytes")]
        stdout: Vec<u8>,
        #[serde(with = "crate::bytes")]
        stderr: Vec<u8>,
    },
    /// The run left long output or files, which the origin must fetch before the task counts as ended.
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

/// Standard output or standard error.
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
