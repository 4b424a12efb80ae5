//! The HTTP API on the control socket. The routes are listed in the `api` crate.

mod arrays;
mod caller;
mod control;
mod describe;
mod draft;
mod explain;
mod figures;
mod jobs;
mod kin;
mod listener;
mod logs;
mod parents;
mod reply;
mod sites;
mod submit;

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};

use api::ProblemKind;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};
use common::Environments;
use tokio::net::UnixListener;
use uuid::Uuid;

use crate::agent::Agent;
use crate::state_dir::StateDir;
use listener::{Doorman, Peer};
use reply::Failure;

/// No body but a job's is larger than this.
const SMALL_BYTES: usize = 64 << 10;
const LARGE_AT_ONCE: usize = 2;

struct Server {
    agent: Arc<Agent>,
    /// Submits that are under way. A repeat of one must wait until the store can answer for it.
    submitting: Mutex<HashSet<Uuid>>,
    /// Turns to send a large job, which bound the memory that such requests take together.
    large: tokio::sync::Semaphore,
    readers: logs::Turns,
    environments: Mutex<Environments>,
}

type Shared = axum::extract::State<Arc<Server>>;

/// The directory's lock shows that any socket there is a dead agent's.
pub fn bind(dir: &StateDir) -> io::Result<UnixListener> {
    let _ = fs::remove_file(dir.socket());
    // A socket's address holds only 108 bytes, and a descriptor's path is always short.
    let handle = File::open(dir.root())?;
    let listener = UnixListener::bind(format!("/proc/self/fd/{}/{}", handle.as_raw_fd(), api::SOCKET))?;
    fs::set_permissions(
        dir.socket(),
        Permissions::from_mode(if crate::trust::is_root() { 0o666 } else { 0o600 }),
    )?;
    Ok(listener)
}

pub async fn serve(agent: Arc<Agent>, listener: UnixListener) -> io::Result<()> {
    let routes = Router::new()
        .route("/status", get(sites::status))
        .route("/invitations", post(sites::invite))
        .route("/sites/{name}/{action}", post(sites::change))
        .route("/jobs", get(jobs::list).post(submit::submit))
        .route("/jobs/{id}", get(jobs::show).patch(control::adjust))
        .route("/jobs/{id}/explain", get(explain::explain))
        .route("/jobs/{id}/overview", get(arrays::overview))
        .route("/jobs/{id}/outputs", get(arrays::outputs))
        .route("/changes", post(control::change_many))
        .route("/prune", post(control::prune))
        .route("/jobs/{id}/wait", get(jobs::wait))
        .route("/jobs/{id}/logs", get(logs::logs))
        .route("/jobs/{id}/cancel", post(control::cancel))
        .route("/jobs/{id}/retry", post(control::retry));
    let unknown = async || {
        Failure(ProblemKind::NotFound.because("no such route: check that client and agent are one version"))
    };
    let app = Router::new()
        .nest("/api/v1", routes)
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        .layer(DefaultBodyLimit::max(SMALL_BYTES))
        .with_state(Arc::new(Server {
            agent,
            submitting: Mutex::default(),
            environments: Mutex::default(),
            readers: logs::Turns::default(),
            large: tokio::sync::Semaphore::new(LARGE_AT_ONCE),
        }));
    let doorman = Doorman::new(listener, runner::raise_open_files());
    axum::serve(doorman, app.into_make_service_with_connect_info::<Peer>()).await
}
