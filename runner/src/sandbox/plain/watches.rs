//! Lets a guest watch only the files that it may read. Landlock does not guard watches, whose events carry names.

use std::ffi::c_long;

use libc::{AT_FDCWD, ENOSYS, SYS_inotify_add_watch};
use rustix::fs::inotify::{WatchFlags, add_watch};
use rustix::io::Errno;

use super::Grants;
use super::call::{Answer, CAN_COPY_FDS, Call, location, path_through};
use super::filter::only_on_x86;
use crate::sandbox::seccomp::BpfProgram;

const INOTIFY_INIT: c_long = only_on_x86(253);

pub(super) fn add_rules(filter: &mut BpfProgram) {
    filter.refuse(&[libc::SYS_fanotify_init], ENOSYS);
    if !*CAN_COPY_FDS {
        // Programs such as `tail -f` poll after this error, but give up if only the watch fails.
        filter.refuse(&[INOTIFY_INIT, libc::SYS_inotify_init1], ENOSYS);
    }
    filter.supervise(&[SYS_inotify_add_watch]);
}

pub(super) fn decide(call: &Call, grants: &Grants) -> Result<Answer, Errno> {
    let inotify = call.copy_fd(call.int(0))?;
    let flags = WatchFlags::from_bits_retain(call.int(2).cast_unsigned());
    let file = call.locate(AT_FDCWD, &call.path(1)?, !flags.contains(WatchFlags::DONT_FOLLOW))?;
    if !grants.may_read(&location(&file)?) {
        return Err(Errno::ACCESS);
    }
    let watch = add_watch(inotify, path_through(&file), flags - WatchFlags::DONT_FOLLOW)?;
    Ok(Answer::Return(watch.into()))
}
