//! What a task's owner must be told about an attempt, beyond how it ended.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::Channel;

/// Part of a task's record. It is never written into the task's own output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    /// The task printed more than a site's `output_limit`, and the rest was dropped.
    OutputOverLimit { channel: Channel, limit: u64 },
    /// Some of what the task printed could not be written to the disk.
    OutputNotStored { channel: Channel, cause: String },
    /// The task's files are whole, but are not in the folder where they belong.
    ResultsDisplaced { wanted: String, cause: String },
    /// Something about the files that came home.
    Files(String),
}

impl Note {
    /// Whether something of the user's is missing, so that the attempt cannot succeed.
    pub fn is_loss(&self) -> bool {
        match self {
            Self::OutputOverLimit { .. } | Self::OutputNotStored { .. } | Self::ResultsDisplaced { .. } => {
                true
            }
            Self::Files(_) => false,
        }
    }

    /// The name by which programs know this kind of note.
    pub fn code(&self) -> &'static str {
        match self {
            Self::OutputOverLimit { .. } => "output-over-limit",
            Self::OutputNotStored { .. } => "output-not-stored",
            Self::ResultsDisplaced { .. } => "results-displaced",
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
            Self::ResultsDisplaced { wanted, cause } => {
                write!(f, "its files could not be put in {wanted}: {cause}")
            }
            Self::Files(text) => f.write_str(text),
        }
    }
}
