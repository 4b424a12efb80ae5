//! Takes one run from its launch to its outcome, on a worker's thread.

mod mount_wait;
mod outcome;
mod stdin_feeder;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::cause::{CauseText, EvictionCause, LossCause, StartFailure, StartStep, UnfitCause};
use common::{Channel, Exit, Note, Outcome, ResourceUsage, RunId, WallTime, WorkingDirectory};
use files::tree::usage::DiskAmount;

use self::outcome::EndedRun;
use self::stdin_feeder::StdinFeeder;
use super::cgroups::{TaskCgroup, TaskCgroups};
use super::disk_share::{DiskWatch, WatchedGuest};
use super::login_holds::LoginHolds;
use super::output_capture::OutputCapture;
use super::processes::{self, FileId, InputPipe, ProcessIdentity, Reaper};
use super::run_control::RunControl;
use super::scratch::{RunDir, RunDirPool};
use super::shortage::{StartError, StartShortage};
use super::supervisor::RunSupervisor;
use super::{command, wall_now};
use crate::sys::{ChildFds, ExitReport, Spawner};
use crate::{Account, KeeperDirs, Launch, sandbox};

const OVER_DISK_SHARE: Exit = Exit::Evicted(EvictionCause::DiskShare);

/// What the runs of one keeper share.
pub(super) struct RunContext {
    pub dirs: KeeperDirs,
    pub scratch: RunDirPool,
    pub reaper: Reaper,
    pub disk_watch: Arc<DiskWatch>,
    pub cgroups: TaskCgroups,
    pub logins: LoginHolds,
}

impl RunContext {
    /// `only_run` is the one run of a batch job on a cluster's node.
    pub fn new(dirs: KeeperDirs, only_run: Option<RunId>) -> Self {
        Self {
            scratch: RunDirPool::new(dirs.clone()),
            reaper: Reaper::new(),
            disk_watch: DiskWatch::new(dirs.clone(), only_run),
            cgroups: TaskCgroups::default(),
            logins: LoginHolds::new(),
            dirs,
        }
    }
}

/// What a run has been given before its command starts.
struct PreparedRun<'a> {
    account: Option<&'a Account>,
    run_dir: Option<&'a mut RunDir>,
    /// Only a confined guest is held to a share of the disk.
    watched: Option<WatchedGuest<'a>>,
}

/// Executes a run. After a shortage it may be tried again.
/// Also returns a run directory that the caller must remove, which can take long.
pub(super) fn execute_run(
    context: &RunContext,
    launch: &Launch,
    control: &Arc<RunControl>,
    spawner: &mut Spawner,
    on_start: impl FnOnce(WallTime, Option<ProcessIdentity>),
) -> (Result<Outcome, StartShortage>, Option<RunDir>) {
    let not_started = |error| match error {
        StartError::Failed(cause) => Ok(Outcome::bare(Exit::not_started(cause))),
        StartError::Short(shortage) => Err(shortage),
    };
    let (account, mut run_dir) = match mount_wait::wait_for_mounts(launch, control)
        .map_err(|hung| StartError::Failed(StartFailure::MountHung { mount: hung.mount() }))
        .and_then(|()| prepare_account_and_dir(context, launch))
    {
        Ok(ready) => ready,
        Err(error) => return (not_started(error), None),
    };
    let _login = account.as_ref().map(|account| context.logins.hold(account));
    let staged = run_dir.as_mut().map(|run_dir| stage_inputs(context, launch, control, run_dir)).transpose();
    let outcome = match (control.instead_of_starting(), staged) {
        (Some(exit), _) => Ok(Outcome::bare(exit)),
        (None, Err(error)) => Err(error),
        (None, Ok(copied)) => match context.disk_watch.add(launch, control, copied.unwrap_or_default()) {
            Ok(watched) => {
                let prepared = PreparedRun { account: account.as_ref(), run_dir: run_dir.as_mut(), watched };
                start_and_supervise(context, launch, prepared, control, spawner, on_start)
            }
            Err(error) => Err(StartError::new(StartStep::StartThread, &error)),
        },
    };
    let outcome = outcome.or_else(not_started);
    if let (Err(_), Some(run_dir)) = (&outcome, &mut run_dir) {
        // The directory holds the run's recovery file, whose name the next try needs for its own.
        run_dir.reusable = false;
    }
    // A clean run directory is back in time for the run that takes this one's place.
    (outcome, run_dir.and_then(|run_dir| context.scratch.give_back(run_dir)))
}

fn prepare_account_and_dir(
    context: &RunContext,
    launch: &Launch,
) -> Result<(Option<Account>, Option<RunDir>), StartError> {
    let spec = &launch.spec;
    if let Err(error) = spec.validate() {
        return Err(StartError::Failed(UnfitCause::InvalidJob { error: CauseText::of(error) }.into()));
    }
    let confined = launch.confinement.is_some();
    let account = sandbox::account_for(launch.account.as_ref(), confined);
    if let Some(account) = &account {
        account
            .check()
            .map_err(|error| StartError::Failed(StartFailure::System { error: error.to_string() }))?;
    }
    let needed = confined
        || spec.place == WorkingDirectory::Fresh
        || matches!(spec.program, common::Program::Script { .. });
    let run_dir = needed.then(|| context.scratch.take(account.as_ref(), launch)).transpose();
    Ok((account, run_dir.map_err(StartError::of(StartStep::MakeDirectories))?))
}

