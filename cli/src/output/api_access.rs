//! Formats API tokens and the API's address as text.

use api::{IssuedToken, Listener, Token, Tokens};
use serde::Serialize;

use super::{CommandOutput, table, text};

/// The result of `gridlb token revoke`.
#[derive(Serialize)]
pub struct RevokedToken(pub Token);

impl CommandOutput for IssuedToken {
    fn lines(&self) -> Vec<String> {
        vec![self.secret.clone()]
    }

    fn hints(&self) -> Vec<String> {
        let Token { scope, expires, .. } = self.token;
        let end = expires.map_or("it is revoked".into(), text::local_time);
        vec![format!(
            "this {scope} token lasts until {end}, and is not shown again: `gridlb api` prints where to use it"
        )]
    }
}

impl CommandOutput for Tokens {
    fn lines(&self) -> Vec<String> {
        let row = |token: &Token| {
            let expires = token.expires.map_or("never".into(), text::local_time);
            [
                token.name.clone(),
                text::escape_controls(&token.user),
                token.scope.to_string(),
                text::local_time(token.created),
                expires,
            ]
        };
        table::render(["NAME", "USER", "SCOPE", "CREATED", "EXPIRES"], self.tokens.iter().map(row))
    }

    fn hints(&self) -> Vec<String> {
        if self.tokens.is_empty() {
            vec!["no tokens: make one with `gridlb token create NAME`".into()]
        } else {
            Vec::new()
        }
    }
}

impl CommandOutput for RevokedToken {
    fn lines(&self) -> Vec<String> {
        vec![format!("revoked {}", self.0.name)]
    }
}

impl CommandOutput for Listener {
    fn lines(&self) -> Vec<String> {
        vec![self.url.clone()]
    }

    fn hints(&self) -> Vec<String> {
        let hint = |hash| format!("its certificate has SHA-256 {hash}: `gridlb api --certificate` prints it");
        self.fingerprint.iter().map(hint).collect()
    }
}
