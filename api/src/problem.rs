//! The form that every error of the API takes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The body of every answer whose status is not 200.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub kind: ProblemKind,
    /// What went wrong, and what to do next.
    pub message: String,
}

/// The kind of error, for programs to act on.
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
    /// The job's files have changed, so a retry must say which to run with.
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
