//! Access to the API over TCP: where it listens, and the tokens that let a client in.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// What a token allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// The token can see all that its user sees, and can change nothing.
    Read,
    /// The token can do all that its user can, which includes running any command as them.
    Full,
}

/// A request for a new API token.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    /// The token's name, which must differ from those of the user's other tokens.
    #[schema(pattern = "^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
    pub name: String,
    #[serde(deserialize_with = "crate::strict_json::enum_name")]
    pub scope: Scope,
    /// How long the token lasts. By default it lasts until it is revoked. It ends no later than the token that made
    /// it.
    #[schema(minimum = 1, maximum = 316_224_000)]
    pub expires_seconds: Option<u64>,
}

/// A token without its secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub name: String,
    /// The user who made the token, and as whom it acts.
    pub user: String,
    pub scope: Scope,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
}

/// A token that has just been made, with its secret.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    /// The value to send as `Authorization: Bearer`. It is never shown again.
    pub secret: String,
    #[serde(flatten)]
    pub token: Token,
}

/// A list of API tokens.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Tokens {
    /// The tokens, sorted by user and name.
    pub tokens: Vec<Token>,
}

/// The options for revoking a token.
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
    /// Whether the caller is the agent's own account or root, which sees every job and may change the grid.
    pub owner: bool,
    pub scope: Scope,
    /// The token that the caller used. It is null on the control socket.
    pub token: Option<Token>,
}

/// Where the API is served over TCP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Listener {
    /// The base URL, without a path, as in `http://127.0.0.1:7412`.
    pub url: String,
    /// The certificate in PEM, if the URL is `https`.
    pub certificate: Option<String>,
    /// The certificate's SHA-256 hash, as browsers show it.
    pub fingerprint: Option<String>,
}
