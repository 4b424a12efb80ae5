//! Turns a launch into a process: its arguments, environment, directory, account and sandbox.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use common::cause::{StartFailure, StartStep, UnfitCause};
use common::{Channel, Program, WorkingDirectory};
use rustix::io::Errno;

use super::disk_share::largest_allocation;
use super::execute::RunContext;
use super::processes::{self, TaskProcesses};
use super::scratch::RunDir;
use super::shortage::StartError;
use crate::sandbox::plain::adapt_environment;
use crate::sandbox::{AllowedPaths, BuiltSandbox, ReusableSandbox, SandboxSpec};
use crate::sys::{
    ChildFds, OutputFiles, ProcessCommand, SpawnAbort, SpawnError, SpawnPlan, SpawnStep, Spawner,
    with_private_files,
};
use crate::{Account, Confinement, Launch, Redirect, enclosing_job, open_file_limit, process_state, shebang};

/// Numerical libraries start a thread for each of the machine's cores unless told otherwise.
const THREAD_COUNT_VARIABLES: [&str; 9] = [
    "BLIS_NUM_THREADS",
    "JULIA_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
];

/// The ways in which a script names its own file, as in `exec flock lock "$0"`.
const OWN_PATH_EXPRESSIONS: [&str; 5] = ["$0", "${0", "BASH_SOURCE", "argv[0]", "__file__"];

/// Starts the job's main process. The error says why the command never began.
pub(super) fn start<'a>(
    context: &'a RunContext,
    launch: &Launch,
    account: Option<&Account>,
    own: Option<&mut RunDir>,
    child_fds: ChildFds,
    spawn_abort: &SpawnAbort,
    spawner: &mut Spawner,
) -> Result<TaskProcesses<'a>, StartError> {
    let prepared = |error| StartError::new(StartStep::PrepareCommand, &error);
    let dir = match &launch.spec.place {
        WorkingDirectory::InPlace { dir, .. } => dir.clone(),
        WorkingDirectory::Fresh => required(own.as_deref()).map_err(prepared)?.work(),
    };
    let mut command = process_command(context, launch, account, own.as_deref(), &dir).map_err(prepared)?;
    let program = command.args[0].to_string_lossy().into_owned();
    let explain = |failure| classify(failure, launch, &program, &dir);
    let mut spawn_directly = |command: &ProcessCommand, sandbox| {
        let spawned = context.reaper.spawn(&SpawnPlan { command, child_fds, sandbox, spawn_abort }, spawner);
        spawned.map(|spawned| TaskProcesses::direct(spawned, &context.reaper))
    };
    let Some(confinement) = &launch.confinement else {
        return spawn_directly(&command, None).map_err(explain);
    };

    let run_dir = required(own).map_err(prepared)?;
    run_dir.sandbox.take_if(|sandbox| !sandbox.suits(launch));
    let sandbox = match run_dir.sandbox.take() {
        Some(kept) => kept,
        None => build_sandbox(context, launch, confinement, account, run_dir, spawn_abort)
            .map_err(StartError::of(StartStep::Confine))?,
    };
    let spawned = match &sandbox.built {
        BuiltSandbox::Full(full) => full.spawn(command, child_fds, spawn_abort).map(TaskProcesses::Sandboxed),
        BuiltSandbox::Plain(plain) => {
            adapt_environment(&mut command.env, &run_dir.tmp());
            spawn_directly(&command, Some(plain))
        }
    };
    run_dir.reusable &= sandbox.is_affordable(open_file_limit::for_jobs());
    run_dir.sandbox = Some(sandbox);
    spawned.map_err(explain)
}

fn process_command(
    context: &RunContext,
    launch: &Launch,
    account: Option<&Account>,
    run_dir: Option<&RunDir>,
    dir: &Path,
) -> io::Result<ProcessCommand> {
    let mut account = account.cloned();
    if let Some(account) = &mut account {
        account.groups.extend(run_dir.and_then(|run_dir| run_dir.private_gid));
    }
    Ok(ProcessCommand {
        args: arguments(launch, run_dir)?,
        env: environment(context, launch, run_dir, dir)?,
        dir: c_string(dir)?,
        files: launch.redirect.as_ref().map(output_files).transpose()?,
        settings: process_state::for_job(launch),
        account,
    })
}

fn build_sandbox(
    context: &RunContext,
    launch: &Launch,
    confinement: &Confinement,
    account: Option<&Account>,
    run_dir: &RunDir,
    spawn_abort: &SpawnAbort,
) -> io::Result<ReusableSandbox> {
    let spec = SandboxSpec {
        launch,
        confinement,
        allowed_paths: AllowedPaths::new(&context.dirs, confinement),
        run_dir: run_dir.path(),
        home: &run_dir.home(),
        tmpdir: &run_dir.tmp(),
        private_dir: &run_dir.sandbox_dir(),
        account,
        largest_allocation: largest_allocation(run_dir.path(), confinement.disk),
    };
    let _spawning = context.reaper.block_leftover_scans();
    ReusableSandbox::new(&spec, spawn_abort)
}

