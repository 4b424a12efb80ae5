//! The route that streams a task's output.

use api::LogQuery;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};

use crate::http::ServerState;
use crate::http::params::{JobIdParam, QueryParams};
use crate::http::reply::octet_stream;
use crate::ops::{self, Caller, RequestError};

/// Stream a task's output
#[utoipa::path(
    get,
    path = "/jobs/{id}/logs",
    params(("id" = api::JobRef, Path), LogQuery),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn logs(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<LogQuery>,
) -> Result<Response, RequestError> {
    let log =
        ops::logs::open(server.agent.clone(), server.log_limits.clone(), caller, id?.0, query?.0).await?;
    let skipped = [("gridlb-offset", log.offset().to_string())];
    Ok((skipped, octet_stream(Body::from_stream(log.into_stream()))).into_response())
}
