//! Builds the seccomp filter, which refuses or holds back the system calls by which a guest could reach past Landlock.

use std::ffi::c_long;
use std::sync::LazyLock;

use landlock::ABI;
use libc::{EACCES, ENOSYS, EPERM, sock_filter};

use super::ruleset::HAS_SCOPES;
use super::{affinity, allocation, metadata, shared_memory, signals, sockets, watches};
use crate::sandbox::LANDLOCK;
use crate::sandbox::seccomp::{ArgumentTest, BpfProgram};

const OPEN: c_long = only_on_x86(2);
const F_SETDELEG: u32 = 1040;

/// The filter of every plain guest. The first rule that matches a call decides it.
pub(super) static FILTER: LazyLock<Vec<sock_filter>> = LazyLock::new(|| {
    let mut filter = BpfProgram::for_any_guest();
    // A sibling of the main process would escape the keeper.
    filter.refuse_if(libc::SYS_clone, ArgumentTest::AnyBit(0, libc::CLONE_PARENT as u32), EPERM);
    // Once the supervisor had gone, a guest with a listener of its own could let its calls continue.
    let listening = ArgumentTest::AnyBit(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32);
    filter.refuse_if(libc::SYS_seccomp, listening, EPERM);
    // Landlock does not guard the files of namespaces, and a guest would be root in one that its account had made.
    filter.refuse(&[libc::SYS_setns], EPERM);
    // A lease or a delegation on a file would hold up the owner's programs when they use it.
    for command in [libc::F_SETLEASE as u32, F_SETDELEG] {
        filter.refuse_if(libc::SYS_fcntl, ArgumentTest::Is(1, command), EACCES);
    }
    only_on_itself(&mut filter);
    no_named_ipc(&mut filter);
    no_opening_past_landlock(&mut filter);
    if !*HAS_SCOPES {
        signals::add_rules(&mut filter);
    }
    affinity::add_rules(&mut filter);
    allocation::add_rules(&mut filter);
    metadata::add_rules(&mut filter);
    watches::add_rules(&mut filter);
    shared_memory::add_rules(&mut filter);
    sockets::add_rules(&mut filter);
    filter.finish()
});

/// The number of an old call that newer machines lack. There it becomes one that no call has.
pub(super) const fn only_on_x86(number: c_long) -> c_long {
    if cfg!(target_arch = "x86_64") { number } else { -number }
}

/// These calls act on any process of the same account. Process 0 is the caller.
fn only_on_itself(filter: &mut BpfProgram) {
    const IOPRIO_WHO_PROCESS: u32 = 1;
    for call in
        [libc::SYS_prlimit64, libc::SYS_sched_setscheduler, libc::SYS_sched_setparam, libc::SYS_sched_setattr]
    {
        filter.refuse_if(call, ArgumentTest::IsNot(0, 0), EPERM);
    }
    for (call, one_process) in [(libc::SYS_setpriority, 0), (libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS)] {
        filter.refuse_if(call, ArgumentTest::IsNot(0, one_process), EPERM);
        filter.refuse_if(call, ArgumentTest::IsNot(1, 0), EPERM);
    }
}

/// System V objects and message queues are common to the whole machine, and outlive their makers.
fn no_named_ipc(filter: &mut BpfProgram) {
    filter.refuse(&[libc::SYS_shmget, libc::SYS_shmat, libc::SYS_shmctl], ENOSYS);
    filter.refuse(&[libc::SYS_semget, libc::SYS_semop, libc::SYS_semtimedop, libc::SYS_semctl], ENOSYS);
    filter.refuse(&[libc::SYS_msgget, libc::SYS_msgsnd, libc::SYS_msgrcv, libc::SYS_msgctl], ENOSYS);
    filter.refuse(&[libc::SYS_mq_open, libc::SYS_mq_unlink], ENOSYS);
}

/// Landlock judges an `open` by whether it reads or writes, and some do more than that.
fn no_opening_past_landlock(filter: &mut BpfProgram) {
    const MODE_BITS: u32 = 3;
    let truncating = libc::O_TRUNC as u32;
    if *LANDLOCK < ABI::V3 {
        filter.refuse(&[libc::SYS_truncate], EACCES);
    }
    // Its flags cannot be read here. Programs fall back to `openat`.
    filter.refuse(&[libc::SYS_openat2], ENOSYS);
    for (call, flags) in [(OPEN, 1), (libc::SYS_openat, 2)] {
        // This mode does neither, so it opens any file. That is enough for `ioctl` on the owner's terminal or GPU.
        filter.refuse_if(call, ArgumentTest::Masked(flags, MODE_BITS, MODE_BITS), EACCES);
        // `O_TRUNC` empties a file even with `O_RDONLY`. Landlock's early versions do not guard truncation, and later
        // ones do so after the open, by which time a FUSE file system has done it.
        filter.refuse_if(call, ArgumentTest::Masked(flags, MODE_BITS | truncating, truncating), EACCES);
    }
}
