//! What every route with data is behind. It finds out who calls, and holds a token to its scope and its life.

use std::io;
use std::sync::Arc;

use api::{ProblemKind, Scope};
use axum::body::{Body, HttpBody};
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::stream::{self, TryStreamExt};

use super::Shared;
use super::caller::Caller;
use super::listener::Peer;
use super::reply::Failure;
use super::tcp::Visitor;
use super::tokens::Grant;

pub async fn gate(State(server): Shared, mut request: Request, next: Next) -> Result<Response, Failure> {
    if let Some(ConnectInfo(peer)) = request.extensions().get::<ConnectInfo<Peer>>() {
        let caller = Caller::of(peer.uid, peer.past)?;
        request.extensions_mut().insert(caller);
        return Ok(next.run(request).await);
    }
    let grant = server.tokens.find(secret(&request)?).ok_or_else(not_valid)?;
    let visitor = request.extensions().get::<Arc<Visitor>>();
    let caller = Caller::of(grant.uid, visitor.and_then(|visitor| visitor.seat(grant.uid)))?;
    let only_reads = request.method().is_safe();
    if !only_reads && grant.token.scope == Scope::Read {
        let message = "this token can only read: make one with `gridlb token create --scope full NAME`";
        return Err(ProblemKind::Forbidden.because(message).into());
    }
    request.extensions_mut().insert(caller);
    request.extensions_mut().insert(grant.clone());
    // A change that has begun is finished, even if it revokes this very token.
    let mut response = tokio::select! {
        biased;
        () = grant.clone().ended(), if only_reads => return Err(not_valid()),
        response = next.run(request) => response,
    };
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response.map(|body| if body.size_hint().exact().is_some() { body } else { while_valid(body, grant) }))
}

fn secret(request: &Request) -> Result<&str, Failure> {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match given.and_then(|value| value.split_once(' ')) {
        Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => Ok(secret.trim()),
        _ => Err(ProblemKind::Unauthorized
            .because("this needs `Authorization: Bearer TOKEN`: make a token with `gridlb token create NAME`")
            .into()),
    }
}

fn not_valid() -> Failure {
    let message = "this token is unknown, revoked or expired: make a new one with `gridlb token create NAME`";
    ProblemKind::Unauthorized.because(message).into()
}

/// Breaks the stream off when the token ends, so that a part of a log cannot pass for the whole.
fn while_valid(body: Body, grant: Arc<Grant>) -> Body {
    let start = (body.into_data_stream(), Box::pin(grant.ended()));
    Body::from_stream(stream::try_unfold(start, async |(mut pieces, mut ended)| {
        tokio::select! {
            biased;
            () = &mut ended => Err(io::Error::other("the token is no longer valid")),
            piece = pieces.try_next() => Ok(piece.map_err(io::Error::other)?.map(|piece| (piece, (pieces, ended)))),
        }
    }))
}
