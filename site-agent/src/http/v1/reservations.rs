//! Routes that make, list and cancel reservations.

use api::{JobRef, NewReservation, Reservation, Reservations};
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::body::JsonBody;
use crate::http::params::JobIdParam;
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller};

/// Reserve cores
///
/// The answer comes once every site has its part on disk. A refusal leaves nothing held, and names the earliest start that would fit.
#[utoipa::path(post, path = "/reservations", request_body = NewReservation, responses((status = OK, body = Reservation)))]
pub async fn reserve(
    State(server): ServerState,
    caller: Caller,
    JsonBody(request): JsonBody<NewReservation>,
) -> JsonReply<Reservation> {
    Ok(Json(ops::reservations::reserve(&server.agent, caller, request).await?))
}

/// List reservations
#[utoipa::path(get, path = "/reservations", responses((status = OK, body = Reservations)))]
pub async fn list_reservations(State(server): ServerState, _: Caller) -> JsonReply<Reservations> {
    Ok(Json(ops::reservations::list(&server.agent)))
}

/// Cancel a reservation, at all of its sites
///
/// A site's owner can also cancel another site's that holds cores here.
#[utoipa::path(delete, path = "/reservations/{id}", params(("id" = JobRef, Path)), responses((status = OK, body = Reservation)))]
pub async fn cancel_reservation(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
) -> JsonReply<Reservation> {
    Ok(Json(ops::reservations::cancel(&server.agent, caller, id?.0).await?))
}
