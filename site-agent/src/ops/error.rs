//! The error of every operation, and its conversions from the errors of the layers below.

use api::{Problem, ProblemKind};
use scheduler::sharing::BadQueue;
use scheduler::{BadReservation, MembershipError, SubmitError};

use crate::core::DiskFull;
use crate::inputs::StoreInputsError;
use crate::ops::describe::advice::WithAdvice;
use crate::store::StoreError;

/// Why a request was refused or failed, in the form in which the user gets it.
pub struct RequestError(pub Problem);

/// The refusal of a request that is wrong in itself.
pub fn invalid(message: impl ToString) -> RequestError {
    RequestError(ProblemKind::Invalid.because(message))
}

macro_rules! from_errors {
    ($wording:ident: $($error:ty => $kind:ident),* $(,)?) => {$(
        impl From<$error> for RequestError {
            fn from(error: $error) -> Self {
                Self(ProblemKind::$kind.because(error.$wording()))
            }
        }
    )*};
}

from_errors! {
    with_advice:
    common::BadJob => Invalid,
    files::BadOutputs => Invalid,
    BadQueue => Invalid,
    BadReservation => Invalid,
    StoreInputsError => Invalid,
    SubmitError => Invalid,
    MembershipError => Forbidden,
}

from_errors! {
    to_string:
    common::BadIndices => Invalid,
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
