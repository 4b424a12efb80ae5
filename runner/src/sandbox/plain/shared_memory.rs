//! Gives a guest POSIX semaphores and shared memory, by leading glibc's calls on `/dev/shm` to a folder of its own.
//!
//! A filter cannot read a path, so it picks those calls out by their flags. The others that it catches continue, and
//! Landlock judges them. That refuses the real `/dev/shm`.

use std::ffi::{CString, c_long};
use std::os::fd::{AsFd, OwnedFd};

use libc::{AT_FDCWD, O_ACCMODE, O_CREAT, O_EXCL, O_NOFOLLOW, O_RDWR, SYS_linkat, SYS_openat, SYS_unlinkat};
use rustix::fs::{AtFlags, Mode, OFlags, chown, fcntl_setfl, linkat, mkdir, openat, unlinkat};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::call::{Answer, Call, DONE};
use super::filter::only_on_x86;
use super::rights::as_keeper;
use super::ruleset::open_resolved;
use super::supervisor::Task;
use crate::sandbox::seccomp::ArgumentTest::{Is, Masked};
use crate::sandbox::seccomp::BpfProgram;

const LINK: c_long = only_on_x86(86);
const UNLINK: c_long = only_on_x86(87);

pub(super) const CALLS: [c_long; 5] = [SYS_openat, LINK, UNLINK, SYS_linkat, SYS_unlinkat];

pub(super) fn add_rules(filter: &mut BpfProgram) {
    let by_path = Is(0, AT_FDCWD as u32);
    // `shm_open` and `sem_open` follow no link. Programs that walk a tree do neither, but add one of the other flags.
    let telling = O_NOFOLLOW | libc::O_DIRECTORY | libc::O_PATH | libc::O_NOCTTY | libc::O_NONBLOCK;
    filter.supervise_if(SYS_openat, &[Masked(2, telling as u32, O_NOFOLLOW as u32), by_path]);
    // `sem_open` makes a semaphore under a temporary name, and then links it.
    let (telling, new) = (O_ACCMODE | O_CREAT | O_EXCL, O_RDWR | O_CREAT | O_EXCL);
    filter.supervise_if(SYS_openat, &[Masked(2, telling as u32, new as u32), by_path]);
    if cfg!(target_arch = "x86_64") {
        filter.supervise(&[LINK, UNLINK]);
    } else {
        filter.supervise_if(SYS_linkat, &[by_path, Is(4, 0)]);
        filter.supervise_if(SYS_unlinkat, &[by_path, Is(2, 0)]);
    }
}

pub(super) fn decide(call: &Call, task: &Task) -> Result<Answer, Errno> {
    let [path, new_path] = if matches!(call.number(), LINK | UNLINK) { [0, 1] } else { [1, 3] };
    let Some(name) = name_in_dev_shm(call, path) else { return Ok(Answer::Continue) };
    task.mark.check(call.thread())?;
    let dir = open_dir(task)?;
    match call.number() {
        SYS_openat => return open(call, &dir, name),
        UNLINK | SYS_unlinkat => unlinkat(&dir, name, AtFlags::empty())?,
        _ => linkat(&dir, name, &dir, name_in_dev_shm(call, new_path).ok_or(Errno::XDEV)?, AtFlags::empty())?,
    }
    Ok(DONE)
}

fn name_in_dev_shm(call: &Call, argument: usize) -> Option<CString> {
    let path = call.path(argument).ok()?;
    let name = path.to_bytes().strip_prefix(b"/dev/shm/")?;
    if name.contains(&b'/') || matches!(name, b"" | b"." | b"..") {
        return None;
    }
    CString::new(name).ok()
}

fn open_dir(task: &Task) -> Result<OwnedFd, Errno> {
    let (path, guest) = (&task.grants.shared_memory_dir, geteuid());
    match open_resolved(path) {
        Err(Errno::NOENT) => {}
        opened => return opened,
    }
    // A guest of another account cannot write to the run directory itself, so it cannot put a link there either.
    as_keeper(|| {
        mkdir(path, Mode::RWXU)?;
        if task.account.is_some() { chown(path, Some(guest), None) } else { Ok(()) }
    })?;
    open_resolved(path)
}

fn open(call: &Call, dir: &OwnedFd, name: CString) -> Result<Answer, Errno> {
    let asked = OFlags::from_bits_retain(call.int(2).cast_unsigned());
    let flags = asked & (OFlags::ACCMODE | OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC);
    // The guest may have put a link or a pipe there.
    let guarded = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = openat(dir, name, guarded, Mode::from_raw_mode(call.int(3).cast_unsigned() & 0o777))?;
    fcntl_setfl(&file, asked & OFlags::APPEND)?;
    let added = call.listener.add_fd(&call.notification, file.as_fd(), None, asked.contains(OFlags::CLOEXEC));
    added.map(Answer::Return)
}
