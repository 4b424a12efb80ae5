//! Says which step of building a full sandbox has failed, in a form that init can send to the keeper.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

/// Why a full sandbox could not be built.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub(in crate::sandbox) struct BuildError {
    step: String,
    cause: String,
    errno: Option<i32>,
}

impl BuildError {
    /// Whether the machine was only short of something. A system that allows no namespaces of a kind answers ENOSPC.
    pub fn may_pass(&self) -> bool {
        self.errno != Some(libc::ENOSPC) && self.shortage().is_some()
    }

    fn shortage(&self) -> Option<io::Error> {
        self.errno.map(io::Error::from_raw_os_error).filter(files::is_shortage)
    }
}

impl From<BuildError> for io::Error {
    fn from(error: BuildError) -> Self {
        error.shortage().unwrap_or_else(|| Self::other(error))
    }
}

/// Names the step that a result comes from, in words that follow "cannot".
pub(super) trait Step<T> {
    fn step(self, step: impl Display) -> Result<T, BuildError>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T, BuildError> {
        self.map_err(|error| {
            let error = error.into();
            BuildError { step: step.to_string(), cause: error.to_string(), errno: error.raw_os_error() }
        })
    }
}
