//! The route that queues a job.

use api::{NewJob, Submitted};
use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use common::limits;

use crate::blocking;
use crate::http::auth::middleware::while_token_valid;
use crate::http::body::{self, SMALL_BODY_BYTES};
use crate::http::params::PresentedToken;
use crate::http::reply::JsonReply;
use crate::http::{ApiServer, ServerState};
use crate::ops::{self, Caller, RequestError};

/// Queue a job
///
/// The answer comes once the job is on disk.
#[utoipa::path(post, path = "/jobs", request_body = NewJob, responses((status = OK, body = Submitted)))]
pub async fn submit(
    State(server): ServerState,
    caller: Caller,
    presented: PresentedToken,
    body: Body,
) -> JsonReply<Submitted> {
    let arrival = async { Ok::<_, RequestError>(server.submissions.begin(read(&server, body).await?).await) };
    let submission = while_token_valid(presented.map(|token| token.0), arrival).await??;
    Ok(Json(ops::submit::submit(&server.agent, caller, submission).await?))
}

async fn read(server: &ApiServer, body: Body) -> Result<NewJob, RequestError> {
    let is_small = body.size_hint().upper().is_some_and(|bytes| bytes <= SMALL_BODY_BYTES as u64);
    let _turn = if is_small { None } else { server.large_bodies.acquire().await.ok() };
    let refusal = || {
        format!("a request has at most {} MiB: keep data in files of their own", limits::REQUEST_BYTES >> 20)
    };
    let bytes = body::read(body, limits::REQUEST_BYTES, refusal).await?;
    let parse = move || body::parse(&bytes);
    if is_small { parse() } else { blocking(parse).await }
}
