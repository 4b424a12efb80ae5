//! The daemon: it joins the scheduler's decisions to QUIC, the store, the keeper and the HTTP API.

#[path = "users/account_cache.rs"]
mod accounts;
mod activity;
#[path = "core/mod.rs"]
mod agent;
#[path = "core/backlog.rs"]
mod backlog;
mod bandwidth;
#[path = "resources/cluster.rs"]
mod cluster;
#[path = "results/mod.rs"]
mod collect;
pub mod doctor;
#[path = "transfer/download.rs"]
mod download;
#[path = "startup/error.rs"]
mod error;
#[path = "core/job_changes.rs"]
mod feed;
#[path = "resources/gpus.rs"]
mod gpus;
#[path = "pruning/mod.rs"]
mod history;
mod http;
mod inputs;
#[path = "execution/backend.rs"]
mod keeper;
#[path = "execution/launch.rs"]
mod launch;
#[path = "peers/host.rs"]
mod links;
mod machine;
pub mod net;
#[path = "resources/mod.rs"]
mod offer;
mod ops;
#[path = "files/chunks.rs"]
mod pieces;
mod settings;
mod slurm;
#[path = "startup/mod.rs"]
mod start;
#[path = "files/state_dir.rs"]
mod state_dir;
mod stdin;
mod store;
#[path = "logging/suspension.rs"]
mod suspension;
#[path = "files/fs_timeout.rs"]
mod timed;
#[path = "transfer/mod.rs"]
mod transfer;
#[path = "users/trust.rs"]
mod trust;

pub use error::Error;
pub use settings::{Options, parse_percentage, parse_speed};
pub use start::run;
pub use state_dir::{StateDir, private_file, replace};

/// Locks a mutex even after a panic elsewhere, which in a release build ends the process anyway.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Runs file work off the threads that carry heartbeats.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The agent is stopping.
        Err(_) => std::future::pending().await,
    }
}
