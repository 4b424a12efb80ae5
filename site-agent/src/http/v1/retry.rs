//! The route that retries a job.

use api::{JobRef, Retried, RetryQuery};
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::params::{JobIdParam, QueryParams};
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller};

/// Give a new attempt to the tasks that did not succeed
///
/// If the job's script, inputs or lines have changed on the site's disk, it is refused until `files` says which to use.
/// A refusal changes nothing.
#[utoipa::path(
    post,
    path = "/jobs/{id}/retry",
    params(("id" = JobRef, Path), RetryQuery),
    responses((status = OK, body = Retried)),
)]
pub async fn retry(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<RetryQuery>,
) -> JsonReply<Retried> {
    Ok(Json(ops::retry::retry(&server.agent, caller, id?.0, query?.files).await?))
}
