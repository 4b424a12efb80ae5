//! Turns every kind of failure into a [`Problem`].

use api::{Problem, ProblemKind};
use axum::Json;
use axum::extract::rejection::{JsonRejection, PathRejection, QueryRejection};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use scheduler::{MembershipError, SubmitError};

use crate::agent::DiskFull;
use crate::store::StoreError;

pub struct Failure(pub Problem);

pub type Reply<T> = Result<Json<T>, Failure>;

pub fn invalid(message: impl ToString) -> Failure {
    Failure(ProblemKind::Invalid.because(message))
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.kind {
            ProblemKind::Invalid => StatusCode::BAD_REQUEST,
            ProblemKind::Forbidden => StatusCode::FORBIDDEN,
            ProblemKind::NotFound => StatusCode::NOT_FOUND,
            ProblemKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        // A caller that tries again must be counted again, and a refused body may be unread.
        (status, [(header::CONNECTION, "close")], Json(self.0)).into_response()
    }
}

macro_rules! failures {
    ($($error:ty => $kind:ident),* $(,)?) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                Self(ProblemKind::$kind.because(error))
            }
        }
    )*};
}

failures! {
    JsonRejection => Invalid,
    PathRejection => Invalid,
    QueryRejection => Invalid,
    common::BadJob => Invalid,
    common::BadIndices => Invalid,
    SubmitError => Invalid,
    MembershipError => Forbidden,
    DiskFull => Unavailable,
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self(ProblemKind::Unavailable.because(format!("cannot read the store: {error}: see the agent's log")))
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}
