//! Routes about access over TCP: tokens, the listener, and who the caller is.

use api::{IssuedToken, Listener, Me, NewToken, ProblemKind, RevokeQuery, Scope, Token, Tokens};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};

use crate::blocking;
use crate::http::ServerState;
use crate::http::auth::issuing;
use crate::http::body::JsonBody;
use crate::http::params::{PresentedToken, QueryParams};
use crate::http::reply::JsonReply;
use crate::ops::Caller;

/// Who the caller is, and what they may do
#[utoipa::path(get, path = "/me", responses((status = OK, body = Me)))]
pub async fn me(State(server): ServerState, caller: Caller, presented: PresentedToken) -> JsonReply<Me> {
    let token = presented.map(|grant| grant.token.clone());
    let scope = token.as_ref().map_or(Scope::Full, |token| token.scope);
    Ok(Json(Me {
        user: server.agent.accounts.user(caller.uid).await.name,
        owner: caller.is_owner,
        scope,
        token,
    }))
}

/// Make a token that acts as the caller
#[utoipa::path(post, path = "/tokens", request_body = NewToken, responses((status = OK, body = IssuedToken)))]
pub async fn create_token(
    State(server): ServerState,
    caller: Caller,
    presented: PresentedToken,
    JsonBody(request): JsonBody<NewToken>,
) -> JsonReply<IssuedToken> {
    let maker = presented.map(|token| token.0);
    Ok(Json(issuing::issue(&server.agent, server.tokens.clone(), caller, maker, request).await?))
}

/// List the caller's tokens, or for the site's owner everyone's
#[utoipa::path(get, path = "/tokens", responses((status = OK, body = Tokens)))]
pub async fn list_tokens(State(server): ServerState, caller: Caller) -> JsonReply<Tokens> {
    Ok(Json(issuing::list(&server.tokens, caller)))
}

/// Revoke a token and those that it made, and end their connections
#[utoipa::path(
    delete,
    path = "/tokens/{name}",
    params(("name" = String, Path), RevokeQuery),
    responses((status = OK, body = Token)),
)]
pub async fn revoke_token(
    State(server): ServerState,
    caller: Caller,
    name: Result<Path<String>, PathRejection>,
    query: QueryParams<RevokeQuery>,
) -> JsonReply<Token> {
    Ok(Json(issuing::revoke(server.tokens.clone(), caller, name?.0, query?.0.user).await?))
}

/// Say where the API is served over TCP, opening a loopback port if there is none
#[utoipa::path(post, path = "/listener", responses((status = OK, body = Listener)))]
pub async fn open_listener(State(server): ServerState, _: Caller) -> JsonReply<Listener> {
    let opened = blocking(move || server.listen(None)).await;
    Ok(Json(opened.map_err(|error| ProblemKind::Unavailable.because(error))?))
}
