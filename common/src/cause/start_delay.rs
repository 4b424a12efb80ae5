//! Why a run has not started yet.

use serde::{Deserialize, Serialize};

use super::{CauseText, EvictionCause, StartStep};

/// Why a site cannot start or check a task for now. Each of these may pass by itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(remote = "Self")]
pub enum StartDelay {
    #[error("Slurm has it as job {job} ({reason})")]
    SlurmQueue { job: u64, reason: CauseText },
    #[error("Slurm does not answer ({error})")]
    SlurmUnreachable { error: CauseText },
    #[error("Slurm takes no jobs for now ({error})")]
    SlurmTakesNoJobs { error: CauseText },
    /// Slurm refused to list its jobs.
    #[error("{error}")]
    SlurmQueryFailed { error: CauseText },
    #[error("the disk that holds the site's state is full")]
    StateDiskFull,
    #[error("the disk for jobs' directories ({dir}) is full")]
    JobDiskFull { dir: CauseText },
    #[error("the disk for jobs' directories has no room for its {} MiB of inputs", .bytes.div_ceil(1 << 20))]
    NoRoomForInputs { bytes: u64 },
    #[error("guests hold all of their share of the disk")]
    GuestsOverShare,
    #[error("guests' share of the disk has no room for its {} MiB of inputs", .bytes.div_ceil(1 << 20))]
    NoShareForInputs { bytes: u64 },
    /// The step failed for lack of disk space, descriptors, processes or memory.
    #[error("{step}: {error}")]
    Shortage { step: StartStep, error: CauseText },
    #[error("the system does not answer when asked about the user's account")]
    AccountLookupTimeout,
    #[error("{error}")]
    FileSystemTimeout { error: CauseText },
    /// The job stays away from the site for a while.
    #[error("it has just evicted a task of this job, because {0}")]
    Evicted(EvictionCause),
    /// Release 0.1.0 recorded this sentence.
    #[error("{0}")]
    Text(CauseText),
}

impl StartDelay {
    /// The name by which programs know this kind of cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::SlurmQueue { .. } => "slurm-queued",
            Self::SlurmUnreachable { .. } | Self::SlurmTakesNoJobs { .. } | Self::SlurmQueryFailed { .. } => {
                "slurm-unavailable"
            }
            Self::StateDiskFull | Self::JobDiskFull { .. } => "site-disk-full",
            Self::NoRoomForInputs { .. } => "no-room-for-inputs",
            Self::GuestsOverShare | Self::NoShareForInputs { .. } => "guest-disk-share",
            Self::Shortage { .. } => "site-shortage",
            Self::AccountLookupTimeout => "account-lookup-timeout",
            Self::FileSystemTimeout { .. } => "mount-hung",
            Self::Evicted(_) => "recently-evicted",
            Self::Text(_) => super::TEXT_CODE,
        }
    }
}
