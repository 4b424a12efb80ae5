//! Turns the results and errors of operations into HTTP responses.

use api::ProblemKind;
use axum::Json;
use axum::body::Body;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::ops::{RequestError, invalid};

/// What a handler with a JSON answer returns.
pub type JsonReply<T> = Result<Json<T>, RequestError>;

/// An answer with users' bytes, which a browser must never take for a page.
pub fn octet_stream(body: Body) -> Response {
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

impl From<PathRejection> for RequestError {
    fn from(rejection: PathRejection) -> Self {
        invalid(rejection)
    }
}

impl From<QueryRejection> for RequestError {
    fn from(rejection: QueryRejection) -> Self {
        invalid(rejection)
    }
}
