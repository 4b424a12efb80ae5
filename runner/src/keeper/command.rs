//! Turns a launch into a process: its arguments, environment, directory, account and sandbox.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use common::{Channel, Place, Program};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};

use super::procs::{self, Process};
use super::run::Bench;
use super::scratch::Slot;
use super::shortage::StartError;
use crate::sandbox::{self, Cell, Guest, Reach, Terms};
use crate::sys::{Child, Failure, OutputFiles, Plan, Spawner, Starting, Step, with_private_files};
use crate::{Account, Launch, Redirect, enclosing, open_files, process_state, shebang};

/// Numerical libraries start a thread for each of the machine's cores unless told otherwise.
const THREAD_COUNTS: [&str; 9] = [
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

/// How a script names its own file, as in `exec flock lock "$0"`.
const OWN_PATH: [&str; 5] = ["$0", "${0", "BASH_SOURCE", "argv[0]", "__file__"];

/// The job's ends of its pipes.
pub(super) struct Pipes<'a> {
    pub stdin: Option<BorrowedFd<'a>>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
}

/// The error says why the command never began.
pub(super) fn start(
    bench: &Bench,
    launch: &Launch,
    account: Option<&Account>,
    own: Option<&mut Slot>,
    Pipes { stdin, stdout, stderr }: Pipes,
    starting: &Starting,
    spawner: &mut Spawner,
) -> Result<(Child, Option<Process>), StartError> {
    let slot = own.as_deref();
    let prepared = StartError::of("cannot prepare the job");
    let args = arguments(launch, slot).map_err(prepared)?;
    let dir = match &launch.spec.place {
        Place::InPlace { dir, .. } => dir.clone(),
        Place::Fresh => required(slot).map_err(prepared)?.work(),
    };
    let groups: Vec<_> = (account.iter().flat_map(|account| &account.groups).copied())
        .chain(slot.and_then(|slot| slot.key))
        .map(Gid::from_raw)
        .collect();
    let files = launch.redirect.as_ref().map(output_files).transpose().map_err(prepared)?;
    let plan = Plan {
        args: &args,
        env: &environment(bench, launch, slot, &dir).map_err(prepared)?,
        dir: &c_string(&dir).map_err(prepared)?,
        stdin,
        stdout,
        stderr,
        files: files.as_ref(),
        inherited: &process_state::for_job(launch),
        account: account.map(|account| (Uid::from_raw(account.uid), Gid::from_raw(account.gid), &groups[..])),
        fence: None,
        starting,
    };
    let explain = |failure: Failure| {
        let cause = explain(failure, &args[0].to_string_lossy(), &dir, launch.redirect.as_ref());
        // The user's own disk or quota is no shortage of the site's, and waiting for it would hold the cores.
        let is_users_file = matches!(failure.0, Step::Output(_)) && !launch.spec.is_fresh();
        if is_users_file && crate::disk::is_full(&failure.1.into()) {
            return StartError::Failed(cause);
        }
        StartError::new(cause, &failure.1.into())
    };
    let Some(confinement) = &launch.confinement else {
        return bench.reaper.spawn(&plan, spawner).map_err(explain);
    };

    let slot = required(own).map_err(prepared)?;
    let terms = Terms::new(launch, confinement);
    let mut kept = slot.cell.take().filter(|cell| cell.suits(&terms));
    let mut namespace = true;
    loop {
        let build = || {
            let guest = Guest {
                reach: Reach::new(&bench.dirs, confinement),
                slot: slot.path(),
                gpus: &launch.gpus,
                separate_account: account.is_some(),
                walled: slot.key.is_some(),
            };
            let _spawning = bench.reaper.hold_sweeps();
            Cell::new(&guest, terms.clone(), namespace, &mut spawner.stack)
        };
        let cell = kept.take().map_or_else(build, Ok).map_err(StartError::of("cannot confine the job"))?;
        match bench.reaper.spawn(&Plan { fence: Some(&cell.fence), ..plan }, spawner) {
            Err(Failure(Step::Namespace, errno)) => sandbox::namespace_failed(errno),
            result => {
                slot.cell = cell.is_affordable(open_files::for_jobs()).then_some(cell);
                return result.map_err(explain);
            }
        }
        namespace = false;
    }
}

