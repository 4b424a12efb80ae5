//! What a task's owner must be told about an attempt, beyond how it ended.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::cause::EvictionCause;
use crate::{Channel, Exit, ProcessResource, limits};

/// One fact about an attempt, kept in the task's record. It is never written into the task's own output.
/// It displays as the bare fact, to which a front end adds its advice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    /// The task printed more than a site's `output_limit`, and the rest was dropped.
    OutputOverLimit { channel: Channel, limit: u64 },
    /// Some of what the task printed could not be written to the disk.
    OutputNotStored { channel: Channel, cause: String },
    /// The task's site had stored `stored` bytes of output, but held only `found` when they were fetched.
    OutputMissing { channel: Channel, stored: u64, found: u64 },
    /// The disk of the task's directory was full when it ended, so its files may be cut short.
    DiskFull,
    /// The task's files are whole, but are not in the folder where they belong.
    ResultsDisplaced { wanted: String, actual: String, cause: String },
    /// The task's files were deleted at home, before they had been put in their place.
    ResultsRemoved { wanted: String },
    /// The move of the task's files into their place failed midway. Those that did not get there are in `rest`.
    ResultsSplit { wanted: String, rest: String, cause: String },
    /// The task ran in place, while an attempt at this site had been given up but was not known to have stopped.
    Overlapped { site: String },
    /// The task read its standard input up to where that was cut off, this many bytes in.
    StdinCut { after: u64, cause: String },
    /// The task wrote files in its `HOME`. They are in this folder among its results.
    FilesInHome { now_in: String },
    /// The task wrote files in `..`, where its script lies. They are in this folder among its results.
    FilesInParent { now_in: String },
    /// The task wrote files in `../..`. They are in this folder among its results.
    FilesInGrandparent { now_in: String },
    /// This output pattern and `others` more matched nothing, so everything that the task wrote was sent back.
    PatternUnmatched { pattern: String, others: u32 },
    /// Files more than `depth` folders deep were left behind.
    FilesTooDeep { depth: u32 },
    /// This is the first of the task's files that was left behind.
    FileNotKept { path: String, cause: String },
    /// A link among the results leads to data in the task's `TMPDIR`, which has been deleted.
    LinkToTemporaryFile { link: String },
    /// These programs were still at work long after the task's command had exited, and were stopped.
    HelpersCutOff { programs: Vec<String> },
    /// These programs were idle after the task's command had exited, and were stopped.
    HelpersStopped { programs: Vec<String> },
    /// The site allows less of this resource than the submitter's shell did.
    LimitLowered { resource: ProcessResource, given: u64 },
    /// The owner of the task's site deleted its output and files there.
    ClearedByOwner,
    /// This site evicted an earlier attempt.
    EvictedEarlier { site: String, cause: EvictionCause },
    /// A guest had ended, and a server did not take all that it had sent. That connection was reset.
    DataUnsent,
    /// A guest failed with errors about the network, and its site limits what guests reach in this way.
    NetworkLimited(NetworkLimit),
}

/// What a guest's sandbox does not reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum NetworkLimit {
    #[error("gives guests no network")]
    Off,
    #[error("lets guests reach only a few TCP ports of other machines, by default 80 and 443")]
    FewPorts,
    #[error("keeps guests from what listens on its own machine, and `localhost` there is not yours")]
    OwnLoopback,
}

impl Note {
    /// Whether something of the user's is missing, so that the attempt cannot succeed.
    pub fn is_loss(&self) -> bool {
        match self {
            Self::OutputOverLimit { .. }
            | Self::OutputNotStored { .. }
            | Self::OutputMissing { .. }
            | Self::DiskFull
            | Self::ClearedByOwner
            | Self::HelpersCutOff { .. }
            | Self::ResultsRemoved { .. }
            | Self::ResultsSplit { .. }
            | Self::StdinCut { .. } => true,
            Self::FilesTooDeep { .. } | Self::FileNotKept { .. } | Self::LinkToTemporaryFile { .. } => true,
            Self::FilesInHome { .. }
            | Self::FilesInParent { .. }
            | Self::FilesInGrandparent { .. }
            | Self::PatternUnmatched { .. } => false,
            Self::HelpersStopped { .. }
            | Self::DataUnsent
            | Self::NetworkLimited(_)
            | Self::LimitLowered { .. } => false,
            Self::ResultsDisplaced { .. } | Self::Overlapped { .. } | Self::EvictedEarlier { .. } => false,
        }
    }

    /// Adds this note to an attempt's notes, with losses first. A loss turns a success into [`Exit::Incomplete`].
    pub fn add_to(self, notes: &mut Vec<Self>, exit: &mut Exit) {
        if self.is_loss() && *exit == Exit::Code(0) {
            *exit = Exit::Incomplete;
        }
        if !notes.contains(&self) {
            notes.push(self);
            // Scripts depend on hearing that the files are elsewhere, so no other note may crowd that out.
            notes.sort_by_key(|note| (!note.is_loss(), !matches!(note, Self::ResultsDisplaced { .. })));
            notes.truncate(limits::NOTES);
        }
    }

