//! Starts a process as `posix_spawn` does, without copying the keeper, but with the steps that it lacks.
//!
//! Until it execs, the child runs in the keeper's memory while the calling thread waits. So it must not
//! allocate, lock or panic: the [`SpawnPlan`] holds everything ready, and the child makes only system calls.

use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr;

use common::{Channel, ProcessLimit};
use rustix::fs::{FileType, Mode, OFlags, fcntl_setfl, lstat, open, rename, unlink};
use rustix::io::Errno;
use rustix::process::{self, Gid, Pid, Rlimit, Uid};
use rustix::stdio;
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use super::low_fds::{self, CAN_COPY_PART};
use super::private_fd_table::COPYING;
use super::vfork::{ChildProcess, ChildStack, vfork};
use super::{SpawnAbort, check_status, last_errno, reap, set_signal_mask, write_file};
use crate::Account;
use crate::process_state::kernel_name;
use crate::sandbox::plain::{PlainSandbox, Supervisor, TaskMark};

pub(crate) const GUEST_NICENESS: i32 = 19;
const GUEST_GROUP_NICENESS: &[u8] = b"19";
/// The kernel's highest `oom_score_adj`, which makes a process its first choice when memory runs out.
pub(crate) const GUEST_OOM_SCORE: &[u8] = b"1000";

/// What to run, and in what state.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ProcessCommand {
    /// The program's path comes first.
    pub args: Vec<CString>,
    pub env: Vec<CString>,
    pub dir: CString,
    /// Files that take the place of `stdout` and `stderr`.
    pub files: Option<OutputFiles>,
    pub settings: ProcessSettings,
    pub account: Option<Account>,
}

/// The job's ends of its pipes, and the cgroup that it starts in.
#[derive(Clone, Copy)]
pub(crate) struct ChildFds<'a> {
    /// `None` leaves it the parent's, which is empty.
    pub stdin: Option<BorrowedFd<'a>>,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    pub cgroup: Option<BorrowedFd<'a>>,
}

/// All that a child of the keeper needs between its birth and its `exec`.
pub(crate) struct SpawnPlan<'a> {
    pub command: &'a ProcessCommand,
    pub child_fds: ChildFds<'a>,
    pub sandbox: Option<&'a PlainSandbox>,
    pub spawn_abort: &'a SpawnAbort,
}

/// The settings in which the job's process differs from the keeper's.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ProcessSettings {
    pub umask: Option<u16>,
    pub niceness: Option<i32>,
    pub limits: Vec<ProcessLimit>,
}

/// The files that a job writes its output to, in place of the keeper's pipes.
#[derive(Serialize, Deserialize)]
pub(crate) struct OutputFiles {
    pub stdout: CString,
    /// `None` joins it to `stdout`.
    pub stderr: Option<CString>,
    pub append: bool,
    /// For each of the two: whether a file that is there already must survive.
    pub keep: [bool; 2],
}

/// The step at which a spawn failed, and the error. The program certainly never began.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpawnError(pub SpawnStep, pub Errno);

/// A step of starting a process that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SpawnStep {
    Process,
    Account,
    Directory,
    Sandbox,
    Output(Channel),
    Exec,
}

/// What a thread keeps from one spawn to the next. Each child must be reaped before it is used again.
pub(crate) struct Spawner {
    stack: ChildStack,
    supervisor: Option<Supervisor>,
}

impl Spawner {
    pub fn new() -> Self {
        Self { stack: ChildStack::new(), supervisor: None }
    }

    /// Returns once the program has begun. Signals must have been [taken over](super::take_over_signals).
    pub fn spawn(&mut self, plan: &SpawnPlan) -> Result<ChildProcess, SpawnError> {
        let Some(sandbox) = plan.sandbox else { return spawn(plan, None, &mut self.stack) };
        let unconfined = at(SpawnStep::Sandbox);
        let (supervisor, mark) =
            Supervisor::for_task(self.supervisor.take(), sandbox, plan.command.account.as_ref())
                .map_err(&unconfined)?;
        let seccomp_thread = &mut self.supervisor.insert(supervisor).seccomp_thread;
        seccomp_thread.call(|| spawn(plan, Some(mark), &mut self.stack)).map_err(unconfined)?
    }
}

/// Starts a task's main process from the init of a full sandbox, whose session and seccomp filter it inherits.
pub(crate) fn spawn_from_init(
    command: &ProcessCommand,
    child_fds: ChildFds,
    ruleset: Option<BorrowedFd>,
    stack: &mut ChildStack,
) -> Result<Pid, SpawnError> {
    let detach = || {
        // Otherwise a program with file capabilities would get those that init has. A change of account drops them too.
        if command.account.is_none() {
            let none = CapabilitySet::empty();
            thread::set_capabilities(
                None,
                CapabilitySets { effective: none, permitted: none, inheritable: none },
            )?;
        }
        process::setpgid(None, None)
    };
    let launcher = ChildLauncher { command, child_fds, ruleset, shares_files: false, detach: &detach };
    launcher.run(stack, |_| ()).map(|child| child.pid)
}

