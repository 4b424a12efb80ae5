//! A job's standard input, as its owner sends it.

use std::convert::Infallible;
use std::sync::Arc;

use api::{JobRef, ProblemKind, StdinQuery, StdinReceipt};
use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::response::Response;
use bytes::Bytes;
use common::limits;
use futures_util::{StreamExt, stream};

use super::caller::Caller;
use super::jobs::{JobIdParam, QueryParams};
use super::reply::{JsonReply, RequestError, bytes, invalid};
use super::{ServerState, body};
use crate::agent::{Agent, DiskFull};
use crate::stdin::{Refusal, Spool};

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
    let (agent, id, Query(StdinQuery { offset, end })) = (&server.agent, id?.0, query?);
    let Some(spool) = spool(agent, caller, &id).await? else {
        return Ok(Json(StdinReceipt { received: 0, open: false }));
    };
    let _sender = spool.hold();
    let most = limits::STDIN_REQUEST_BYTES;
    let refusal = || format!("a request has at most {} MiB of input: send it in parts", most >> 20);
    let bytes = body::read(body, most, refusal).await?;
    if agent.lacks_room() {
        return Err(DiskFull.into());
    }
    spool.append(offset, bytes, end).await.map(Json).map_err(|refusal| match refusal {
        Refusal::Gap(length) => {
            let message =
                format!("the site has only {length} bytes of the input of {id}: send it from there");
            ProblemKind::Conflict.because(message).into()
        }
        Refusal::Unwritten(error) => unstored(&error),
    })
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
    let Some(spool) = spool(&server.agent, caller, &id?.0).await? else { return Ok(bytes(Body::empty())) };
    let sender = spool.hold();
    let held = async move {
        let _sender = sender;
        spool.until_shut().await;
    };
    let nothing = stream::once(held).filter_map(async |()| None::<Result<Bytes, Infallible>>);
    Ok(bytes(Body::from_stream(nothing)))
}

/// `None` if the job has ended.
async fn spool(agent: &Arc<Agent>, caller: Caller, id: &JobRef) -> Result<Option<Arc<Spool>>, RequestError> {
    let spec = caller.find(agent, id).await?.job.spec.clone();
    if spec.user.uid != caller.uid {
        let message = format!("{id} is another user's job: only they may send its standard input");
        return Err(ProblemKind::Forbidden.because(message).into());
    }
    if !spec.stdin {
        return Err(invalid(format!("{id} has no standard input: submit it again, with `stdin` set")));
    }
    agent.spool(&spec).await.map_err(|error| unstored(&error))
}

fn unstored(error: &std::io::Error) -> RequestError {
    let message = format!("cannot store the job's standard input: {error}: free some space at the site");
    ProblemKind::Unavailable.because(message).into()
}
