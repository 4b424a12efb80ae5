//! Starts a process as `posix_spawn` does, without copying the keeper, but with the steps that it lacks.
//!
//! Until it execs, the child runs in the keeper's memory while the calling thread waits. So it must not
//! allocate, lock or panic: the [`Plan`] holds everything ready, and the child makes only system calls.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr;

use common::Channel;
use rustix::fs::{CWD, FileType, Mode, OFlags, RenameFlags, fcntl_setfl, lstat, open, renameat_with};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use rustix::process::{self, Gid, Pid, Resource, Rlimit, Uid};
use rustix::{stdio, thread};

use super::{checked, done, last_errno, reap, set_signal_mask};

const GUEST_NICENESS: (i32, &[u8]) = (19, b"19");

pub(crate) struct Plan<'a> {
    /// The program's path comes first.
    pub args: &'a [CString],
    pub env: &'a [CString],
    pub dir: &'a CStr,
    pub stdout: BorrowedFd<'a>,
    pub stderr: BorrowedFd<'a>,
    /// Files that take the place of both.
    pub files: Option<&'a OutputFiles>,
    pub open_files: Rlimit,
    pub account: Option<(Uid, Gid, &'a [Gid])>,
    pub fence: Option<&'a Fence>,
}

pub(crate) struct OutputFiles {
    pub stdout: CString,
    /// `None` joins it to `stdout`.
    pub stderr: Option<CString>,
    pub append: bool,
    /// For each of the two: whether a file that is there already must survive.
    pub keep: [bool; 2],
}

/// A guest's sandbox, ready to enter.
pub(crate) struct Fence {
    pub ruleset: OwnedFd,
    pub filter: Vec<libc::sock_filter>,
    pub mounts: Option<Mounts>,
}

/// A mount namespace in which all is read-only but for some paths.
pub(crate) struct Mounts {
    /// The `uid_map` and `gid_map` of the user namespace that an unprivileged keeper needs for it.
    pub id_maps: Option<[String; 2]>,
    /// Each path and whether it is writable. A later one lies on top of an earlier.
    pub layers: Vec<(CString, bool)>,
    /// The Landlock rights on a `/dev/shm` of the guest's own, if it gets one.
    pub shm_rights: Option<u64>,
    /// Likewise for a `/proc` that shows only its own processes.
    pub proc_rights: Option<u64>,
}

pub(crate) struct Child {
    pub pid: Pid,
    /// Readable once the child has ended. Absent before Linux 5.2.
    pub pidfd: Option<OwnedFd>,
}

/// The program certainly never began.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure(pub Step, pub Errno);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Process,
    Namespace,
    Account,
    Directory,
    Sandbox,
    Output(Channel),
    Exec,
}

/// The child's stack, kept from one spawn to the next.
pub(crate) struct Stack(Box<[MaybeUninit<u128>]>);

impl Stack {
    pub fn new() -> Self {
        Self(Box::new_uninit_slice((128 << 10) / size_of::<u128>()))
    }
}

struct Shared<'a> {
    plan: &'a Plan<'a>,
    args: Vec<*const c_char>,
    env: Vec<*const c_char>,
    /// Room for a descriptor for each layer. They are the child's, and close when it execs.
    trees: Vec<Cell<c_int>>,
    failure: Cell<Option<Failure>>,
}

/// Returns once the program has begun. Signals must have been [taken over](super::take_over_signals).
pub(crate) fn spawn(plan: &Plan, stack: &mut Stack) -> Result<Child, Failure> {
    let pointers = |words: &[CString]| words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    let mounts = plan.fence.and_then(|fence| fence.mounts.as_ref());
    let shared = Shared {
        plan,
        args: pointers(plan.args),
        env: pointers(plan.env),
        trees: vec![Cell::new(-1); mounts.map_or(0, |mounts| mounts.layers.len())],
        failure: Cell::new(None),
    };
    let namespaces = match mounts {
        None => 0,
        Some(Mounts { id_maps: None, .. }) => libc::CLONE_NEWNS | libc::CLONE_NEWIPC,
        Some(_) => libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUSER,
    };
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD | libc::SIGCHLD | namespaces;
    let mut pidfd: c_int = -1;
    let top = stack.0.as_mut_ptr_range().end;
    // SAFETY: CLONE_VFORK suspends this thread until the child has exec'd or exited, so `shared` and the
    // stack outlive its use of them, and it has them to itself.
    let pid = unsafe {
        libc::clone(child_main, top.cast(), flags, (&raw const shared).cast_mut().cast(), &raw mut pidfd)
    };
    let Some(pid) = Pid::from_raw(pid.max(0)) else {
        return Err(Failure(if mounts.is_some() { Step::Namespace } else { Step::Process }, last_errno()));
    };
    // SAFETY: the kernel has just made this descriptor for us.
    let pidfd = (pidfd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(pidfd) });
    if let Some(failure) = shared.failure.get() {
        let _ = reap(pid);
        return Err(failure);
    }
    Ok(Child { pid, pidfd })
}

extern "C" fn child_main(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes a `Shared`, and waits.
    let shared = unsafe { &*shared.cast::<Shared>() };
    let failure = prepare(shared).err().unwrap_or_else(|| {
        let args = shared.args.as_ptr();
        // SAFETY: both lists hold live C strings and end with null, so the first entry exists.
        unsafe { libc::execve(*args, args, shared.env.as_ptr()) };
        Failure(Step::Exec, last_errno())
    });
    shared.failure.set(Some(failure));
    127
}

