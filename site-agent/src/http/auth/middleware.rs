//! The layer in front of every route with data. It finds out who calls, and holds a token to its scope and its life.

use std::io;
use std::sync::Arc;

use api::{ProblemKind, Scope};
use axum::body::{Body, HttpBody};
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::future::OptionFuture;
use futures_util::stream::{self, TryStreamExt};

use crate::http::ServerState;
use crate::http::auth::token_store::{TokenError, TokenGrant};
use crate::http::server::connection_limit::ConnectionPermit;
use crate::http::server::tcp_connections::TcpConnection;
use crate::ops::{Caller, RequestError};

/// Finds the caller, by the kernel's word on the control socket and by a token over TCP, and then runs the route.
pub async fn authenticate(
    State(server): ServerState,
    mut request: Request,
    next: Next,
) -> Result<Response, RequestError> {
    if let Some(ConnectInfo(peer)) = request.extensions().get::<ConnectInfo<ConnectionPermit>>() {
        let caller = Caller::of(peer.uid, peer.exceeded_share)?;
        request.extensions_mut().insert(caller);
        return Ok(next.run(request).await);
    }
    let grant = server.tokens.find(secret(&request)?).ok_or(TokenError::NotValid)?;
    // An account can be deleted, and its uid given to someone else.
    if crate::users::is_root() && server.agent.accounts.user(grant.uid).await.name != grant.token.user {
        let message = "the account that made this token is gone or renamed: make a new one with `gridlb token create NAME`";
        return Err(ProblemKind::Unauthorized.because(message).into());
    }
    let connection = request.extensions().get::<Arc<TcpConnection>>().cloned();
    let caller =
        Caller::of(grant.uid, connection.as_ref().and_then(|connection| connection.authenticate(&grant)))?;
    let _acting = OptionFuture::from(connection.as_ref().map(|connection| connection.handling.lock())).await;
    let only_reads = request.method().is_safe();
    if !only_reads && grant.token.scope == Scope::Read {
        let message = "this token can only read: make one with `gridlb token create --scope full NAME`";
        return Err(ProblemKind::Forbidden.because(message).into());
    }
    request.extensions_mut().insert(caller);
    request.extensions_mut().insert(grant.clone());
    // A change that has begun is finished, even if it revokes this very token.
    let mut response = while_token_valid(only_reads.then(|| grant.clone()), next.run(request)).await?;
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response
        .map(|body| if body.size_hint().exact().is_some() { body } else { end_with_token(body, grant) }))
}

/// Gives up on `work` as soon as the token ends, if there is one.
pub async fn while_token_valid<T>(
    grant: Option<Arc<TokenGrant>>,
    work: impl Future<Output = T>,
) -> Result<T, RequestError> {
    tokio::select! {
        biased;
        Some(()) = OptionFuture::from(grant.map(TokenGrant::ended)) => Err(TokenError::NotValid.into()),
        done = work => Ok(done),
    }
}

fn secret(request: &Request) -> Result<&str, RequestError> {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match given.and_then(|value| value.split_once(' ')) {
        Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => Ok(secret.trim()),
        _ => Err(ProblemKind::Unauthorized
            .because("this needs `Authorization: Bearer TOKEN`: make a token with `gridlb token create NAME`")
            .into()),
    }
}

/// Breaks the stream off when the token ends, so that a part of a log cannot pass for the whole.
fn end_with_token(body: Body, grant: Arc<TokenGrant>) -> Body {
    let start = (body.into_data_stream(), Box::pin(grant.ended()));
    Body::from_stream(stream::try_unfold(start, async |(mut pieces, mut ended)| {
        tokio::select! {
            biased;
            () = &mut ended => Err(io::Error::other("the token is no longer valid")),
            piece = pieces.try_next() => Ok(piece.map_err(io::Error::other)?.map(|piece| (piece, (pieces, ended)))),
        }
    }))
}
