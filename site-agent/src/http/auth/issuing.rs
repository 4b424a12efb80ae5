//! Issues, lists and revokes API tokens on a caller's behalf.

use std::sync::Arc;

use api::{IssuedToken, NewToken, ProblemKind, Token, Tokens};
use data_encoding::HEXLOWER;
use jiff::{SignedDuration, Timestamp};

use crate::agent::Agent;
use crate::blocking;
use crate::http::auth::token_store::{TokenGrant, TokenStore};
use crate::ops::{Caller, LONGEST_SPAN, RequestError, invalid, random};

const NAME_BYTES: usize = 64;

/// Makes a token that acts as the caller. It ends no later than `maker`, the token that asks for it.
pub async fn issue(
    agent: &Agent,
    tokens: Arc<TokenStore>,
    caller: Caller,
    maker: Option<Arc<TokenGrant>>,
    request: NewToken,
) -> Result<IssuedToken, RequestError> {
    let NewToken { name, scope, expires_seconds } = request;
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
    let expires = asked.into_iter().chain(maker.as_ref().and_then(|maker| maker.token.expires)).min();
    let token = Token { name, user: agent.accounts.user(caller.uid).await.name, scope, created, expires };
    // The prefix lets a scanner for leaked secrets know it.
    let secret = format!("glb_{}", HEXLOWER.encode(&random::<24>()?));
    blocking(move || {
        tokens.add(&secret, caller.uid, token.clone(), maker.as_deref())?;
        tracing::info!("{} made the API token {}, with {scope} scope", token.user, token.name);
        Ok(IssuedToken { secret, token })
    })
    .await
}

/// The valid tokens that the caller may see.
pub fn list(tokens: &TokenStore, caller: Caller) -> Tokens {
    let visible = tokens.valid().into_iter().filter(|grant| caller.may_see(grant.uid));
    let mut tokens: Vec<_> = visible.map(|grant| grant.token.clone()).collect();
    tokens.sort_by(|a, b| (&a.user, &a.name).cmp(&(&b.user, &b.name)));
    Tokens { tokens }
}

/// Revokes the token with this name, which is the caller's own unless `user` names its owner.
pub async fn revoke(
    tokens: Arc<TokenStore>,
    caller: Caller,
    name: String,
    user: Option<String>,
) -> Result<Token, RequestError> {
    let is_meant = |grant: &Arc<TokenGrant>| match &user {
        Some(user) => grant.token.user == *user && caller.may_see(grant.uid),
        None => grant.uid == caller.uid,
    };
    let grant = tokens.stored().into_iter().filter(is_meant).find(|grant| grant.token.name == name);
    let grant = grant.ok_or_else(|| {
        ProblemKind::NotFound.because(format!("there is no token named {name:?}: see `gridlb token list`"))
    })?;
    blocking(move || {
        tokens.revoke(&grant)?;
        tracing::info!("{}'s API token {name} was revoked", grant.token.user);
        Ok(grant.token.clone())
    })
    .await
}
