//! API tokens and the API's address, for people.

use api::{IssuedToken, Listener, Token, Tokens};
use serde::Serialize;

use super::{Report, table, text};

#[derive(Serialize)]
pub struct Revoked(pub Token);

impl Report for IssuedToken {
    fn lines(&self) -> Vec<String> {
        vec![self.secret.clone()]
    }

    fn hints(&self) -> Vec<String> {
        let Token { scope, expires, .. } = self.token;
        let end = expires.map_or("it is revoked".into(), text::moment);
        vec![format!(
            "this {scope} token lasts until {end}, and is not shown again: `gridlb api` prints where to use it"
        )]
    }
}

impl Report for Tokens {
    fn lines(&self) -> Vec<String> {
        let row = |token: &Token| {
            let expires = token.expires.map_or("never".into(), text::moment);
            [
                token.name.clone(),
                text::clean(&token.user),
                token.scope.to_string(),
                text::moment(token.created),
                expires,
            ]
        };
        table::render(["NAME", "USER", "SCOPE", "CREATED", "EXPIRES"], self.tokens.iter().map(row))
    }

    fn hints(&self) -> Vec<String> {
        Vec::from_iter(
            self.tokens.is_empty().then(|| "no tokens: make one with `gridlb token create NAME`".into()),
        )
    }
}

impl Report for Revoked {
    fn lines(&self) -> Vec<String> {
        vec![format!("revoked {}", self.0.name)]
    }
}

impl Report for Listener {
    fn lines(&self) -> Vec<String> {
        vec![self.url.clone()]
    }

    fn hints(&self) -> Vec<String> {
        let hint = |hash| format!("its certificate has SHA-256 {hash}: `gridlb api --certificate` prints it");
        self.fingerprint.iter().map(hint).collect()
    }
}
