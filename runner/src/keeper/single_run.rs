//! Supervises a single run without an agent, as the batch job on a cluster's node does.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use common::{Exit, Outcome};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process;

use super::execute::{self, RunContext};
use super::run_control::RunControl;
use crate::sys::Spawner;
use crate::{KeeperDirs, Launch};

/// How often a start is tried on a node that is short of something, and the pause between two tries.
const MAX_START_ATTEMPTS: u32 = 12;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Takes one run from start to outcome. It ends as `interrupted` if `terminate` turns readable first.
pub(crate) fn supervise_single_run(
    dirs: KeeperDirs,
    launch: &Launch,
    terminate: &OwnedFd,
    interrupted: Exit,
) -> io::Result<Outcome> {
    process::set_child_subreaper(Some(process::getpid()))?;
    let (context, control) = (&RunContext::new(dirs, Some(launch.run)), &Arc::new(RunControl::new()?));
    let (done, working) = pipe_with(PipeFlags::CLOEXEC)?;
    // Every child of the first thread counts as a leftover process, so another thread starts the job.
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, move || {
            let _working = working;
            let outcome = retry_through_shortage(context, launch, control);
            context.scratch.remove_spares();
            outcome
        })?;
        let mut fds = [terminate, &done].map(|fd| PollFd::new(fd, PollFlags::IN));
        let _ = rustix::io::retry_on_intr(|| poll(&mut fds, None));
        let is_interrupted = !fds[0].revents().is_empty();
        if is_interrupted {
            control.request(interrupted.clone());
        }
        let outcome = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        // Slurm signals the job too, which may have answered with any exit code.
        let is_cut_short = is_interrupted && matches!(outcome.exit, Exit::Code(_) | Exit::Signal(_));
        Ok(if is_cut_short { Outcome { exit: interrupted, ..outcome } } else { outcome })
    })
}

/// A run that still cannot start is given back, since its next batch job may get another node.
fn retry_through_shortage(context: &RunContext, launch: &Launch, control: &Arc<RunControl>) -> Outcome {
    for _ in 0..MAX_START_ATTEMPTS {
        let (outcome, dirty) = execute::execute_run(context, launch, control, &mut Spawner::new(), |_, _| ());
        if let Some(run_dir) = dirty {
            run_dir.remove();
        }
        match (outcome, control.requested()) {
            (Ok(outcome), _) => return outcome,
            (Err(_), Some(exit)) => return Outcome::bare(exit.clone()),
            (Err(_), None) => thread::sleep(RETRY_INTERVAL),
        }
    }
    Outcome::bare(Exit::Returned)
}
