//! Starts a sandbox's init process in new namespaces, and makes the calls that only it needs.

use std::ffi::{CStr, CString, c_char};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::{fs, ptr};

use rustix::fs::stat;
use rustix::io::Errno;
use rustix::mount::{self, MountPropagationFlags};
use rustix::path::Arg;
use rustix::process::{Pid, getegid, geteuid, getpid};
use rustix::thread::{self, CapabilitySet};

use super::private_fd_table::COPYING;
use super::vfork::{ChildStack, vfork};
use super::{check_status, last_errno, reap, set_signal_mask, write_file};

const OWN_BINARY: &CStr = c"/proc/self/exe";
/// What an ordinary user's init needs within its user namespace, to mount and to set up a network.
const INIT_CAPABILITIES: [CapabilitySet; 3] =
    [CapabilitySet::SYS_ADMIN, CapabilitySet::NET_ADMIN, CapabilitySet::NET_BIND_SERVICE];

/// A step that has failed, in words that follow "cannot", and its error.
type StepError = (&'static str, Errno);

/// Runs this binary as `internal init`, with `socket` as its standard input. It makes its network namespace itself.
pub(crate) fn start_init(socket: BorrowedFd) -> Result<Pid, StepError> {
    let is_root = geteuid().is_root();
    let id_maps =
        (!is_root).then(|| [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1")));
    let own_path = if is_root { None } else { own_path() };
    let user = if is_root { 0 } else { libc::CLONE_NEWUSER };
    let flags = user | libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC;
    let mut failure = None;
    let mut begin = || {
        failure = Some(prepare(socket, id_maps.as_ref()).err().unwrap_or_else(|| {
            if let Some(path) = own_path.as_deref().filter(|path| mount_own_binary(path)) {
                execute(path, path.as_ptr());
            }
            ("start the sandbox's first process", execute(OWN_BINARY, ptr::null()))
        }));
    };
    let _copying = COPYING.read();
    // The agent has signal handlers, which must not run in a child that shares its memory.
    let mask = set_signal_mask(!0).map_err(|errno| ("block signals", errno))?;
    // SAFETY: it makes only system calls.
    let child = unsafe { vfork(flags, None, &mut ChildStack::new(), &mut begin) };
    let _ = set_signal_mask(mask);
    let child = child.map_err(|errno| ("make namespaces", errno))?;
    let Some(failure) = failure else { return Ok(child.pid) };
    let _ = reap(child.pid);
    Err(failure)
}

/// Kills every other process in the caller's PID namespace. It does nothing unless the caller is that namespace's init.
pub(crate) fn kill_all_in_namespace() {
    if getpid() == Pid::INIT {
        // SAFETY: the call reads no memory.
        unsafe { libc::kill(-1, libc::SIGKILL) };
    }
}

/// Makes a mount read-only, with all the mounts in it.
pub(crate) fn make_tree_read_only(path: &Path) -> Result<(), Errno> {
    const READ_ONLY: u64 = 1;
    // A `mount_attr`: flags to set, flags to clear, propagation and user namespace.
    let change = [READ_ONLY, 0, 0, 0];
    let (call, size) = (libc::SYS_mount_setattr, size_of_val(&change));
    path.into_with_c_str(|path| {
        // SAFETY: the path and the change are live, and the size is right.
        check_status(unsafe {
            libc::syscall(call, libc::AT_FDCWD, path.as_ptr(), libc::AT_RECURSIVE, &change, size)
        })
    })
}

fn prepare(socket: BorrowedFd, id_maps: Option<&[String; 2]>) -> Result<(), StepError> {
    let at = |step| move |errno| (step, errno);
    if let Some([uid_map, gid_map]) = id_maps {
        write_file(c"/proc/self/setgroups", b"deny")
            .and_then(|()| write_file(c"/proc/self/uid_map", uid_map.as_bytes()))
            .and_then(|()| write_file(c"/proc/self/gid_map", gid_map.as_bytes()))
            .map_err(at("write uid_map"))?;
        keep_capabilities().map_err(at("keep capabilities in a user namespace"))?;
    }
    // From here on, no mount that is made in the sandbox shows on the host.
    mount::mount_change(c"/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM)
        .map_err(at("mount in a namespace"))?;
    rustix::stdio::dup2_stdin(socket).map_err(at("start the sandbox's first process"))
}

/// An `exec` takes away every capability of a user other than root, unless it is in the ambient set.
fn keep_capabilities() -> Result<(), Errno> {
    let mut sets = thread::capabilities(None)?;
    sets.inheritable = INIT_CAPABILITIES.into_iter().collect();
    thread::set_capabilities(None, sets)?;
    INIT_CAPABILITIES.into_iter().try_for_each(|it| thread::configure_capability_in_ambient_set(it, true))
}

/// The path of this binary, if the file is this user's own.
fn own_path() -> Option<CString> {
    let path = fs::read_link("/proc/self/exe").ok()?;
    let is_own = stat(OWN_BINARY).ok()?.st_uid == geteuid().as_raw();
    CString::new(path.into_os_string().into_vec()).ok().filter(|_| is_own)
}

/// Gives the binary a mount of its own, which init makes read-only. A guest that runs `/proc/self/exe` gets a handle on
/// the file through the mount that init was started from, and could otherwise change its mode.
/// Returns false if the path no longer leads to this binary.
fn mount_own_binary(path: &CStr) -> bool {
    let identity = |path| stat(path).ok().map(|found| (found.st_dev, found.st_ino));
    mount::mount_bind(path, path).is_ok() && identity(path) == identity(OWN_BINARY)
}

/// Returns only if it fails. `last_argument` may be null.
fn execute(program: &CStr, last_argument: *const c_char) -> Errno {
    let args = [c"gridlb".as_ptr(), c"internal".as_ptr(), c"init".as_ptr(), last_argument, ptr::null()];
    // SAFETY: both lists hold live C strings, and end with null.
    unsafe { libc::execve(program.as_ptr(), args.as_ptr(), [ptr::null()].as_ptr()) };
    last_errno()
}
