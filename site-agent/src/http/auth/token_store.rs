//! API tokens. Only their hashes are kept, in one file that each change replaces whole.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io, ptr};

use api::ProblemKind;
use common::limits;
use data_encoding::HEXLOWER;
use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::lock;
use crate::ops::RequestError;

/// What one token allows.
#[derive(Serialize, Deserialize)]
pub struct TokenGrant {
    pub uid: u32,
    pub token: api::Token,
    /// The hash of the token that made it, with which it ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    maker: Option<String>,
    #[serde(skip)]
    revoked: CancellationToken,
}

/// Grants by the hash of their secret. That is random and long, so the time that a look-up takes gives nothing
/// away.
type GrantsByHash = HashMap<String, Arc<TokenGrant>>;

/// The site's API tokens, in memory and in their file.
pub struct TokenStore {
    path: PathBuf,
    grants: Mutex<GrantsByHash>,
    /// Held across a write, which look-ups must not wait for.
    writing: Mutex<()>,
}

/// Why a token cannot be used, made or revoked.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("you have a token named {0} already: choose another name, or revoke that one")]
    Taken(String),
    #[error("a user has at most {} tokens: revoke some", limits::TOKENS)]
    TooMany,
    #[error("cannot read the API's tokens in {0}: {1}: restore that file, or delete it to revoke them all")]
    Unreadable(PathBuf, io::Error),
    #[error("cannot save the tokens, so nothing has changed: {0}: free some space, and try again")]
    Unsaved(io::Error),
    #[error(
        "the token is revoked, but only until the agent restarts, as that cannot be saved: {0}: \
         free some space, and revoke it again"
    )]
    StillStored(io::Error),
    #[error("this token is unknown, revoked or expired: make a new one with `gridlb token create NAME`")]
    NotValid,
}

impl TokenGrant {
    pub fn is_valid(&self) -> bool {
        !self.revoked.is_cancelled() && !self.has_expired()
    }

    fn has_expired(&self) -> bool {
        self.token.expires.is_some_and(|expires| Timestamp::now() >= expires)
    }

    /// Returns once the token has been revoked, or has expired.
    pub async fn ended(self: Arc<Self>) {
        let Some(expires) = self.token.expires else { return self.revoked.cancelled().await };
        while self.is_valid() {
            let left = Timestamp::now().duration_until(expires).unsigned_abs();
            let _ = tokio::time::timeout(left, self.revoked.cancelled()).await;
        }
    }
}

impl TokenStore {
    pub fn load(dir: &Path) -> Result<Self, TokenError> {
        let path = dir.join("tokens");
        let grants = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(GrantsByHash::new()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        let grants = grants.map_err(|error| TokenError::Unreadable(path.clone(), error))?;
        Ok(Self { path, grants: grants.into(), writing: Mutex::default() })
    }

    pub fn find(&self, secret: &str) -> Option<Arc<TokenGrant>> {
        lock(&self.grants).get(&hash(secret)).filter(|grant| grant.is_valid()).cloned()
    }

    pub fn valid(&self) -> Vec<Arc<TokenGrant>> {
        lock(&self.grants).values().filter(|grant| grant.is_valid()).cloned().collect()
    }

    /// The tokens that a restart would find valid, which include any whose revocation could not be saved.
    pub fn stored(&self) -> Vec<Arc<TokenGrant>> {
        lock(&self.grants).values().filter(|grant| !grant.has_expired()).cloned().collect()
    }

    /// Adds a token, and blocks until it is on disk. `maker` is the token that asks for it.
    pub fn add(
        &self,
        secret: &str,
        uid: u32,
        token: api::Token,
        maker: Option<&TokenGrant>,
    ) -> Result<(), TokenError> {
        self.rewrite(|grants| {
            let hash_of =
                |maker: &TokenGrant| grants.iter().find(|(_, grant)| ptr::eq(Arc::as_ptr(grant), maker));
            let maker = maker.map(|maker| hash_of(maker).ok_or(TokenError::NotValid)).transpose()?;
            let own = || grants.values().filter(|grant| grant.uid == uid);
            if own().any(|grant| grant.token.name == token.name) {
                return Err(TokenError::Taken(token.name));
            } else if own().count() >= limits::TOKENS {
                return Err(TokenError::TooMany);
            }
            let maker = maker.map(|(hash, _)| hash.clone());
            let new = TokenGrant { uid, token, maker, revoked: CancellationToken::new() };
            grants.insert(hash(secret), new.into());
            Ok(())
        })
    }

    /// Also ends the tokens that it made, and theirs. Takes effect even if the disk is full, and blocks until it is saved.
    pub fn revoke(&self, gone: &TokenGrant) -> Result<(), TokenError> {
        gone.revoked.cancel();
        self.rewrite(|_| Ok(())).map_err(|error| match error {
            TokenError::Unsaved(cause) => TokenError::StillStored(cause),
            other => other,
        })
    }

    fn rewrite(
        &self,
        change: impl FnOnce(&mut GrantsByHash) -> Result<(), TokenError>,
    ) -> Result<(), TokenError> {
        let _turn = lock(&self.writing);
        let mut grants = lock(&self.grants).clone();
        drop_ended(&mut grants);
        change(&mut grants)?;
        let saved = serde_json::to_vec(&grants)
            .map_err(Into::into)
            .and_then(|json| files::write_atomically(&self.path, &json));
        saved.map_err(TokenError::Unsaved)?;
        *lock(&self.grants) = grants;
        Ok(())
    }
}

/// Takes out those that are no longer valid, and revokes and takes out all that descend from them.
fn drop_ended(grants: &mut GrantsByHash) {
    while grants.extract_if(|_, grant| !grant.is_valid()).count() > 0 {
        let is_orphan =
            |grant: &&Arc<TokenGrant>| grant.maker.as_ref().is_some_and(|maker| !grants.contains_key(maker));
        for orphan in grants.values().filter(is_orphan) {
            orphan.revoked.cancel();
        }
    }
}

fn hash(secret: &str) -> String {
    HEXLOWER.encode(digest(&SHA256, secret.as_bytes()).as_ref())
}

impl From<TokenError> for RequestError {
    fn from(error: TokenError) -> Self {
        let kind = match error {
            TokenError::Taken(_) => ProblemKind::Conflict,
            TokenError::NotValid => ProblemKind::Unauthorized,
            TokenError::TooMany => ProblemKind::Invalid,
            TokenError::Unreadable(..) | TokenError::Unsaved(_) | TokenError::StillStored(_) => {
                ProblemKind::Unavailable
            }
        };
        Self(kind.because(error))
    }
}
