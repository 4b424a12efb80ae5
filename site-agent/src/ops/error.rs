//! The error of every operation, and its conversions from the errors of the layers below.

use api::{Problem, ProblemKind};
use scheduler::{MembershipError, SubmitError};

use crate::core::DiskFull;
use crate::store::StoreError;

/// Why a request was refused or failed, in the form in which the user gets it.
pub struct RequestError(pub Problem);

/// The refusal of a request that is wrong in itself.
pub fn invalid(message: impl ToString) -> RequestError {
    RequestError(ProblemKind::Invalid.because(message))
}

macro_rules! from_errors {
    ($($error:ty => $kind:ident),* $(,)?) => {$(
        impl From<$error> for RequestError {
            fn from(error: $error) -> Self {
                Self(ProblemKind::$kind.because(error))
            }
        }
    )*};
}

from_errors! {
    common::BadJob => Invalid,
    common::BadIndices => Invalid,
    SubmitError => Invalid,
    MembershipError => Forbidden,
    DiskFull => Unavailable,
}

impl From<StoreError> for RequestError {
    fn from(error: StoreError) -> Self {
        Self(ProblemKind::Unavailable.because(format!("cannot read the store: {error}: see the agent's log")))
    }
}

impl From<Problem> for RequestError {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}
