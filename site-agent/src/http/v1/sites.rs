//! Routes about the grid: status, invitations, and draining or removing a site.

use api::{Invitation, NewInvitation, Queues, SiteAction, SiteActionQuery, SiteStatus, Sites, Status};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use common::SiteName;

use crate::http::ServerState;
use crate::http::body::JsonBody;
use crate::http::params::QueryParams;
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller};

/// The grid as this site sees it
#[utoipa::path(get, path = "/status", responses((status = OK, body = Status)))]
pub async fn status(State(server): ServerState, _: Caller) -> JsonReply<Status> {
    Ok(Json(ops::status::report(&server.agent)))
}

/// List the grid's sites
#[utoipa::path(get, path = "/sites", responses((status = OK, body = Sites)))]
pub async fn list_sites(State(server): ServerState, _: Caller) -> JsonReply<Sites> {
    Ok(Json(Sites { sites: ops::status::report(&server.agent).sites }))
}

/// List this site's queues, if it has any
#[utoipa::path(get, path = "/queues", responses((status = OK, body = Queues)))]
pub async fn list_queues(State(server): ServerState, _: Caller) -> JsonReply<Queues> {
    Ok(Json(ops::status::queues(&server.agent)))
}

/// One site
#[utoipa::path(
    get,
    path = "/sites/{name}",
    params(("name" = SiteName, Path)),
    responses((status = OK, body = SiteStatus)),
)]
pub async fn show_site(
    State(server): ServerState,
    _: Caller,
    name: Result<Path<SiteName>, PathRejection>,
) -> JsonReply<SiteStatus> {
    Ok(Json(ops::status::one_site(&server.agent, name?.0)?))
}

/// Make an invitation, with which other machines join the grid
#[utoipa::path(
    post,
    path = "/invitations",
    request_body = NewInvitation,
    responses((status = OK, body = Invitation)),
)]
pub async fn invite(
    State(server): ServerState,
    caller: Caller,
    JsonBody(request): JsonBody<NewInvitation>,
) -> JsonReply<Invitation> {
    Ok(Json(ops::sites::invite(&server.agent, caller, request).await?))
}

/// Drain, resume or remove a site
#[utoipa::path(
    post,
    path = "/sites/{name}/{action}",
    params(("name" = SiteName, Path), ("action" = SiteAction, Path), SiteActionQuery),
    responses((status = OK, body = Status)),
)]
pub async fn change_site(
    State(server): ServerState,
    caller: Caller,
    path: Result<Path<(SiteName, SiteAction)>, PathRejection>,
    query: QueryParams<SiteActionQuery>,
) -> JsonReply<Status> {
    let Path((name, action)) = path?;
    Ok(Json(ops::sites::change(&server.agent, caller, name, action, query?.now).await?))
}
