//! Reaching the API over TCP: where it listens, and the tokens that let a client in.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// Sees all that its user sees, and changes nothing.
    Read,
    /// Does all that its user can, which includes running any command as them.
    Full,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    /// No other token of the same user may have it.
    #[schema(pattern = "^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
    pub name: String,
    #[serde(deserialize_with = "crate::strict_json::enum_name")]
    pub scope: Scope,
    /// By default it lasts until it is revoked. It ends no later than the token that made it.
    #[schema(minimum = 1, maximum = 316_224_000)]
    pub expires_seconds: Option<u64>,
}

/// A token without its secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub name: String,
    /// Who made it, and so as whom it acts.
    pub user: String,
    pub scope: Scope,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    /// For `Authorization: Bearer`. It is never shown again.
    pub secret: String,
    #[serde(flatten)]
    pub token: Token,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Tokens {
    /// By user and name.
    pub tokens: Vec<Token>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RevokeQuery {
    /// Whose token it is, if not the caller's. Only the site's owner may revoke another's.
    pub user: Option<String>,
}

/// The caller, as the agent sees them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Me {
    pub user: String,
    /// Whether that is the agent's own account or root, which sees every job and may change the grid.
    pub owner: bool,
    pub scope: Scope,
    /// None on the control socket.
    pub token: Option<Token>,
}

/// Where the API is served over TCP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Listener {
    /// Without a path, as in `http://127.0.0.1:7412`.
    pub url: String,
    /// For `https`, the certificate in PEM.
    pub certificate: Option<String>,
    /// Its SHA-256, as browsers show it.
    pub fingerprint: Option<String>,
}
