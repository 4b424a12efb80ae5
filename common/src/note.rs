//! What a task's owner must be told about an attempt, beyond how it ended.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::{Channel, Exit, limits};

/// Part of a task's record. It is never written into the task's own output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    /// The task printed more than a site's `output_limit`, and the rest was dropped.
    OutputOverLimit { channel: Channel, limit: u64 },
    /// Some of what the task printed could not be written to the disk.
    OutputNotStored { channel: Channel, cause: String },
    /// The task's files are whole, but are not in the folder where they belong.
    ResultsDisplaced { wanted: String, actual: String, cause: String },
    /// The task's files were deleted at home, before they had been put in their place.
    ResultsRemoved { wanted: String },
    /// The task ran in place, while an attempt at this site had been given up but was not known to have stopped.
    Overlapped { site: String },
    /// The task read its standard input up to where that was cut off, this many bytes in.
    StdinCut { after: u64, cause: String },
    /// Something about the files that came home.
    Files(String),
}

impl Note {
    /// Whether something of the user's is missing, so that the attempt cannot succeed.
    pub fn is_loss(&self) -> bool {
        match self {
            Self::OutputOverLimit { .. }
            | Self::OutputNotStored { .. }
            | Self::ResultsRemoved { .. }
            | Self::StdinCut { .. } => true,
            Self::Files(_) | Self::ResultsDisplaced { .. } | Self::Overlapped { .. } => false,
        }
    }

    /// Adds it to an attempt's notes, losses first. A loss turns a success into [`Exit::Incomplete`].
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
            Self::ResultsDisplaced { .. } => "results-displaced",
            Self::ResultsRemoved { .. } => "results-removed",
            Self::Overlapped { .. } => "overlapped",
            Self::StdinCut { .. } => "stdin-cut",
            Self::Files(_) => "files",
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutputOverLimit { channel, limit } => write!(
                f,
                "its {channel} passed the site's output_limit of {}, and the rest is missing: write it to a \
                 file, or raise the limit",
                ByteSize(*limit)
            ),
            Self::OutputNotStored { channel, cause } => {
                write!(
                    f,
                    "part of its {channel} could not be stored ({cause}): make room at its site, and retry"
                )
            }
            Self::ResultsDisplaced { wanted, actual, cause } => {
                write!(f, "its files are in {actual}, and not in {wanted}: {cause}")
            }
            Self::ResultsRemoved { wanted } => {
                write!(
                    f,
                    "its files were removed while they arrived in {wanted}: `gridlb retry` runs it again"
                )
            }
            Self::Overlapped { site } => write!(
                f,
                "an attempt at {site} was out of reach when this one ended, and may have written in the same directory"
            ),
            Self::StdinCut { after, cause } => {
                write!(f, "its standard input was cut off after {after} bytes: {cause}")
            }
            Self::Files(text) => f.write_str(text),
        }
    }
}
