//! The daemon: it joins the scheduler's decisions to QUIC, the store, the keeper and the HTTP API.

mod accounts;
mod activity;
mod agent;
mod backlog;
mod bandwidth;
mod cluster;
mod collect;
pub mod doctor;
mod download;
mod error;
mod feed;
mod gpus;
mod history;
mod http;
mod inputs;
mod keeper;
mod launch;
mod links;
mod machine;
pub mod net;
mod offer;
mod ops;
mod pieces;
mod settings;
mod slurm;
mod start;
mod state_dir;
mod stdin;
mod store;
mod suspension;
mod timed;
mod transfer;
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
