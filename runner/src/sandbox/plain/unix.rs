//! Lets a task's processes reach each other's Unix sockets, and no others.
//!
//! A socket's file must lie in the run directory, where the `ruleset` lets no other socket in. An abstract name gets
//! the task's mark in front.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::thread;

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::fchdir;
use uuid::Uuid;

use super::call::{Answer, Call, DONE, location, path_through};
use super::ruleset::confine_socket_files;
use super::sockets::{connect, read_address};
use super::supervisor::Task;
use crate::sys::unshare_working_directory;

pub(super) fn decide(call: &Call, task: &Task, socket: &OwnedFd) -> Result<Answer, Errno> {
    if call.number() == libc::SYS_listen {
        return net::listen(socket, call.int(1)).map(|()| DONE);
    }
    let (libc::AF_UNIX, bytes) = read_address(call)? else { return Err(Errno::INVAL) };
    let path = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    let path = CString::new(path).map_err(|_| Errno::INVAL)?;
    match (call.number(), path.is_empty()) {
        (libc::SYS_bind, true) => net::bind(socket, &abstract_address(task, &bytes)?).map(|()| DONE),
        (libc::SYS_bind, false) => bind_to_path(call, task, socket, path).map(|()| DONE),
        (_, true) => connect(call, socket, &abstract_address(task, &bytes)?),
        (_, false) => {
            let file = call.locate(libc::AT_FDCWD, &path, true)?;
            if !location(&file)?.starts_with(&task.grants.run_dir) {
                return Err(Errno::ACCESS);
            }
            connect(call, socket, &SocketAddrUnix::new(path_through(&file))?)
        }
    }
}

fn abstract_address(task: &Task, bytes: &[u8]) -> Result<SocketAddrUnix, Errno> {
    // An address without any name asks for a new one.
    let name = bytes.get(1..).map_or_else(|| Uuid::new_v4().to_string().into_bytes(), Vec::from);
    let prefix = format!("{}/", task.mark).into_bytes();
    // A name that comes from `getsockname` has the prefix already.
    let name = name.strip_prefix(&prefix[..]).unwrap_or(&name);
    // Some programs pad their names to the full length.
    let length = name.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    SocketAddrUnix::new_abstract_name(&[&prefix, &name[..length]].concat())
}

/// The path must be given as the guest wrote it, since programs read it back. The guest could change where it leads
/// after any check, so this binds in a thread of its own, which Landlock keeps to the run directory.
fn bind_to_path(call: &Call, task: &Task, socket: &OwnedFd, path: CString) -> Result<(), Errno> {
    let is_relative = !path.to_bytes().starts_with(b"/");
    let dir = if is_relative { Some(call.locate_fd(libc::AT_FDCWD)?) } else { None };
    let bind = || {
        let mut path = path.into_bytes();
        match &dir {
            Some(dir) if unshare_working_directory().is_ok() => fchdir(dir)?,
            // Containers refuse that. The socket then reports the full path as its name.
            Some(dir) => path = [location(dir)?.as_os_str().as_bytes(), b"/", &path].concat(),
            None => {}
        }
        confine_socket_files(&task.grants.run_dir)?;
        net::bind(socket, &SocketAddrUnix::new(path)?)
    };
    thread::scope(|scope| {
        let binder = thread::Builder::new().spawn_scoped(scope, bind).map_err(|_| Errno::NOMEM)?;
        binder.join().unwrap_or(Err(Errno::IO))
    })
}