    /// The name by which programs know this kind of note.
    pub fn code(&self) -> &'static str {
        match self {
            Self::OutputOverLimit { .. } => "output-over-limit",
            Self::OutputNotStored { .. } => "output-not-stored",
            Self::OutputMissing { .. } => "output-missing",
            Self::DiskFull => "disk-full",
            Self::ResultsDisplaced { .. } => "results-displaced",
            Self::ResultsRemoved { .. } => "results-removed",
            Self::ResultsSplit { .. } => "results-split",
            Self::Overlapped { .. } => "overlapped",
            Self::StdinCut { .. } => "stdin-cut",
            Self::FilesInHome { .. } => "files-in-home",
            Self::FilesInParent { .. } => "files-in-parent",
            Self::FilesInGrandparent { .. } => "files-in-grandparent",
            Self::PatternUnmatched { .. } => "pattern-unmatched",
            Self::FilesTooDeep { .. } => "files-too-deep",
            Self::FileNotKept { .. } => "file-not-kept",
            Self::LinkToTemporaryFile { .. } => "link-to-temporary-file",
            Self::HelpersCutOff { .. } => "helpers-cut-off",
            Self::HelpersStopped { .. } => "helpers-stopped",
            Self::LimitLowered { .. } => "limit-lowered",
            Self::DataUnsent => "data-unsent",
            Self::NetworkLimited(_) => "network-limited",
            Self::ClearedByOwner => "cleared-by-owner",
            Self::EvictedEarlier { .. } => "evicted-earlier",
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutputOverLimit { channel, limit } => write!(
                f,
                "its {channel} passed the site's output_limit of {}, and the rest is missing",
                ByteSize(*limit)
            ),
            Self::OutputNotStored { channel, cause } => {
                write!(f, "part of its {channel} could not be stored ({cause})")
            }
            Self::OutputMissing { channel, stored, found } => {
                write!(f, "only {found} of the {stored} bytes of its {channel} were still at its site")
            }
            Self::DiskFull => {
                f.write_str("its site's disk was full when it ended, so its files may be cut short")
            }
            Self::ResultsDisplaced { wanted, actual, cause } => {
                write!(f, "its files are in {actual}, and not in {wanted}: {cause}")
            }
            Self::ResultsRemoved { wanted } => {
                write!(f, "its files were removed while they arrived in {wanted}")
            }
            Self::ResultsSplit { wanted, rest, cause } => {
                write!(f, "its files could not all be put in {wanted} ({cause}): any others are in {rest}")
            }
            Self::Overlapped { site } => write!(
                f,
                "an attempt at {site} was out of reach when this one ended, and may have written in the same directory"
            ),
            Self::StdinCut { after, cause } => {
                write!(f, "its standard input was cut off after {after} bytes: {cause}")
            }
            Self::HelpersCutOff { programs } => write!(
                f,
                "its background processes {programs:?} were still at work after its command had exited, and \
                 were cut off"
            ),
            Self::HelpersStopped { programs } => {
                write!(
                    f,
                    "its background processes {programs:?} were idle after its command had exited, and were stopped"
                )
            }
            Self::LimitLowered { resource, given } => write!(
                f,
                "it had a limit of {given} {resource}, which is less than yours: its site's agent may have no more"
            ),
            Self::ClearedByOwner => f.write_str("its site's owner deleted its output and files there"),
            Self::EvictedEarlier { site, cause } => {
                write!(f, "an earlier attempt was evicted from {site}, because {cause}")
            }
            Self::NetworkLimited(limit) => write!(f, "its errors mention the network, and its site {limit}"),
            Self::DataUnsent => f.write_str(
                "it ended before a server had taken all that it sent, and that connection was reset",
            ),
            Self::FilesInHome { now_in } => {
                write!(f, "what it wrote in its HOME is in {now_in}/ among its results")
            }
            Self::FilesInParent { now_in } => {
                write!(f, "what it wrote in ../ or beside its script is in {now_in}/ among its results")
            }
            Self::FilesInGrandparent { now_in } => {
                write!(f, "what it wrote in ../../ is in {now_in}/ among its results")
            }
            Self::PatternUnmatched { pattern, others } => {
                let more = if *others == 0 { String::new() } else { format!(" and {others} more") };
                write!(
                    f,
                    "the output pattern {pattern:?}{more} matched nothing, so all that it wrote came home"
                )
            }
            Self::FilesTooDeep { depth } => {
                write!(f, "what lies over {depth} folders deep was not kept")
            }
            Self::FileNotKept { path, cause } => write!(f, "its file {path:?} could not be kept ({cause})"),
            Self::LinkToTemporaryFile { link } => {
                write!(f, "{link:?} is a link into its TMPDIR, which does not come home")
            }
        }
    }
}
