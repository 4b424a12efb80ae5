//! Turns every kind of failure into a [`Problem`].

use api::{Problem, ProblemKind};
use axum::Json;
use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use scheduler::{MembershipError, SubmitError};

use super::TokenError;
use crate::agent::DiskFull;
use crate::store::StoreError;

pub struct RequestError(pub Problem);

pub type JsonReply<T> = Result<Json<T>, RequestError>;

pub fn invalid(message: impl ToString) -> RequestError {
    RequestError(ProblemKind::Invalid.because(message))
}

/// Users' bytes, which a browser must never take for a page.
pub fn bytes(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "application/octet-stream")], body).into_response()
}

impl IntoResponse for RequestError {
    fn into_response(self) -> Response {
        let status = match self.0.kind {
            ProblemKind::Invalid => StatusCode::BAD_REQUEST,
            ProblemKind::Forbidden => StatusCode::FORBIDDEN,
            ProblemKind::NotFound => StatusCode::NOT_FOUND,
            ProblemKind::Unauthorized => StatusCode::UNAUTHORIZED,
            ProblemKind::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            ProblemKind::Conflict | ProblemKind::FilesChanged => StatusCode::CONFLICT,
            ProblemKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ProblemKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        // A caller that tries again must be counted again, and a refused body may be unread.
        (status, challenge, [(header::CONNECTION, "close")], Json(self.0)).into_response()
    }
}

macro_rules! failures {
    ($($error:ty => $kind:ident),* $(,)?) => {$(
        impl From<$error> for RequestError {
            fn from(error: $error) -> Self {
                Self(ProblemKind::$kind.because(error))
            }
        }
    )*};
}

failures! {
    PathRejection => Invalid,
    QueryRejection => Invalid,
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

impl From<TokenError> for RequestError {
    fn from(error: TokenError) -> Self {
        let kind = match error {
            TokenError::Taken(_) => ProblemKind::Conflict,
            TokenError::NotValid => ProblemKind::Unauthorized,
            TokenError::TooMany => ProblemKind::Invalid,
            TokenError::Unreadable(..) | TokenError::Unsaved(_) | TokenError::StillStored(_) => {
                ProblemKind::Unavailable
            }
        };
        Self(kind.because(error))
    }
}

impl From<Problem> for RequestError {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}
