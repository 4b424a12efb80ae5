//! The route that explains a job.

use api::Explanation;
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::params::JobIdParam;
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller};

/// Why a job waits, moved or failed
#[utoipa::path(
    get,
    path = "/jobs/{id}/explain",
    params(("id" = api::JobRef, Path)),
    responses((status = OK, body = Explanation)),
)]
pub async fn explain(State(server): ServerState, caller: Caller, id: JobIdParam) -> JsonReply<Explanation> {
    Ok(Json(ops::explain::explain(&server.agent, caller, id?.0).await?))
}