fn spawn(
    plan: &SpawnPlan,
    mark: Option<TaskMark>,
    stack: &mut ChildStack,
) -> Result<ChildProcess, SpawnError> {
    let shares_files = *CAN_COPY_PART;
    let _copying = (!shares_files).then(|| COPYING.read());
    let ruleset = plan.sandbox.map(|sandbox| sandbox.ruleset.as_fd());
    let detach = || detach_from_keeper(plan).and_then(|()| mark.map_or(Ok(()), TaskMark::apply));
    let launcher = ChildLauncher {
        command: plan.command,
        child_fds: plan.child_fds,
        ruleset,
        shares_files,
        detach: &detach,
    };
    launcher.run(stack, |failed| plan.spawn_abort.withdraw(failed))
}

fn detach_from_keeper(plan: &SpawnPlan) -> Result<(), Errno> {
    plan.spawn_abort.announce(process::setsid()?)?;
    if plan.sandbox.is_some() {
        // Some kernels share the CPU out by session first. They limit how often this may be set.
        let _ = write_file(c"/proc/self/autogroup", GUEST_GROUP_NICENESS);
        let _ = write_file(c"/proc/self/oom_score_adj", GUEST_OOM_SCORE);
    }
    // The job's orphans stay below its main process, so that the keeper can tell whose they are.
    process::set_child_subreaper(Some(Pid::INIT))
}

/// The steps from a child's birth to its `exec`.
struct ChildLauncher<'a> {
    command: &'a ProcessCommand,
    child_fds: ChildFds<'a>,
    /// The rules of the Landlock domain to enter.
    ruleset: Option<BorrowedFd<'a>>,
    /// Whether the child begins with its parent's own table of descriptors, and copies only a part.
    shares_files: bool,
    /// The child's first step, which sets it apart from its parent.
    detach: &'a dyn Fn() -> Result<(), Errno>,
}

impl ChildLauncher<'_> {
    /// `on_failure` is given a child that has failed, before it is reaped.
    fn run(&self, stack: &mut ChildStack, on_failure: impl FnOnce(Pid)) -> Result<ChildProcess, SpawnError> {
        let pointers = |words: &[CString]| -> Vec<*const c_char> {
            words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect()
        };
        let (args, env) = (pointers(&self.command.args), pointers(&self.command.env));
        let groups = self.command.account.iter().flat_map(|account| &account.groups);
        let groups: Vec<_> = groups.map(|&gid| Gid::from_raw(gid)).collect();
        let flags = if self.shares_files { libc::CLONE_FILES } else { 0 };
        let mut failure = None;
        let mut begin = || {
            failure = Some(self.prepare(&groups).err().unwrap_or_else(|| {
                // SAFETY: both lists hold live C strings and end with null, so the first entry exists.
                unsafe { libc::execve(*args.as_ptr(), args.as_ptr(), env.as_ptr()) };
                SpawnError(SpawnStep::Exec, last_errno())
            }));
        };
        // SAFETY: it makes only system calls.
        let child = unsafe { vfork(flags, self.child_fds.cgroup, stack, &mut begin) }
            .map_err(at(SpawnStep::Process))?;
        let Some(failure) = failure else { return Ok(child) };
        on_failure(child.pid);
        let _ = reap(child.pid);
        Err(failure)
    }

    fn prepare(&self, groups: &[Gid]) -> Result<(), SpawnError> {
        let ProcessCommand { dir, files, settings, account, .. } = self.command;
        (self.detach)().map_err(at(SpawnStep::Process))?;
        if let Some(mask) = settings.umask {
            process::umask(Mode::from_raw_mode(mask.into()));
        }
        if let Some(niceness) = settings.niceness {
            // It is refused only if someone has made the keeper nicer still.
            let _ = process::setpriority_process(None, niceness);
        }
        if let Some(account) = account {
            let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
            thread::set_thread_groups(groups)
                .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
                .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
                .map_err(at(SpawnStep::Account))?;
        }
        process::chdir(dir.as_c_str()).map_err(at(SpawnStep::Directory))?;
        if let Some(ruleset) = self.ruleset {
            enter_domain(ruleset).map_err(at(SpawnStep::Sandbox))?;
        }
        self.attach().map_err(at(SpawnStep::Process))?;
        // The output files are opened only now, so that the job's own rights apply.
        if let Some(files) = files {
            redirect_output(files)?;
        }
        for limit in &settings.limits {
            let wanted = Rlimit { current: limit.soft, maximum: limit.hard };
            process::setrlimit(kernel_name(limit.resource), wanted).map_err(at(SpawnStep::Process))?;
        }
        set_signal_mask(0).map(drop).map_err(at(SpawnStep::Process))
    }

    /// The parent's other descriptors are of no use after this.
    fn attach(&self) -> Result<(), Errno> {
        let ChildFds { stdin, stdout, stderr, .. } = self.child_fds;
        if self.shares_files {
            low_fds::copy_up_to([stdin.unwrap_or(stdio::stdin()), stdout, stderr])?;
        }
        if let Some(stdin) = stdin {
            stdio::dup2_stdin(stdin)?;
        }
        stdio::dup2_stdout(stdout)?;
        stdio::dup2_stderr(stderr)
    }
}

fn at(step: SpawnStep) -> impl Fn(Errno) -> SpawnError {
    move |errno| SpawnError(step, errno)
}

fn redirect_output(OutputFiles { stdout, stderr, append, keep }: &OutputFiles) -> Result<(), SpawnError> {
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

/// Enters a Landlock domain. The filter, and the promise to gain no privileges, come from the parent thread.
fn enter_domain(ruleset: BorrowedFd) -> Result<(), Errno> {
    // SAFETY: the call reads no memory.
    check_status(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
}