/// A script goes to its interpreter directly, so it runs from a `noexec` file system too.
fn arguments(launch: &Launch, slot: Option<&Slot>) -> io::Result<Vec<CString>> {
    let command = match &launch.spec.program {
        Program::Path(path) => vec![c_string(path)],
        Program::Script { name, text } => {
            let (interpreter, argument) = shebang::parse(text).unwrap_or((shebang::SHELL, None));
            let slot = required(slot)?;
            let write = || slot.write_script(name, text);
            let may_run_itself = OWN_PATH.iter().any(|word| text.contains(word));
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

fn environment(bench: &Bench, launch: &Launch, slot: Option<&Slot>, dir: &Path) -> io::Result<Vec<CString>> {
    let spec = &launch.spec;
    let (cores, tag) = (spec.requirements.resources.cores.to_string(), procs::tag(&bench.dirs, launch.run));
    let own: Vec<(&str, PathBuf)> =
        slot.iter().flat_map(|slot| [("HOME", slot.home()), ("TMPDIR", slot.tmp())]).collect();
    let own = own.iter().map(|(name, path)| (*name, path.as_os_str()));
    let fresh = spec.place == Place::Fresh;

    // Each source overrides those before it.
    let mut env: BTreeMap<&str, &OsStr> = THREAD_COUNTS.iter().map(|&name| (name, cores.as_ref())).collect();
    if fresh {
        env.extend(own.clone());
    }
    env.extend(spec.env.iter().map(|(name, value)| (name.as_str(), value.as_ref())));
    if !fresh && launch.confinement.is_some() {
        env.extend(own);
    }
    if fresh && spec.slurm.is_some() {
        // Scripts `cd` there to find their files, which are now here.
        env.insert("SLURM_SUBMIT_DIR", dir.as_os_str());
    }
    env.entry("PWD").and_modify(|stale| *stale = dir.as_os_str());
    env.extend(launch.env.iter().map(|(name, value)| (name.as_str(), value.as_ref())));
    env.insert(procs::TAG, tag.as_ref());
    let record = enclosing::record(launch, &env);
    env.insert(enclosing::VARIABLE, record.as_ref());
    let pair =
        |(name, value): (&str, &OsStr)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat());
    Ok(env.into_iter().map(pair).collect::<Result<_, _>>()?)
}

fn explain(Failure(step, errno): Failure, program: &str, dir: &Path, redirect: Option<&Redirect>) -> String {
    let dir = dir.display();
    match (step, errno) {
        (Step::Exec, Errno::NOENT) if Path::new(program).exists() => {
            format!("the interpreter or loader of {program} does not exist")
        }
        (Step::Exec, Errno::NOENT) => format!("{program} does not exist"),
        (Step::Exec, Errno::NOEXEC) => {
            format!("{program} is not a program for this machine, and has no #! line")
        }
        (Step::Exec, _) => format!("cannot run {program}: {errno}"),
        (Step::Directory, Errno::NOENT) => format!("{dir} does not exist"),
        (Step::Directory, _) => format!("cannot enter {dir}: {errno}"),
        (Step::Output(channel), _) => {
            let path = redirect.map_or(Path::new(""), |files| match (channel, &files.stderr) {
                (Channel::Stderr, Some(stderr)) => stderr,
                _ => &files.stdout,
            });
            let cause =
                if errno == Errno::NOENT { "its directory does not exist".into() } else { errno.to_string() };
            format!("cannot write the job's {channel} to {}: {cause}", path.display())
        }
        (Step::Account, _) => format!("cannot change to the job's account: {errno}"),
        (Step::Namespace | Step::Sandbox, _) => format!("cannot confine the job: {errno}"),
        (Step::Process, _) => format!("cannot start a process: {errno}"),
    }
}

fn required<S>(slot: Option<S>) -> io::Result<S> {
    slot.ok_or_else(|| io::Error::other("it has no directories"))
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}
