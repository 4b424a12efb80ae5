//! Starts a process as `posix_spawn` does, without copying the keeper, but with the steps that it lacks.
//!
//! Until it execs, the child runs in the keeper's memory while the calling thread waits. So it must not
//! allocate, lock or panic: the [`SpawnPlan`] holds everything ready, and the child makes only system calls.

use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;

use common::Channel;
use rustix::fs::{FileType, Mode, OFlags, fcntl_setfl, lstat, open, rename, unlink};
use rustix::io::Errno;
use rustix::process::{self, Gid, Pid, Resource, Rlimit, Uid};
use rustix::{stdio, thread};

use super::low_fds::{self, CAN_COPY_PART};
use super::private_fd_table::COPYING;
use super::seccomp_thread::SeccompThread;
use super::vfork::{ChildProcess, ChildStack, vfork};
use super::{Namespaces, SpawnAbort, check_status, last_errno, reap, set_signal_mask, write_file};

pub(crate) const GUEST_NICENESS: i32 = 19;
const GUEST_GROUP_NICENESS: &[u8] = b"19";

/// All that the child needs between its birth and its `exec`.
pub(crate) struct SpawnPlan<'a> {
    /// The program's path comes first.
    pub args: &'a [CString],
    pub env: &'a [CString],
    pub dir: &'a CStr,
    /// `None` leaves it the keeper's, which is empty.
    pub stdin: Option<BorrowedFd<'a>>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    /// Files that take the place of `stdout` and `stderr`.
    pub files: Option<&'a OutputFiles>,
    pub settings: &'a ProcessSettings,
    pub account: Option<(Uid, Gid, &'a [Gid])>,
    pub sandbox: Option<&'a SandboxHandles>,
    pub spawn_abort: &'a SpawnAbort,
}

/// The settings in which the job's process differs from the keeper's.
pub(crate) struct ProcessSettings {
    pub umask: Option<Mode>,
    pub niceness: Option<i32>,
    pub limits: Vec<(Resource, Rlimit)>,
}

/// The files that a job writes its output to, in place of the keeper's pipes.
pub(crate) struct OutputFiles {
    pub stdout: CString,
    /// `None` joins it to `stdout`.
    pub stderr: Option<CString>,
    pub append: bool,
    /// For each of the two: whether a file that is there already must survive.
    pub keep: [bool; 2],
}

/// A guest's sandbox, ready to enter.
pub(crate) struct SandboxHandles {
    pub ruleset: OwnedFd,
    pub filter: Vec<libc::sock_filter>,
    pub namespaces: Option<Namespaces>,
}

/// The step at which a spawn failed, and the error. The program certainly never began.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpawnError(pub SpawnStep, pub Errno);

/// A step of starting a process that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpawnStep {
    Process,
    Namespace,
    Account,
    Directory,
    Sandbox,
    Output(Channel),
    Exec,
}

/// What a thread keeps from one spawn to the next. Each child must be reaped before it is used again.
pub(crate) struct Spawner {
    pub stack: ChildStack,
    seccomp_thread: Option<SeccompThread>,
}

impl Spawner {
    pub fn new() -> Self {
        Self { stack: ChildStack::new(), seccomp_thread: None }
    }

    /// Returns once the program has begun. Signals must have been [taken over](super::take_over_signals).
    pub fn spawn(&mut self, plan: &SpawnPlan) -> Result<ChildProcess, SpawnError> {
        let Some(SandboxHandles { filter, .. }) = plan.sandbox else {
            return spawn(plan, &mut self.stack);
        };
        let unconfined = |errno| SpawnError(SpawnStep::Sandbox, errno);
        let seccomp_thread =
            self.seccomp_thread.take().filter(|seccomp_thread| seccomp_thread.is_under(filter));
        let seccomp_thread = self
            .seccomp_thread
            .insert(seccomp_thread.map_or_else(|| SeccompThread::new(filter), Ok).map_err(unconfined)?);
        seccomp_thread.call(|| spawn(plan, &mut self.stack)).map_err(unconfined)?
    }
}

fn spawn(plan: &SpawnPlan, stack: &mut ChildStack) -> Result<ChildProcess, SpawnError> {
    let pointers = |words: &[CString]| -> Vec<*const c_char> {
        words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect()
    };
    let (args, env) = (pointers(plan.args), pointers(plan.env));
    let shared_files = *CAN_COPY_PART;
    let flags = if shared_files { libc::CLONE_FILES } else { 0 };
    let _copying = (!shared_files).then(|| COPYING.read());
    let mut failure = None;
    let mut begin = || {
        failure = Some(prepare(plan, shared_files).err().unwrap_or_else(|| {
            // SAFETY: both lists hold live C strings and end with null, so the first entry exists.
            unsafe { libc::execve(*args.as_ptr(), args.as_ptr(), env.as_ptr()) };
            SpawnError(SpawnStep::Exec, last_errno())
        }));
    };
    // SAFETY: it makes only system calls.
    let child =
        unsafe { vfork(flags, stack, &mut begin) }.map_err(|errno| SpawnError(SpawnStep::Process, errno))?;
    let Some(failure) = failure else { return Ok(child) };
    plan.spawn_abort.withdraw(child.pid);
    let _ = reap(child.pid);
    Err(failure)
}