/// Copies the inputs in, unless the last task has left them. Returns how much that took of guests' share of the disk.
fn stage_inputs(
    context: &RunContext,
    launch: &Launch,
    control: &RunControl,
    run_dir: &mut RunDir,
) -> Result<DiskAmount, StartError> {
    let (_reservation, amount) = if run_dir.has_inputs() {
        Default::default()
    } else {
        context.disk_watch.reserve_for_inputs(launch)?
    };
    let staged = run_dir.stage_inputs(&context.dirs, launch, &|| control.instead_of_starting().is_some());
    staged.map(|()| amount).map_err(|error| StartError::of_inputs(&context.dirs, launch, error))
}

/// An error means that the command never began.
fn start_and_supervise(
    context: &RunContext,
    launch: &Launch,
    PreparedRun { account, mut run_dir, watched }: PreparedRun,
    control: &RunControl,
    spawner: &mut Spawner,
    on_start: impl FnOnce(WallTime, Option<ProcessIdentity>),
) -> Result<Outcome, StartError> {
    let capture = |channel| {
        OutputCapture::new(&context.dirs, launch, channel, account)
            .map_err(StartError::of(StartStep::CaptureOutput))
    };
    let ((stdout, stdout_pipe), (mut stderr, stderr_pipe)) =
        (capture(Channel::Stdout)?, capture(Channel::Stderr)?);
    if launch.confinement.is_some() {
        stderr.keep_tail();
    }
    let feeder =
        StdinFeeder::new(&context.dirs, launch, account).map_err(StartError::of(StartStep::PassStdin))?;
    let cgroup = context.cgroups.take(launch);
    let (started, began) = (wall_now(), Instant::now());
    let pipes = ChildFds {
        stdin: feeder.as_ref().map(StdinFeeder::pipe),
        stdout: stdout_pipe.as_fd(),
        stderr: stderr_pipe.as_fd(),
        cgroup: cgroup.as_ref().and_then(TaskCgroup::fd),
    };
    let spawned = command::start(
        context,
        launch,
        account,
        run_dir.as_deref_mut(),
        pipes,
        &control.spawn_abort,
        spawner,
    );
    let aborted = if control.spawn_abort.finish() { control.requested().cloned() } else { None };
    if let (Some(exit), Err(_)) = (&aborted, &spawned) {
        return Ok(Outcome::bare(exit.clone()));
    }
    let task_processes = spawned?;
    if let Some(feeder) = &feeder {
        feeder.begin();
    }
    let stdin = feeder.as_ref().and_then(|feeder| InputPipe::id_of(feeder.pipe()));
    if let Some(watched) = &watched {
        watched.set_root_process(Some(task_processes.root()));
    }
    on_start(started, task_processes.to_record());

    // Our copies of the write ends stay open, so the main process's exit is the only thing to wake up for.
    let mut supervisor = RunSupervisor::new(&launch.spec, task_processes, cgroup, [stdout, stderr], began);
    let (mut stopped, mut notes) = supervise(&mut supervisor, control, aborted, stdin);
    let elapsed = supervisor.worked();
    let (reaped, all_processes_gone) = supervisor.reap();
    if let Some(limit) = supervisor.cgroup.take().and_then(|cgroup| cgroup.exceeded_memory()) {
        supervisor.memory_monitor.count_at_least(limit);
    }
    notes.extend(feeder.and_then(StdinFeeder::finish));
    if let Some(run_dir) = &mut run_dir {
        run_dir.reusable &= all_processes_gone;
    }
    if watched.as_ref().is_some_and(WatchedGuest::is_evicted_at_end)
        && let Some(run_dir) = run_dir.take()
    {
        run_dir.discard_files();
        if *stopped.get_or_insert(OVER_DISK_SHARE) != OVER_DISK_SHARE {
            let cause = "guests had passed their share of the site's disk".into();
            notes.push(Note::FileNotKept { path: ".".into(), cause });
        }
    }
    drop(watched);
    let (exit, usage) = exit_and_usage(&mut supervisor, reaped, elapsed);
    let ended = EndedRun { started, exit, stopped, usage, notes };
    Ok(ended.into_outcome(&context.dirs, launch, account, run_dir, &mut supervisor, control))
}

/// Waits until the run's processes have ended or must be stopped. Returns why they must, and what to note.
fn supervise(
    supervisor: &mut RunSupervisor,
    control: &RunControl,
    aborted: Option<Exit>,
    stdin: Option<FileId>,
) -> (Option<Exit>, Vec<Note>) {
    let mut notes = Vec::new();
    let stopped = aborted
        .or_else(|| supervisor.until_exit(control))
        .or_else(|| processes::wait_for_helpers(supervisor, control, stdin, &mut notes));
    // A job that has taken too much memory or disk space gets no grace in which to take more.
    if stopped.as_ref().is_some_and(|exit| ![Exit::OutOfMemory, OVER_DISK_SHARE].contains(exit)) {
        supervisor.terminate();
    }
    (stopped, notes)
}

fn exit_and_usage(
    supervisor: &mut RunSupervisor,
    reaped: io::Result<ExitReport>,
    elapsed: Duration,
) -> (Exit, ResourceUsage) {
    match reaped {
        Ok(reaped) => {
            let usage = ResourceUsage {
                elapsed,
                cpu: reaped.cpu,
                disk_bytes: reaped.disk_bytes,
                peak_memory: supervisor.memory_monitor.conclude(&reaped),
            };
            (if supervisor.memory_monitor.is_over() { Exit::OutOfMemory } else { reaped.exit }, usage)
        }
        Err(error) => {
            (Exit::lost(LossCause::ExitUnreadable { error: error.to_string() }), ResourceUsage::default())
        }
    }
}
