//! The one form that errors take.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub kind: ProblemKind,
    /// The cause and the next step.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    Invalid,
    /// Over TCP, the token is missing or not valid.
    Unauthorized,
    Forbidden,
    NotFound,
    WrongMethod,
    /// A name is taken, or the job has yet to end.
    Conflict,
    /// A retry must say which files to run with, as the job's have changed.
    FilesChanged,
    TooLarge,
    /// The site cannot do this now, but may later.
    Unavailable,
}

impl ProblemKind {
    pub fn because(self, message: impl ToString) -> Problem {
        Problem { kind: self, message: message.to_string() }
    }
}
