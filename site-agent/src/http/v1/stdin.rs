//! Routes that send a job's standard input.

use std::convert::Infallible;

use api::{JobRef, StdinQuery, StdinReceipt};
use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::response::Response;
use bytes::Bytes;
use common::limits;
use futures_util::{StreamExt, stream};

use crate::http::params::{JobIdParam, QueryParams};
use crate::http::reply::{JsonReply, octet_stream};
use crate::http::{ServerState, body};
use crate::ops::{self, Caller, RequestError};

/// Add to the standard input of a job that was submitted with `stdin`
///
/// A request can safely be repeated. While the job is far behind, the answer takes some seconds and the bytes are
/// not taken: send them again. An input that gets no request for 10 seconds counts as cut off, unless it is held.
#[utoipa::path(
    post,
    path = "/jobs/{id}/stdin",
    params(("id" = JobRef, Path), StdinQuery),
    request_body(content_type = "application/octet-stream"),
    responses((status = OK, body = StdinReceipt)),
)]
pub async fn send_stdin(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<StdinQuery>,
    body: Body,
) -> JsonReply<StdinReceipt> {
    let (id, Query(query)) = (id?.0, query?);
    let most = limits::STDIN_REQUEST_BYTES;
    let refusal = || format!("a request has at most {} MiB of input: send it in parts", most >> 20);
    Ok(Json(ops::stdin::append(&server.agent, caller, id, query, body::read(body, most, refusal)).await?))
}

/// Say that more standard input may come, for as long as this request is open
///
/// The answer is empty, and ends when the input or the job does.
#[utoipa::path(
    post,
    path = "/jobs/{id}/stdin/hold",
    params(("id" = JobRef, Path)),
    responses((status = OK, content_type = "application/octet-stream")),
)]
pub async fn hold_stdin(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
) -> Result<Response, RequestError> {
    let Some(held) = ops::stdin::hold_open(&server.agent, caller, &id?.0).await? else {
        return Ok(octet_stream(Body::empty()));
    };
    let nothing = stream::once(held).filter_map(async |()| None::<Result<Bytes, Infallible>>);
    Ok(octet_stream(Body::from_stream(nothing)))
}
