//! Builds the seccomp filter, which refuses the system calls by which a guest could reach past Landlock.

use std::ffi::c_long;

use libc::{EACCES, ENOSYS, EOPNOTSUPP, EPERM, sock_filter};

use crate::sandbox::seccomp::{ArgumentTest, BpfProgram};

// Calls too new for libc. They have the same numbers on all machines.
const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const REMOVEXATTRAT: c_long = 466;
const FILE_SETATTR: c_long = 469;

#[cfg(target_arch = "x86_64")]
const OLD_METADATA_CALLS: &[c_long] = &[
    libc::SYS_chmod,
    libc::SYS_chown,
    libc::SYS_lchown,
    libc::SYS_utime,
    libc::SYS_utimes,
    libc::SYS_futimesat,
];
#[cfg(not(target_arch = "x86_64"))]
const OLD_METADATA_CALLS: &[c_long] = &[];

/// What the filter must also refuse, because neither Landlock nor a namespace covers it for this guest.
#[derive(Clone, Copy)]
pub(super) struct ExtraRestrictions {
    pub unix_sockets: bool,
    pub metadata: bool,
    pub truncate: bool,
    pub system_v: bool,
}

pub(super) fn compile(extra: ExtraRestrictions) -> Vec<sock_filter> {
    let mut filter = BpfProgram::for_any_guest();
    // A sibling of the main process would escape the keeper.
    filter.refuse_if(libc::SYS_clone, ArgumentTest::AnyBit(0, libc::CLONE_PARENT as u32), EPERM);
    only_on_itself(&mut filter);
    if extra.unix_sockets {
        filter.refuse_if(libc::SYS_socket, ArgumentTest::Is(0, libc::AF_UNIX as u32), EACCES);
        // Half of a datagram pair can send to any address. Of the types, only DGRAM and RAW have this bit.
        filter.refuse_if(libc::SYS_socketpair, ArgumentTest::AnyBit(1, libc::SOCK_DGRAM as u32), EACCES);
    }
    if extra.metadata {
        no_metadata(&mut filter);
    }
    if extra.truncate {
        filter.refuse(&[libc::SYS_truncate], EACCES);
    }
    if extra.system_v {
        filter.refuse(&[libc::SYS_shmget, libc::SYS_shmat, libc::SYS_shmctl], ENOSYS);
        filter.refuse(&[libc::SYS_semget, libc::SYS_semop, libc::SYS_semtimedop, libc::SYS_semctl], ENOSYS);
        filter.refuse(&[libc::SYS_msgget, libc::SYS_msgsnd, libc::SYS_msgrcv, libc::SYS_msgctl], ENOSYS);
        filter.refuse(&[libc::SYS_mq_open, libc::SYS_mq_unlink], ENOSYS);
    }
    filter.finish()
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

/// A filter cannot read a path, so the forms that take one go. Those that take a descriptor stay, since
/// Landlock has decided what can be opened; but they cannot open a file up to other accounts.
fn no_metadata(filter: &mut BpfProgram) {
    filter.refuse(OLD_METADATA_CALLS, EPERM);
    filter.refuse(&[libc::SYS_fchmodat, FCHMODAT2, libc::SYS_fchownat, FILE_SETATTR], EPERM);
    filter.refuse_if(
        libc::SYS_fchmod,
        ArgumentTest::AnyBit(1, libc::S_ISUID | libc::S_ISGID | libc::S_IWOTH),
        EPERM,
    );
    filter.refuse_if(libc::SYS_utimensat, ArgumentTest::IsNot(1, 0), EPERM);
    filter.refuse_if(libc::SYS_utimensat, ArgumentTest::HighHalfSet(1), EPERM);
    filter.refuse(&[libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr, SETXATTRAT], EOPNOTSUPP);
    filter.refuse(
        &[libc::SYS_removexattr, libc::SYS_lremovexattr, libc::SYS_fremovexattr, REMOVEXATTRAT],
        EOPNOTSUPP,
    );
}
