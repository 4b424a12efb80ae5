//! Why a site cannot run a job at all.

use serde::{Deserialize, Serialize};

use super::CauseText;
use crate::{ResourceKind, Resources};

/// Why a site cannot run a job, however long it waits. This is the verdict of a preflight, or the answer to an offer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(remote = "Self")]
pub enum UnfitCause {
    #[error("the offer is malformed")]
    MalformedOffer,
    #[error("{error}")]
    InvalidJob { error: CauseText },
    #[error("it {0}")]
    Lacks(Shortfall),
    #[error("it ends a job without a time limit after {minutes} minutes")]
    OutlastsDefaultTime { minutes: u64 },
    #[error("the partition {partition} allows a time limit of at most {minutes} minutes")]
    OverPartitionTime { partition: CauseText, minutes: u64 },
    #[error("no one node of the partition {partition} has {size}")]
    NoNodeFits { partition: CauseText, size: Resources },
    #[error("a guest cannot call srun from its sandbox")]
    SrunInSandbox,
    #[error("a guest can use a GPU only in a full sandbox, and its own is plain")]
    GpuInPlainSandbox,
    #[error("a guest needs {path} to use a GPU, and it does not exist")]
    GpuDeviceMissing { path: CauseText },
    #[error("a guest needs {path} to use a GPU, and its account may not open it")]
    GpuDeviceDenied { path: CauseText },
    #[error("its GPUs are MIG instances, which a guest cannot use")]
    GpuIsMigInstance,
    #[error("{0}")]
    NoSandbox(NoSandbox),
    /// The site has no sandbox, so it takes jobs only from the sites that it trusts.
    #[error("it cannot confine guests ({0})")]
    OriginNotTrusted(NoSandbox),
    #[error("the system does not answer when asked about the user's account")]
    AccountLookupTimeout,
    #[error("cannot act as the job's account: {error}")]
    AccountUnusable { error: CauseText },
    #[error("the file system mounted at {mount} does not answer")]
    MountHung { mount: CauseText },
    #[error("{path} cannot be {wanted}: the file system mounted at {mount} does not answer")]
    PathOnHungMount { path: CauseText, wanted: PathUse, mount: CauseText },
    #[error("{path} does not exist")]
    PathMissing { path: CauseText },
    #[error("{path} cannot be {wanted} by the job's account")]
    PathDenied { path: CauseText, wanted: PathUse },
    #[error("{path} cannot be {wanted}: {error}")]
    PathUnusable { path: CauseText, wanted: PathUse, error: CauseText },
    #[error("{path} is not a directory")]
    NotADirectory { path: CauseText },
    #[error("{path} is not shared with guests")]
    HiddenFromGuests { path: CauseText },
    #[error("it does not share {dir}")]
    DirNotShared { dir: CauseText },
    #[error("{dir} is not the same directory as at the job's origin")]
    OtherDirectory { dir: CauseText },
    #[error("{path} is not a program")]
    NotAProgram { path: CauseText },
    #[error("{name} is not on the job's PATH")]
    NotOnPath { name: CauseText },
    #[error("the interpreter {path} is not an absolute path")]
    RelativeInterpreter { path: CauseText },
    #[error("{first} would run instead of {wanted}")]
    ProgramShadowed { first: CauseText, wanted: CauseText },
    /// The job's origin has concluded this, and offers the site no more of it.
    #[error("every task that it was given failed")]
    EveryTaskFailed,
    /// Release 0.1.0 recorded this sentence.
    #[error("{0}")]
    Text(CauseText),
}

impl UnfitCause {
    /// The name by which programs know this kind of cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::MalformedOffer | Self::InvalidJob { .. } => "invalid-job",
            Self::Lacks(shortfall) => shortfall.code(),
            Self::OutlastsDefaultTime { .. } | Self::OverPartitionTime { .. } => "time-not-allowed",
            Self::NoNodeFits { .. } => "lacks-resources",
            Self::SrunInSandbox => "srun-in-sandbox",
            Self::GpuInPlainSandbox => "gpu-in-plain-sandbox",
            Self::GpuDeviceMissing { .. } | Self::GpuDeviceDenied { .. } | Self::GpuIsMigInstance => {
                "gpu-closed-to-guests"
            }
            Self::NoSandbox(_) | Self::OriginNotTrusted(_) => "no-sandbox",
            Self::AccountLookupTimeout => "account-lookup-timeout",
            Self::AccountUnusable { .. } => "account-unusable",
            Self::MountHung { .. } | Self::PathOnHungMount { .. } => "mount-hung",
            Self::PathMissing { .. } => "path-missing",
            Self::PathDenied { .. } => "path-denied",
            Self::PathUnusable { .. } | Self::NotADirectory { .. } => "path-unusable",
            Self::HiddenFromGuests { .. } | Self::DirNotShared { .. } => "path-not-shared",
            Self::OtherDirectory { .. } => "directory-differs",
            Self::NotAProgram { .. } => "not-a-program",
            Self::NotOnPath { .. } | Self::RelativeInterpreter { .. } => "interpreter-missing",
            Self::ProgramShadowed { .. } => "program-shadowed",
            Self::EveryTaskFailed => "every-task-failed",
            Self::Text(_) => super::TEXT_CODE,
        }
    }
}

/// A requirement that a site does not meet. It displays as words that follow the site's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Shortfall {
    #[error("has {}", .0.describe(0))]
    NoneOf(ResourceKind),
    #[error("has only {}", .kind.describe(*.most))]
    TooLittle { kind: ResourceKind, most: u64 },
    #[error("has only {} for one task", .kind.describe(*.most))]
    TooLittleForOneTask { kind: ResourceKind, most: u64 },
    #[error("lacks the label {key}={value}")]
    Label { key: CauseText, value: CauseText },
}

impl Shortfall {
    /// The name by which programs know this kind of cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NoneOf(_) | Self::TooLittle { .. } | Self::TooLittleForOneTask { .. } => "lacks-resources",
            Self::Label { .. } => "lacks-label",
        }
    }
}

/// Why a machine cannot confine guests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum NoSandbox {
    #[error("guests cannot be confined on {0}")]
    Architecture(CauseText),
    #[error("the system refuses namespaces ({no_namespaces}), and its kernel has no Landlock")]
    NoLandlock { no_namespaces: CauseText },
    #[error("the system refuses namespaces ({no_namespaces}), and a plain sandbox too ({error})")]
    PlainFailed { no_namespaces: CauseText, error: CauseText },
}

/// What a job must be able to do with a path. It displays as a participle, such as "entered".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PathUse {
    Read,
    Write,
    Enter,
    Run,
}

impl std::fmt::Display for PathUse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "written",
            Self::Enter => "entered",
            Self::Run => "run",
        })
    }
}
