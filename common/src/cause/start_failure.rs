//! Why a command never began.

use serde::{Deserialize, Serialize};

use super::{CauseText, Shortfall, UnfitCause};
use crate::{Channel, JobNo};

/// Why a command certainly never began.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(remote = "Self")]
pub enum StartFailure {
    #[error(transparent)]
    Unfit(#[from] UnfitCause),
    #[error("on the cluster's node, {0}")]
    UnfitOnNode(UnfitCause),
    /// The last site that might have run the job has refused it.
    #[error("{site} cannot run it: {cause}")]
    NoSiteLeft { site: CauseText, cause: UnfitCause },
    #[error("the site now {0}")]
    SiteShrank(Shortfall),
    #[error("the site that it is pinned to and this site are no longer in one grid")]
    PinnedSiteLeft,
    #[error("job {}, which it follows, had to put its results elsewhere", .parent.0)]
    ParentResultsDisplaced { parent: JobNo },
    #[error("{0}")]
    BadInput(InputFault),
    /// The inputs that the job's parents were to make could not be read or stored.
    #[error("{error}")]
    InputsNotStored { error: String },
    /// Both sizes are in bytes.
    #[error(
        "its inputs need {} MiB on the disk for jobs' directories, and the whole disk has {}",
        .needed.div_ceil(1 << 20),
        .disk >> 20
    )]
    InputsTooLarge { needed: u64, disk: u64 },
    #[error(
        "its inputs need {} MiB of the site's disk, where guests may never take more than {} MiB",
        .needed.div_ceil(1 << 20),
        .share >> 20
    )]
    InputsOverShare { needed: u64, share: u64 },
    /// The keeper has waited for the mount as long as it will.
    #[error("the file system mounted at {mount} does not answer")]
    MountHung { mount: CauseText },
    #[error("the interpreter or loader of {program} does not exist")]
    InterpreterMissing { program: CauseText },
    #[error("{program} is not a program for this machine, and has no #! line")]
    NotExecutable { program: CauseText },
    #[error("cannot write the job's {channel} to {path}: its directory does not exist")]
    OutputDirMissing { channel: Channel, path: CauseText },
    #[error("{step}: {error}")]
    StepFailed { step: StartStep, error: String },
    #[error("{error}")]
    System { error: String },
    #[error("the keeper is too old for this job: {error}")]
    KeeperTooOld { error: String },
    #[error("Slurm refused it ({error})")]
    SlurmRefused { error: String },
    /// The batch job ended before any node took the run.
    #[error("its Slurm job ended first ({report})")]
    SlurmEndedFirst { report: String },
    /// Release 0.1.0 recorded this sentence.
    #[error("{0}")]
    Text(String),
}

impl StartFailure {
    /// The name by which programs know this kind of cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Unfit(cause) | Self::UnfitOnNode(cause) | Self::NoSiteLeft { cause, .. } => cause.code(),
            Self::SiteShrank(shortfall) => shortfall.code(),
            Self::PinnedSiteLeft => "site-left",
            Self::ParentResultsDisplaced { .. } => "parent-results-displaced",
            Self::BadInput(fault) => fault.code(),
            Self::InputsNotStored { .. } => "inputs-not-stored",
            Self::InputsTooLarge { .. } => "inputs-too-large",
            Self::InputsOverShare { .. } => "inputs-over-share",
            Self::MountHung { .. } => "mount-hung",
            Self::InterpreterMissing { .. } => "interpreter-missing",
            Self::NotExecutable { .. } => "not-a-program",
            Self::OutputDirMissing { .. } => "output-not-writable",
            Self::StepFailed { step, .. } => step.failure_code(),
            Self::System { .. } => "system-error",
            Self::KeeperTooOld { .. } => "keeper-too-old",
            Self::SlurmRefused { .. } => "slurm-refused",
            Self::SlurmEndedFirst { .. } => "slurm-ended-first",
            Self::Text(_) => super::TEXT_CODE,
        }
    }
}

/// Why an input is refused although it can be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum InputFault {
    /// `target` is in quotes.
    #[error("the input {input} is a link to {target}, which is no relative path within its folder")]
    OuterLink { input: CauseText, target: CauseText },
    #[error("the input {input} is a link that leads out of the results in {results}")]
    LinkOutOfResults { input: CauseText, results: CauseText },
    /// The parent's results belong in `place`. They are in `actual`, if it made any.
    #[error(
        "the input {input} would hold the wrong files: {place} has other files than job {}'s, which {}",
        .parent.0,
        whereabouts(.actual.as_ref())
    )]
    WrongFiles { input: CauseText, place: CauseText, parent: JobNo, actual: Option<CauseText> },
}

impl InputFault {
    /// The name by which programs know this kind of cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::OuterLink { .. } | Self::LinkOutOfResults { .. } => "input-link-refused",
            Self::WrongFiles { .. } => "parent-results-displaced",
        }
    }
}

fn whereabouts(results: Option<&CauseText>) -> String {
    results.map_or("made none".into(), |dir| format!("put its own in {dir}"))
}

/// A step on the way to a start. It displays as the words that report its failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum StartStep {
    #[error("its agent cannot check the job")]
    Preflight,
    #[error("its inputs could not be fetched")]
    FetchInputs,
    #[error("cannot write to the site's state directory")]
    WriteSpool,
    #[error("the keeper cannot write its journal")]
    WriteJournal,
    #[error("the keeper cannot open a descriptor")]
    OpenDescriptor,
    #[error("the keeper cannot start a thread")]
    StartThread,
    #[error("cannot make the job's directories")]
    MakeDirectories,
    #[error("cannot copy the job's inputs")]
    CopyInputs,
    #[error("cannot capture the job's output")]
    CaptureOutput,
    #[error("cannot pass on the job's standard input")]
    PassStdin,
    #[error("cannot prepare the job")]
    PrepareCommand,
    #[error("cannot confine the job")]
    Confine,
    #[error("cannot start a process")]
    StartProcess,
    #[error("cannot change to the job's account")]
    ChangeAccount,
    #[error("cannot enter {dir}")]
    EnterDirectory { dir: CauseText },
    #[error("cannot write the job's {channel} to {path}")]
    WriteOutput { channel: Channel, path: CauseText },
    #[error("cannot run {program}")]
    Execute { program: CauseText },
}

impl StartStep {
    fn failure_code(&self) -> &'static str {
        match self {
            Self::FetchInputs => "inputs-not-fetched",
            Self::EnterDirectory { .. } => "path-unusable",
            Self::WriteOutput { .. } => "output-not-writable",
            Self::Execute { .. } => "cannot-execute",
            _ => "system-error",
        }
    }
}
