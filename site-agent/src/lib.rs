//! The daemon: it joins the scheduler's decisions to QUIC, the store, the keeper and the HTTP API.
//!
//! `core` holds the scheduler. Around it are parts, each a type that holds the core and the parts that it uses.
//! `agent` builds the parts and hands them the scheduler's effects, and no part knows it. From the top down:
//!
//! | Folder | Its job |
//! | --- | --- |
//! | `startup` | turns options into a running site, and a signal into a clean stop |
//! | `http`, `ops` | serve the API, and carry out users' commands |
//! | `agent` | owns the parts, and says which of them carries out each effect |
//! | `doctor` | makes the checks of `gridlb doctor` |
//! | `peers` | answers other sites' connections, messages and streams |
//! | `execution` | checks other sites' jobs, and has the keeper or Slurm run tasks |
//! | `pruning` | deletes old jobs |
//! | `inputs`, `results` | store and fetch jobs' inputs, and bring their results home |
//! | `bandwidth`, `transfer` | measure the links to other sites, and move bytes over them |
//! | `stdin` | keeps jobs' standard input at their origin |
//! | `users` | looks up accounts, and decides as whom a job runs |
//! | `resources`, `machine` | find what the site has to offer, and what else is using it |
//! | `core` | locks the scheduler, passes on its effects, and says when its decisions are on disk |
//! | `logging`, `activity` | record what the scheduler does, for the log and for the dashboard |
//! | `net`, `store`, `disk`, `settings` | QUIC, SQLite, the state directory and the config file |

mod activity;
mod agent;
mod bandwidth;
mod core;
mod disk;
pub mod doctor;
mod execution;
mod http;
mod inputs;
mod keep_awake;
mod logging;
mod machine;
pub mod net;
mod ops;
mod peers;
mod pruning;
mod resources;
mod results;
mod settings;
mod startup;
mod stdin;
mod store;
mod transfer;
mod users;

pub use disk::{StateDir, private_file};
pub use settings::{Options, parse_disk_share, parse_percentage, parse_port, parse_speed, parse_switch};
pub use startup::{Error, run};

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
