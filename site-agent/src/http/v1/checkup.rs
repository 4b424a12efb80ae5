//! The route behind `gridlb doctor`.

use api::Checkup;
use axum::Json;
use axum::extract::State;

use crate::http::ServerState;
use crate::http::reply::JsonReply;
use crate::net::RELEASE;
use crate::ops::{self, Caller};

/// Check the site for what usually goes wrong
///
/// For the site's owner it also dials the other sites and has a few dial back, which can take some seconds.
#[utoipa::path(post, path = "/checkup", responses((status = OK, body = Checkup)))]
pub async fn checkup(State(server): ServerState, caller: Caller) -> JsonReply<Checkup> {
    let findings = server.agent.doctor.examine(ops::status::notices(&server.agent), caller.is_owner).await;
    Ok(Json(Checkup::new(Some(RELEASE.into()), findings)))
}
