//! Routes that list, show and wait for jobs.

use api::{JobPage, JobQuery, JobRef, JobSummary, JobsQuery, SummariesQuery, SummaryResult, WaitQuery};
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::params::{JobIdParam, QueryParams};
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller, invalid};

/// List the jobs submitted at this site, newest first
#[utoipa::path(get, path = "/jobs", params(JobsQuery), responses((status = OK, body = JobPage)))]
pub async fn list_jobs(
    State(server): ServerState,
    caller: Caller,
    query: QueryParams<JobsQuery>,
) -> JsonReply<JobPage> {
    Ok(Json(ops::jobs::list(&server.agent, caller, query?.0).await?))
}

/// A job, with a page of its tasks
#[utoipa::path(
    get,
    path = "/jobs/{id}",
    params(("id" = api::JobRef, Path), JobQuery),
    responses((status = OK, body = api::Job)),
)]
pub async fn show_job(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<JobQuery>,
) -> JsonReply<api::Job> {
    Ok(Json(ops::jobs::show(&server.agent, caller, id?.0, query?.0).await?))
}

/// Wait until a job has ended
#[utoipa::path(
    get,
    path = "/jobs/{id}/wait",
    params(("id" = api::JobRef, Path), WaitQuery),
    responses((status = OK, body = JobSummary)),
)]
pub async fn wait(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<WaitQuery>,
) -> JsonReply<JobSummary> {
    Ok(Json(ops::jobs::wait(&server.agent, caller, id?.0, query?.timeout_ms).await?))
}

/// The state of many jobs or tasks, in the order of their ids
#[utoipa::path(
    get,
    path = "/summaries",
    params(SummariesQuery),
    responses((status = OK, body = Vec<SummaryResult>)),
)]
pub async fn summaries(
    State(server): ServerState,
    caller: Caller,
    query: QueryParams<SummariesQuery>,
) -> JsonReply<Vec<SummaryResult>> {
    let ids = query?.ids.split(',').map(str::parse).collect::<Result<Vec<JobRef>, _>>().map_err(invalid)?;
    Ok(Json(ops::jobs::summaries(&server.agent, caller, &ids).await?))
}