fn prepare(plan: &SpawnPlan, shared_files: bool) -> Result<(), SpawnError> {
    let at = |step| move |errno| SpawnError(step, errno);
    detach(plan.spawn_abort).map_err(at(SpawnStep::Process))?;
    if let Some(mask) = plan.settings.umask {
        process::umask(mask);
    }
    if let Some(niceness) = plan.settings.niceness {
        // It is refused only if someone has made the keeper nicer still.
        let _ = process::setpriority_process(None, niceness);
    }
    if let Some(sandbox) = plan.sandbox {
        // Some kernels share the CPU out by session first. They limit how often this may be set.
        let _ = write_file(c"/proc/self/autogroup", GUEST_GROUP_NICENESS);
        if let Some(namespaces) = &sandbox.namespaces {
            namespaces.join().map_err(at(SpawnStep::Namespace))?;
        }
    }
    if let Some((uid, gid, groups)) = plan.account {
        thread::set_thread_groups(groups)
            .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
            .map_err(at(SpawnStep::Account))?;
    }
    process::chdir(plan.dir).map_err(at(SpawnStep::Directory))?;
    if let Some(sandbox) = plan.sandbox {
        enter(sandbox).map_err(at(SpawnStep::Sandbox))?;
    }
    attach(plan, shared_files).map_err(at(SpawnStep::Process))?;
    // The output files are opened only now, so that the job's own rights apply.
    if let Some(files) = plan.files {
        redirect_output(files)?;
    }
    for &(resource, limit) in &plan.settings.limits {
        process::setrlimit(resource, limit).map_err(at(SpawnStep::Process))?;
    }
    set_signal_mask(0).map_err(at(SpawnStep::Process))
}

fn redirect_output(OutputFiles { stdout, stderr, append, keep }: &OutputFiles) -> Result<(), SpawnError> {
    let at = |step| move |errno| SpawnError(step, errno);
    // Both are moved aside before either is opened, since they may be one file.
    for (path, keep) in [Some(stdout), stderr.as_ref()].into_iter().flatten().zip(keep) {
        if *keep && !append {
            move_aside(path);
        }
    }
    open_output(stdout, *append || keep[0])
        .and_then(stdio::dup2_stdout)
        .map_err(at(SpawnStep::Output(Channel::Stdout)))?;
    match stderr {
        Some(stderr) => open_output(stderr, *append || keep[1]).and_then(stdio::dup2_stderr),
        None => stdio::dup2_stderr(stdio::stdout()),
    }
    .map_err(at(SpawnStep::Output(Channel::Stderr)))
}

fn detach(spawn_abort: &SpawnAbort) -> Result<(), Errno> {
    spawn_abort.announce(process::setsid()?)?;
    // The job's orphans stay below its main process, so that the keeper can tell whose they are.
    process::set_child_subreaper(Some(Pid::INIT))
}

/// The keeper's other descriptors are of no use after this.
fn attach(plan: &SpawnPlan, shared_files: bool) -> Result<(), Errno> {
    if shared_files {
        low_fds::copy_up_to([plan.stdin.unwrap_or(stdio::stdin()), plan.stdout, plan.stderr])?;
    }
    if let Some(stdin) = plan.stdin {
        stdio::dup2_stdin(stdin)?;
    }
    stdio::dup2_stdout(plan.stdout)?;
    stdio::dup2_stderr(plan.stderr)
}

/// Renames a plain file to the first free `PATH.N`. Where that fails it stays, and is appended to.
fn move_aside(path: &CStr) {
    if !lstat(path).is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_file()) {
        return;
    }
    for number in 1..1000 {
        let mut buffer = [0; libc::PATH_MAX as usize];
        let mut rest = &mut buffer[..];
        let written = rest.write_all(path.to_bytes()).and_then(|()| write!(rest, ".{number}"));
        let (Ok(()), Ok(aside)) = (written, CStr::from_bytes_until_nul(&buffer)) else { return };
        // The name is taken first, since NFS and older kernels have no rename that refuses to replace.
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let taken = open(aside, flags, Mode::empty()).map(drop);
        if taken != Err(Errno::EXIST) {
            let _ = taken.and_then(|()| rename(path, aside).or_else(|_| unlink(aside)));
            return;
        }
    }
}

/// Writes always go to the end, so that channels and tasks that share a file do not overwrite each other.
fn open_output(path: &CStr, append: bool) -> Result<OwnedFd, Errno> {
    // A pipe without a reader must not hold up the start, which nothing could cancel.
    let mut flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    flags.set(OFlags::TRUNC, !append);
    let file = open(path, flags, Mode::from_raw_mode(0o666))?;
    fcntl_setfl(&file, OFlags::APPEND).map(|()| file)
}

/// Enters the Landlock domain. The filter, and the promise to gain no privileges, come from the seccomp thread.
fn enter(sandbox: &SandboxHandles) -> Result<(), Errno> {
    // SAFETY: the call reads no memory.
    check_status(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, sandbox.ruleset.as_raw_fd(), 0) })
}