fn prepare(Shared { plan, trees, .. }: &Shared) -> Result<(), Failure> {
    let at = |step| move |errno| Failure(step, errno);
    detach(plan).map_err(at(Step::Process))?;
    if let Some(fence) = plan.fence {
        process::setpriority_process(None, GUEST_NICENESS.0).map_err(at(Step::Sandbox))?;
        // Some kernels share the CPU out by session first. They limit how often this may be set.
        let _ = write_file(c"/proc/self/autogroup", GUEST_NICENESS.1);
        if let Some(mounts) = &fence.mounts {
            arrange(mounts, trees, fence.ruleset.as_fd()).map_err(at(Step::Namespace))?;
        }
    }
    if let Some((uid, gid, groups)) = plan.account {
        thread::set_thread_groups(groups)
            .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
            .map_err(at(Step::Account))?;
    }
    process::chdir(plan.dir).map_err(at(Step::Directory))?;
    if let Some(fence) = plan.fence {
        enter(fence).map_err(at(Step::Sandbox))?;
    }
    // Only now, so that they are opened with the job's own rights.
    if let Some(OutputFiles { stdout, stderr, append, keep }) = plan.files {
        // Both before either is opened, since they may be one file.
        for (path, keep) in [Some(stdout), stderr.as_ref()].into_iter().flatten().zip(keep) {
            if *keep && !append {
                move_aside(path);
            }
        }
        open_output(stdout, *append || keep[0])
            .and_then(stdio::dup2_stdout)
            .map_err(at(Step::Output(Channel::Stdout)))?;
        match stderr {
            Some(stderr) => open_output(stderr, *append || keep[1]).and_then(stdio::dup2_stderr),
            None => stdio::dup2_stderr(stdio::stdout()),
        }
        .map_err(at(Step::Output(Channel::Stderr)))?;
    }
    process::setrlimit(Resource::Nofile, plan.open_files).map_err(at(Step::Process))?;
    set_signal_mask(0).map_err(at(Step::Process))
}

fn detach(plan: &Plan) -> Result<(), Errno> {
    process::setsid()?;
    // The job's orphans stay below its main process, so that the keeper can tell whose they are.
    process::set_child_subreaper(Some(Pid::INIT))?;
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
        if renameat_with(CWD, path, CWD, aside, RenameFlags::NOREPLACE) != Err(Errno::EXIST) {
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

fn arrange(mounts: &Mounts, trees: &[Cell<c_int>], ruleset: BorrowedFd) -> Result<(), Errno> {
    if let Some([uid_map, gid_map]) = &mounts.id_maps {
        write_file(c"/proc/self/setgroups", b"deny")?;
        write_file(c"/proc/self/uid_map", uid_map.as_bytes())?;
        write_file(c"/proc/self/gid_map", gid_map.as_bytes())?;
    }
    mount::mount_change(c"/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)?;
    // Copies taken now keep their flags, so nothing becomes writable that was not.
    let copy =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    for ((path, _), tree) in mounts.layers.iter().zip(trees) {
        tree.set(mount::open_tree(CWD, path.as_c_str(), copy)?.into_raw_fd());
    }
    make_read_only(c"/")?;
    for ((path, writable), tree) in mounts.layers.iter().zip(trees) {
        // SAFETY: the loop above opened it, and nothing closes it before the exec.
        let tree = unsafe { BorrowedFd::borrow_raw(tree.get()) };
        mount::move_mount(tree, c"", CWD, path.as_c_str(), MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        if !writable {
            make_read_only(path)?;
        }
    }
    let private = |kind: &CStr, path: &CStr, options: Option<&CStr>, rights| {
        mount::mount(kind, path, kind, MountFlags::NOSUID | MountFlags::NODEV, options)?;
        allow(ruleset, open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?, rights)
    };
    if let Some(rights) = mounts.proc_rights {
        // Some containers refuse it, which must not cost the guest its namespace.
        let _ = private(c"proc", c"/proc", Some(c"hidepid=ptraceable"), rights);
    }
    mounts.shm_rights.map_or(Ok(()), |rights| private(c"tmpfs", c"/dev/shm", None, rights))
}

fn make_read_only(path: &CStr) -> Result<(), Errno> {
    const READ_ONLY: u64 = 1;
    // A `mount_attr`: flags to set, flags to clear, propagation and user namespace.
    let change = [READ_ONLY, 0, 0, 0];
    let (call, size) = (libc::SYS_mount_setattr, size_of_val(&change));
    // SAFETY: the path and the change are live, and the size is right.
    done(unsafe { libc::syscall(call, libc::AT_FDCWD, path.as_ptr(), libc::AT_RECURSIVE, &change, size) })
}

fn allow(ruleset: BorrowedFd, dir: OwnedFd, rights: u64) -> Result<(), Errno> {
    const PATH_BENEATH: c_int = 1;
    #[repr(C, packed)]
    struct Rule(u64, c_int);
    let rule = Rule(rights, dir.as_raw_fd());
    // SAFETY: `Rule` is laid out as the kernel's `landlock_path_beneath_attr`.
    done(unsafe { libc::syscall(libc::SYS_landlock_add_rule, ruleset.as_raw_fd(), PATH_BENEATH, &rule, 0) })
}

fn enter(fence: &Fence) -> Result<(), Errno> {
    thread::set_no_new_privs(true)?;
    // SAFETY: the call reads no memory.
    checked(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, fence.ruleset.as_raw_fd(), 0) })?;
    let program =
        libc::sock_fprog { len: fence.filter.len() as u16, filter: fence.filter.as_ptr().cast_mut() };
    // Older kernels would otherwise slow the job down with Spectre mitigations that others do without.
    let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the program is live, and the kernel only reads it.
    done(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })
}

fn write_file(path: &CStr, bytes: &[u8]) -> Result<(), Errno> {
    rustix::io::write(open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, bytes).map(drop)
}
