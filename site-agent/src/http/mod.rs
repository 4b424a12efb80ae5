//! The HTTP API: one router, served on the control socket and, on request, over TCP.

mod access;
mod activity;
mod arrays;
mod body;
mod caller;
mod checkup;
mod control;
mod credits;
mod dashboard;
mod describe;
mod draft;
mod events;
mod explain;
mod figures;
mod gate;
mod jobs;
mod kin;
mod listener;
mod logs;
mod metrics;
mod openapi;
mod parents;
mod reasons;
mod reply;
mod reservations;
mod results;
mod retry;
mod seats;
mod sites;
mod slots;
mod stdin;
mod submit;
mod tcp;
mod terms;
mod terse;
mod tls;
mod tokens;
mod uploads;
mod visitors;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use api::ProblemKind;
use axum::Router;
use axum::middleware::from_fn_with_state;
use common::{Environments, limits};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;
use uuid::Uuid;

use crate::Error;
use crate::agent::Agent;
pub use describe::{job_ref, name as site_name};
use listener::ControlSocket;
use reply::RequestError;
use seats::ConnectionPermit;
use slots::StreamLimit;
pub use tokens::TokenError;

const LARGE_BODIES_AT_ONCE: usize = 2;

struct ApiServer {
    agent: Arc<Agent>,
    tokens: tokens::TokenStore,
    doctor: crate::doctor::Doctor,
    /// Where it is served over TCP, once it is.
    listener: Mutex<Option<api::Listener>>,
    /// Submits that are under way. A repeat of one must wait until the store can answer for it.
    submitting: Mutex<HashSet<Uuid>>,
    /// Turns to send a large job, which bound the memory that such requests take together.
    large_bodies: tokio::sync::Semaphore,
    /// Each holds a thread for as long as its reader takes.
    downloads: StreamLimit,
    streams: StreamLimit,
    status: events::StatusCache,
    started: jiff::Timestamp,
    log_limits: logs::RemoteLogLimits,
    environments: Mutex<Environments>,
}

type ServerState = axum::extract::State<Arc<ApiServer>>;
type Routes = OpenApiRouter<Arc<ApiServer>>;

/// Serves until the process ends.
pub fn start(agent: &Arc<Agent>) -> Result<(), Error> {
    let server = Arc::new(ApiServer {
        agent: agent.clone(),
        tokens: tokens::TokenStore::load(agent.dir.root())?,
        doctor: Default::default(),
        listener: Mutex::default(),
        submitting: Mutex::default(),
        environments: Mutex::default(),
        downloads: StreamLimit::new("downloads", limits::DOWNLOADS),
        streams: StreamLimit::new("event streams", limits::EVENT_STREAMS),
        status: events::StatusCache::default(),
        started: jiff::Timestamp::now(),
        log_limits: logs::RemoteLogLimits::default(),
        large_bodies: tokio::sync::Semaphore::new(LARGE_BODIES_AT_ONCE),
    });
    if let Some(address) = &agent.settings.http {
        server.listen(Some(address)).map_err(|error| agent.settings.blame("http", error))?;
    } else if agent.dir.last_http_port().is_some() && !server.tokens.valid().is_empty() {
        // Someone asked for it, and may still have a page open. Once no token is left, it stays shut.
        let _ = server.listen(None).inspect_err(|error| tracing::warn!("{error}"));
    }
    tokio::spawn(retry::settle_interrupted_retries(agent.clone()));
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
    let v1 = Routes::new()
        .routes(routes!(sites::status))
        .routes(routes!(checkup::checkup))
        .routes(routes!(sites::list_sites))
        .routes(routes!(sites::show_site))
        .routes(routes!(sites::change_site))
        .routes(routes!(sites::invite))
        .routes(routes!(sites::list_queues))
        .routes(routes!(reservations::list_reservations, reservations::reserve))
        .routes(routes!(reservations::cancel_reservation))
        .routes(routes!(credits::ledger, credits::grant))
        .routes(routes!(events::events))
        .routes(routes!(activity::activity))
        .routes(routes!(activity::flows))
        .routes(routes!(jobs::list_jobs, submit::submit))
        .routes(routes!(jobs::show_job, control::adjust))
        .routes(routes!(jobs::wait))
        .routes(routes!(jobs::summaries))
        .routes(routes!(explain::explain))
        .routes(routes!(arrays::overview))
        .routes(routes!(arrays::outputs))
        .routes(routes!(logs::logs))
        .routes(routes!(stdin::send_stdin))
        .routes(routes!(stdin::hold_stdin))
        .routes(routes!(results::results))
        .routes(routes!(results::file))
        .routes(routes!(control::cancel))
        .routes(routes!(retry::retry))
        .routes(routes!(control::change_many))
        .routes(routes!(control::prune))
        .routes(routes!(access::me))
        .routes(routes!(access::list_tokens, access::create_token))
        .routes(routes!(access::revoke_token))
        .routes(routes!(access::open_listener));
    Routes::new().nest("/api/v1", v1).routes(routes!(metrics::metrics))
}

/// The routes that need no token. They hold no data and change nothing, so a page that rebinds its name to this
/// address gains nothing by them.
fn open() -> Routes {
    Routes::new().routes(routes!(openapi::document)).routes(routes!(metrics::health))
}

fn router(server: Arc<ApiServer>) -> Router {
    let refuse = |kind: ProblemKind, what| {
        let advice = "see /api/v1/openapi.json, and check that client and agent are one version";
        move || async move { RequestError(kind.because(format!("{what}: {advice}"))) }
    };
    Router::from(
        authenticated_routes().route_layer(from_fn_with_state(server.clone(), gate::gate)).merge(open()),
    )
    .merge(dashboard::routes())
    .fallback(refuse(ProblemKind::NotFound, "no such route"))
    .method_not_allowed_fallback(refuse(ProblemKind::WrongMethod, "this route does not take that method"))
    .with_state(server)
}
