//! The HTTP API: one router, served on the control socket and, on request, over TCP.

mod auth;
mod body;
mod dashboard;
mod metrics;
mod openapi;
mod params;
mod reply;
mod server;
mod v1;

use std::sync::{Arc, Mutex};

use api::ProblemKind;
use axum::Router;
use axum::middleware::from_fn_with_state;
use common::limits;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::Error;
use crate::agent::Agent;
use crate::http::auth::token_store::TokenStore;
use crate::http::server::connection_limit::ConnectionPermit;
use crate::http::server::control_socket::ControlSocket;
use crate::http::server::stream_limit::StreamLimit;
use crate::ops::logs::RemoteLogLimits;
use crate::ops::submit::SharedSubmitState;
use crate::ops::{self, RequestError};
pub use auth::token_store::TokenError;

const LARGE_BODIES_AT_ONCE: usize = 2;

/// What the handlers of all requests share.
struct ApiServer {
    agent: Arc<Agent>,
    tokens: Arc<TokenStore>,
    /// Where the API is served over TCP, once it is.
    listener: Mutex<Option<api::Listener>>,
    submissions: Arc<SharedSubmitState>,
    /// Permits to send a large job, which bound the memory that such requests take together.
    large_bodies: tokio::sync::Semaphore,
    /// Each download holds a thread for as long as its reader takes.
    downloads: StreamLimit,
    streams: StreamLimit,
    status: v1::StatusCache,
    started: jiff::Timestamp,
    log_limits: RemoteLogLimits,
}

type ServerState = axum::extract::State<Arc<ApiServer>>;
type Routes = OpenApiRouter<Arc<ApiServer>>;

/// Opens the listeners, which then serve until the process ends.
pub fn start(agent: &Arc<Agent>) -> Result<(), Error> {
    let server = Arc::new(ApiServer {
        agent: agent.clone(),
        tokens: TokenStore::load(agent.dir.root())?.into(),
        listener: Mutex::default(),
        submissions: Arc::default(),
        downloads: StreamLimit::new("downloads", limits::DOWNLOADS),
        streams: StreamLimit::new("event streams", limits::EVENT_STREAMS),
        status: v1::StatusCache::default(),
        started: jiff::Timestamp::now(),
        log_limits: RemoteLogLimits::default(),
        large_bodies: tokio::sync::Semaphore::new(LARGE_BODIES_AT_ONCE),
    });
    if let Some(address) = &agent.settings.http {
        server.listen(Some(address)).map_err(|error| agent.settings.blame("http", error))?;
    } else if agent.dir.last_http_port().is_some() && !server.tokens.valid().is_empty() {
        // Someone asked for it, and may still have a page open. Once no token is left, it stays shut.
        if let Err(error) = server.listen(None) {
            tracing::warn!("{error}");
        }
    }
    tokio::spawn(ops::retry::settle_interrupted_retries(agent.clone()));
    let socket =
        ControlSocket::bind(&agent.dir).map_err(|cause| Error::Directory(agent.dir.root().into(), cause))?;
    tokio::spawn(
        axum::serve(socket, router(server).into_make_service_with_connect_info::<ConnectionPermit>())
            .into_future(),
    );
    Ok(())
}

/// The routes with data. Over TCP each needs a token, and any method but GET a full one.
fn authenticated_routes() -> Routes {
    Routes::new().nest("/api/v1", v1::routes()).routes(routes!(metrics::metrics))
}

/// The routes that need no token. They hold no data and change nothing, so a page that rebinds its name to this
/// address gains nothing by them.
fn public_routes() -> Routes {
    Routes::new().routes(routes!(openapi::document)).routes(routes!(metrics::health))
}

fn router(server: Arc<ApiServer>) -> Router {
    let refuse = |kind: ProblemKind, what| {
        let advice = "see /api/v1/openapi.json, and check that client and agent are one version";
        move || async move { RequestError(kind.because(format!("{what}: {advice}"))) }
    };
    Router::from(
        authenticated_routes()
            .route_layer(from_fn_with_state(server.clone(), auth::middleware::authenticate))
            .merge(public_routes()),
    )
    .merge(dashboard::routes())
    .fallback(refuse(ProblemKind::NotFound, "no such route"))
    .method_not_allowed_fallback(refuse(ProblemKind::WrongMethod, "this route does not take that method"))
    .with_state(server)
}
