//! Routes about the way in over TCP: tokens, the listener, and who the caller is.

use std::sync::Arc;

use api::{IssuedToken, Listener, Me, NewToken, ProblemKind, RevokeQuery, Scope, Token, Tokens};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use data_encoding::HEXLOWER;
use jiff::{SignedDuration, Timestamp};

use super::ServerState;
use super::body::JsonBody;
use super::caller::Caller;
use super::draft::LONGEST_SPAN;
use super::jobs::QueryParams;
use super::reply::{JsonReply, RequestError, invalid};
use super::tokens::TokenGrant;
use crate::blocking;

const NAME_BYTES: usize = 64;

/// The token that a request came with. There is none on the control socket.
pub type PresentedToken = Option<Extension<Arc<TokenGrant>>>;

/// Who the caller is, and what they may do
#[utoipa::path(get, path = "/me", responses((status = OK, body = Me)))]
pub async fn me(State(server): ServerState, caller: Caller, presented: PresentedToken) -> JsonReply<Me> {
    let token = presented.map(|grant| grant.token.clone());
    let scope = token.as_ref().map_or(Scope::Full, |token| token.scope);
    Ok(Json(Me {
        user: server.agent.trust.user(caller.uid).await.name,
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
    JsonBody(NewToken { name, scope, expires_seconds }): JsonBody<NewToken>,
) -> JsonReply<IssuedToken> {
    let is_name = name.len() <= NAME_BYTES
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if !is_name {
        return Err(invalid(format!(
            "{name:?} cannot name a token: use 1 to {NAME_BYTES} letters, digits, '.', '-' and '_', \
             starting with a letter or digit"
        )));
    }
    if expires_seconds.is_some_and(|seconds| !(1..=LONGEST_SPAN.as_secs()).contains(&seconds)) {
        return Err(invalid("a token lasts from a second to ten years: change --expires, or leave it out"));
    }
    let created = Timestamp::now();
    let asked = expires_seconds.map(|seconds| created + SignedDuration::from_secs(seconds as i64));
    let expires = asked.into_iter().chain(presented.as_ref().and_then(|maker| maker.token.expires)).min();
    let token = Token { name, user: server.agent.trust.user(caller.uid).await.name, scope, created, expires };
    // The prefix lets a scanner for leaked secrets know it.
    let secret = format!("glb_{}", HEXLOWER.encode(&random::<24>()?));
    blocking(move || {
        server.tokens.add(&secret, caller.uid, token.clone(), presented.as_ref().map(|maker| &*maker.0))?;
        tracing::info!("{} made the API token {}, with {scope} scope", token.user, token.name);
        Ok(Json(IssuedToken { secret, token }))
    })
    .await
}

/// List the caller's tokens, or for the site's owner everyone's
#[utoipa::path(get, path = "/tokens", responses((status = OK, body = Tokens)))]
pub async fn list_tokens(State(server): ServerState, caller: Caller) -> JsonReply<Tokens> {
    let visible = server.tokens.valid().into_iter().filter(|grant| caller.may_see(grant.uid));
    let mut tokens: Vec<_> = visible.map(|grant| grant.token.clone()).collect();
    tokens.sort_by(|a, b| (&a.user, &a.name).cmp(&(&b.user, &b.name)));
    Ok(Json(Tokens { tokens }))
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
    let (Path(name), Query(RevokeQuery { user })) = (name?, query?);
    let is_meant = |grant: &Arc<TokenGrant>| match &user {
        Some(user) => grant.token.user == *user && caller.may_see(grant.uid),
        None => grant.uid == caller.uid,
    };
    let grant = server.tokens.stored().into_iter().filter(is_meant).find(|grant| grant.token.name == name);
    let grant = grant.ok_or_else(|| {
        ProblemKind::NotFound.because(format!("there is no token named {name:?}: see `gridlb token list`"))
    })?;
    blocking(move || {
        server.tokens.revoke(&grant)?;
        tracing::info!("{}'s API token {name} was revoked", grant.token.user);
        Ok(Json(grant.token.clone()))
    })
    .await
}

/// Say where the API is served over TCP, opening a loopback port if there is none
#[utoipa::path(post, path = "/listener", responses((status = OK, body = Listener)))]
pub async fn open_listener(State(server): ServerState, _: Caller) -> JsonReply<Listener> {
    let opened = blocking(move || server.listen(None)).await;
    Ok(Json(opened.map_err(|error| ProblemKind::Unavailable.because(error))?))
}

pub fn random<const N: usize>() -> Result<[u8; N], RequestError> {
    let mut bytes = [0; N];
    let filled = ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes);
    filled.map_err(|_| ProblemKind::Unavailable.because("the system gave no random bytes: try again"))?;
    Ok(bytes)
}
