//! Routes that cancel, hold, reorder and prune jobs.

use api::{Adjustment, Change, ChangeResult, Changes, JobChangeResult, Prune, Pruned};
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::body::JsonBody;
use crate::http::params::JobIdParam;
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller};

/// Stop a job or a task, whether it waits or runs
#[utoipa::path(
    post,
    path = "/jobs/{id}/cancel",
    params(("id" = api::JobRef, Path)),
    responses((status = OK, body = JobChangeResult)),
)]
pub async fn cancel(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
) -> JsonReply<JobChangeResult> {
    Ok(Json(ops::job_control::change_one(&server.agent, caller, id?.0, Change::Cancel).await?))
}

/// Hold or release a job, or change its priority
#[utoipa::path(
    patch,
    path = "/jobs/{id}",
    params(("id" = api::JobRef, Path)),
    request_body = Adjustment,
    responses((status = OK, body = JobChangeResult)),
)]
pub async fn adjust(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    JsonBody(adjustment): JsonBody<Adjustment>,
) -> JsonReply<JobChangeResult> {
    Ok(Json(ops::job_control::change_one(&server.agent, caller, id?.0, Change::Adjust(adjustment)).await?))
}

/// Cancel or adjust many jobs, with one write to disk
#[utoipa::path(
    post,
    path = "/changes",
    request_body = Changes,
    responses((status = OK, body = Vec<ChangeResult>)),
)]
pub async fn change_many(
    State(server): ServerState,
    caller: Caller,
    JsonBody(Changes { ids, change }): JsonBody<Changes>,
) -> JsonReply<Vec<ChangeResult>> {
    Ok(Json(ops::job_control::change_many(&server.agent, caller, ids, change).await?))
}

/// Delete ended jobs from the site's history
#[utoipa::path(post, path = "/prune", request_body = Prune, responses((status = OK, body = Pruned)))]
pub async fn prune(
    State(server): ServerState,
    caller: Caller,
    JsonBody(Prune { older_than_seconds }): JsonBody<Prune>,
) -> JsonReply<Pruned> {
    Ok(Json(ops::job_control::prune(&server.agent, caller, older_than_seconds).await?))
}
