//! Routes that grant credits and read the ledger.

use api::{Account, Grant, Ledger};
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::body::JsonBody;
use crate::http::reply::JsonReply;
use crate::ops::{self, Caller};

/// This site's accounts and ledger
#[utoipa::path(get, path = "/credits", responses((status = OK, body = Ledger)))]
pub async fn ledger(State(server): ServerState, caller: Caller) -> JsonReply<Ledger> {
    Ok(Json(ops::credits::ledger(&server.agent, caller).await?))
}

/// Grant credits at this site
#[utoipa::path(post, path = "/credits", request_body = Grant, responses((status = OK, body = Account)))]
pub async fn grant(
    State(server): ServerState,
    caller: Caller,
    JsonBody(grant): JsonBody<Grant>,
) -> JsonReply<Account> {
    Ok(Json(ops::credits::grant(&server.agent, caller, grant).await?))
}
