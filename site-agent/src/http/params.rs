//! What handlers take from a request's path, query and credentials.

use std::sync::Arc;

use api::{JobRef, ProblemKind};
use axum::Extension;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;

use crate::http::auth::token_store::TokenGrant;
use crate::ops::{Caller, RequestError};

/// The job id in a route's path. The handler turns a rejection into the API's own form of error.
pub type JobIdParam = Result<Path<JobRef>, PathRejection>;

/// A route's query string, or why it could not be parsed.
pub type QueryParams<T> = Result<Query<T>, QueryRejection>;

/// The token that a request came with. There is none on the control socket.
pub type PresentedToken = Option<Extension<Arc<TokenGrant>>>;

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = RequestError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, RequestError> {
        let missing =
            || ProblemKind::Forbidden.because("this route does not know its caller: report this as a bug");
        Ok(parts.extensions.get().copied().ok_or_else(missing)?)
    }
}
