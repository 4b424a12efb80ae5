//! Routes with which the owner lists, ends and clears other sites' tasks.

use api::{EndGuests, GuestChange, GuestChoice, Guests};
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::body::JsonBody;
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller};

/// List other sites' tasks at this site, and their cached files
#[utoipa::path(get, path = "/guests", responses((status = OK, body = Guests)))]
pub async fn list_guests(State(server): ServerState, caller: Caller) -> JsonReply<Guests> {
    Ok(Json(ops::guests::list(&server.agent, caller).await?))
}

/// End other sites' tasks at this site
///
/// It answers once they have stopped, or after 10 seconds.
#[utoipa::path(post, path = "/guests/end", request_body = EndGuests, responses((status = OK, body = GuestChange)))]
pub async fn end_guests(
    State(server): ServerState,
    caller: Caller,
    JsonBody(request): JsonBody<EndGuests>,
) -> JsonReply<GuestChange> {
    Ok(Json(ops::guests::end(&server.agent, caller, request).await?))
}

/// Delete what other sites' ended tasks have stored at this site
///
/// It also deletes those sites' cached inputs that no task here needs.
#[utoipa::path(
    post,
    path = "/guests/clear",
    request_body = GuestChoice,
    responses((status = OK, body = GuestChange)),
)]
pub async fn clear_guests(
    State(server): ServerState,
    caller: Caller,
    JsonBody(choice): JsonBody<GuestChoice>,
) -> JsonReply<GuestChange> {
    Ok(Json(ops::guests::clear(&server.agent, caller, choice).await?))
}