/// A script goes to its interpreter directly, so it runs from a `noexec` file system too.
fn arguments(launch: &Launch, run_dir: Option<&RunDir>) -> io::Result<Vec<CString>> {
    let command = match &launch.spec.program {
        Program::Path(path) => vec![c_string(path)],
        Program::Script { name, text } => {
            let (interpreter, argument) = shebang::parse(text).unwrap_or((shebang::SHELL, None));
            let run_dir = required(run_dir)?;
            let write = || run_dir.write_script(name, text);
            let may_run_itself = OWN_PATH_EXPRESSIONS.iter().any(|word| text.contains(word));
            let script = if may_run_itself { with_private_files(write) } else { write() }?;
            [interpreter].into_iter().chain(argument).map(c_string).chain([c_string(script)]).collect()
        }
    };
    command.into_iter().chain(launch.spec.args.iter().chain(&launch.line).map(c_string)).collect()
}

fn output_files(Redirect { stdout, stderr, append, keep }: &Redirect) -> io::Result<OutputFiles> {
    Ok(OutputFiles {
        stdout: c_string(stdout)?,
        stderr: stderr.as_ref().map(c_string).transpose()?,
        append: *append,
        keep: *keep,
    })
}

fn environment(
    context: &RunContext,
    launch: &Launch,
    run_dir: Option<&RunDir>,
    dir: &Path,
) -> io::Result<Vec<CString>> {
    let spec = &launch.spec;
    let (cores, tag) =
        (spec.requirements.resources.cores.to_string(), processes::tag(&context.dirs, launch.run));
    let own: Vec<(&str, PathBuf)> =
        run_dir.iter().flat_map(|run_dir| [("HOME", run_dir.home()), ("TMPDIR", run_dir.tmp())]).collect();
    let own = own.iter().map(|(name, path)| (*name, path.as_os_str()));
    let fresh = spec.place == WorkingDirectory::Fresh;

    // Each source overrides those before it.
    let mut env: BTreeMap<&str, &OsStr> =
        THREAD_COUNT_VARIABLES.iter().map(|&name| (name, cores.as_ref())).collect();
    if fresh {
        env.extend(own.clone());
    }
    env.extend(spec.env.iter().map(|(name, value)| (name.as_str(), value.as_ref())));
    if !fresh && launch.confinement.is_some() {
        env.extend(own);
    }
    if fresh && spec.slurm.is_some() {
        // Scripts `cd` there to find their files, which are now here.
        env.insert(slurm_dialect::variables::SUBMIT_DIR, dir.as_os_str());
    }
    env.entry("PWD").and_modify(|stale| *stale = dir.as_os_str());
    env.extend(launch.env.iter().map(|(name, value)| (name.as_str(), value.as_ref())));
    env.insert(processes::TAG_VARIABLE, tag.as_ref());
    let record = enclosing_job::record(launch, &env);
    env.insert(enclosing_job::VARIABLE, record.as_ref());
    let pair =
        |(name, value): (&str, &OsStr)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat());
    Ok(env.into_iter().map(pair).collect::<Result<_, _>>()?)
}

/// Works out what a failed spawn means for the run.
fn classify(SpawnError(step, errno): SpawnError, launch: &Launch, program: &str, dir: &Path) -> StartError {
    let error = io::Error::from(errno);
    let missing = |path| StartError::Failed(UnfitCause::PathMissing { path }.into());
    let step = match (step, errno) {
        (SpawnStep::Exec, Errno::NOENT) if Path::new(program).exists() => {
            return StartError::Failed(StartFailure::InterpreterMissing { program: program.into() });
        }
        (SpawnStep::Exec, Errno::NOENT) => return missing(program.into()),
        (SpawnStep::Exec, Errno::NOEXEC) => {
            return StartError::Failed(StartFailure::NotExecutable { program: program.into() });
        }
        (SpawnStep::Exec, _) => StartStep::Execute { program: program.into() },
        (SpawnStep::Directory, Errno::NOENT) => return missing(dir.into()),
        (SpawnStep::Directory, _) => StartStep::EnterDirectory { dir: dir.into() },
        (SpawnStep::Output(channel), _) => return classify_output_error(launch, channel, &error),
        (SpawnStep::Account, _) => StartStep::ChangeAccount,
        (SpawnStep::Sandbox, _) => StartStep::Confine,
        (SpawnStep::Process, _) => StartStep::StartProcess,
    };
    StartError::new(step, &error)
}

/// Works out what it means that the file for one of the job's outputs could not be opened.
fn classify_output_error(launch: &Launch, channel: Channel, error: &io::Error) -> StartError {
    let path = launch.redirect.as_ref().map_or(Path::new(""), |files| match (channel, &files.stderr) {
        (Channel::Stderr, Some(stderr)) => stderr,
        _ => &files.stdout,
    });
    if error.kind() == io::ErrorKind::NotFound {
        return StartError::Failed(StartFailure::OutputDirMissing { channel, path: path.into() });
    }
    let step = StartStep::WriteOutput { channel, path: path.into() };
    // The user's own disk or quota is no shortage of the site's, and waiting for it would hold the cores.
    if !launch.spec.is_fresh() && files::disk::is_full(error) {
        return StartError::Failed(StartFailure::StepFailed { step, error: error.to_string() });
    }
    StartError::new(step, error)
}

fn required<S>(run_dir: Option<S>) -> io::Result<S> {
    run_dir.ok_or_else(|| io::Error::other("it has no directories"))
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}
