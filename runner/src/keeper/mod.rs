//! The keeper: the process that starts and reaps a site's jobs, and outlives the agent.
//!
//! Its main thread (`server`) takes the agent's requests. Each run has one of the `workers` to itself, which takes
//! it from start to outcome (`execute`), so that no job or slow mount can hold up another. All threads share the
//! `run_table`, with its `journal` and its queue, so a worker goes on to its next run without the main thread.

mod agent_connection;
mod cgroups;
mod command;
mod disk_share;
mod execute;
mod journal;
mod journal_erasure;
mod login_holds;
mod memory_monitor;
mod output_capture;
mod processes;
mod run_control;
mod run_table;
mod scratch;
mod server;
mod shortage;
mod single_run;
mod supervisor;
mod waiting_launch;
mod waker;
mod workers;

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::ExitCode;
use std::time::SystemTime;

use common::{Exit, Outcome, RunId, WallTime};
use rustix::process;

pub use self::cgroups::CGROUPS_VARIABLE;
pub(crate) use self::cgroups::SCOPE_VARIABLES;
pub use self::disk_share::{DiskReservation, GuestDiskMeter, ShareRefusal, has_stored_files, stored_bytes};
pub use self::scratch::jobs_dir;
use crate::{KeeperDirs, open_file_limit, sys};
pub use journal_erasure::await_erasure;
pub use processes::is_job;
pub(crate) use scratch::{discard, tidy};
use server::KeeperServer;
pub(crate) use single_run::supervise_single_run;

/// What a new keeper prints when the agent should try the socket. Anything else is an error.
pub(crate) const READY: &str = "ready";
/// The variable that tells a new keeper which of the site's keepers it is.
pub(crate) const NUMBER_VARIABLE: &str = "GRIDLB_KEEPER_NUMBER";

/// Runs `<exe> internal <args>`. Call it before starting threads or opening files.
pub fn internal_main(args: Vec<OsString>) -> ExitCode {
    let result = match &args[..] {
        [command, state_dir] if command == "keeper" => keep(Path::new(state_dir)),
        [command, own_mount @ ..] if command == "init" => crate::sandbox::full::init_main(own_mount.first()),
        [command, state_dir, run] if command == "node" => {
            crate::slurm::node_main(Path::new(state_dir), &run.to_string_lossy())
        }
        _ => Err(io::Error::other("`internal` is for the agent's own use")),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stdout(), "{error}");
    ExitCode::FAILURE
}

fn keep(state_dir: &Path) -> io::Result<()> {
    sys::close_inherited()?;
    let terminate = sys::take_over_signals(libc::SIGTERM)?;
    // Fails only when run by hand, from a shell that has made it a group's leader.
    let _ = process::setsid();
    process::set_child_subreaper(Some(process::getpid()))?;
    rustix::thread::set_name(c"gridlb-keeper")?;
    open_file_limit::raise_open_files();
    crate::sandbox::accept_agents_probe();

    let number = std::env::var(NUMBER_VARIABLE).ok().and_then(|number| number.parse().ok()).unwrap_or(0);
    let dirs = KeeperDirs::new(state_dir).map_err(io::Error::other)?.of_keeper(number)?;
    std::env::set_current_dir("/")?;
    let lock = File::options().create(true).append(true).open(dirs.lock())?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return report_ready(),
        other => other?,
    }
    let _ = fs::remove_file(dirs.socket());
    let listener = UnixListener::bind(dirs.socket()).or_else(|_| {
        KeeperDirs::make_room(dirs.state());
        UnixListener::bind(dirs.socket())
    })?;
    let server = KeeperServer::recover(dirs, listener, terminate)?;
    report_ready()?;
    server.serve()
}

/// Tells the agent that the socket is ready, and lets go of the agent's pipe. Jobs inherit the new stdin.
fn report_ready() -> io::Result<()> {
    // An agent that has died meanwhile is no reason to fail.
    let _ = writeln!(io::stdout(), "{READY}");
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}

/// The outcome of a run whose keeper has died, with what it had printed and made by then.
pub(crate) fn salvage(dirs: &KeeperDirs, run: RunId, started: WallTime, exit: Exit) -> Outcome {
    let scratch::KeptResults { files, notes } = scratch::salvage(dirs, run);
    let output = output_capture::salvage(dirs, run, files);
    Outcome { started: Some(started), output, notes, ..Outcome::bare(exit) }
}

pub(crate) fn wall_now() -> WallTime {
    SystemTime::now().into()
}

/// No thread panics while it holds a lock, and all that the locks guard stays valid if one did.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
