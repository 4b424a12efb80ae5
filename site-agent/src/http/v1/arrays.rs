//! Routes over all of a job's tasks.

use api::{Outputs, OutputsQuery, TasksSummary};
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::params::{JobIdParam, QueryParams};
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller};

/// All of a job's tasks, summed up
#[utoipa::path(
    get,
    path = "/jobs/{id}/overview",
    params(("id" = api::JobRef, Path)),
    responses((status = OK, body = TasksSummary)),
)]
pub async fn overview(State(server): ServerState, caller: Caller, id: JobIdParam) -> JsonReply<TasksSummary> {
    Ok(Json(ops::arrays::overview(&server.agent, caller, id?.0).await?))
}

/// A page of a job's tasks, with what they printed
#[utoipa::path(
    get,
    path = "/jobs/{id}/outputs",
    params(("id" = api::JobRef, Path), OutputsQuery),
    responses((status = OK, body = Outputs)),
)]
pub async fn outputs(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<OutputsQuery>,
) -> JsonReply<Outputs> {
    Ok(Json(ops::arrays::outputs(&server.agent, caller, id?.0, query?.0).await?))
}
