//! Routes about the grid's recent past.

use api::{Activity, ActivityQuery, Flows, FlowsQuery};
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::params::QueryParams;
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller};

/// Each site's load over time, and the elections and failures that this site has seen
#[utoipa::path(get, path = "/activity", params(ActivityQuery), responses((status = OK, body = Activity)))]
pub async fn activity(
    State(server): ServerState,
    _: Caller,
    query: QueryParams<ActivityQuery>,
) -> JsonReply<Activity> {
    Ok(Json(ops::activity::activity(&server.agent, query?.0)))
}

/// Count the tasks that moved between any two sites
///
/// The master asks every site, so this takes up to four seconds if one does not answer.
#[utoipa::path(get, path = "/flows", params(FlowsQuery), responses((status = OK, body = Flows)))]
pub async fn flows(
    State(server): ServerState,
    _: Caller,
    query: QueryParams<FlowsQuery>,
) -> JsonReply<Flows> {
    Ok(Json(ops::activity::flows(&server.agent, query?.0).await))
}
