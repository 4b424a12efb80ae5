//! Builds the seccomp filter, which refuses the system calls by which a guest could reach past Landlock.

use std::ffi::{c_int, c_long};

use libc::{EACCES, ENOSYS, EOPNOTSUPP, EPERM, sock_filter};

/// The kernel's `AUDIT_ARCH` for this machine. Both are little-endian.
pub(super) const ARCH: Option<u32> = if cfg!(target_arch = "x86_64") {
    Some(0xc000_003e)
} else if cfg!(target_arch = "aarch64") {
    Some(0xc000_00b7)
} else {
    None
};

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
    let mut filter = BpfProgram::native_only();
    // The operations of `io_uring` would bypass this filter. Programs fall back to other calls on ENOSYS.
    filter.refuse(&[libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register], ENOSYS);
    filter.refuse(&[libc::SYS_add_key, libc::SYS_request_key, libc::SYS_keyctl], ENOSYS);
    // A sibling of the main process would escape the keeper. The flags of `clone3` cannot be read here.
    filter.refuse(&[libc::SYS_clone3], ENOSYS);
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
    filter.0.push(ALLOW);
    filter.0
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

/// A test of one argument, given by its position. All but the last look at its low 32 bits.
enum ArgumentTest {
    Is(u32, u32),
    IsNot(u32, u32),
    AnyBit(u32, u32),
    HighHalfSet(u32),
}

/// A program in classic BPF. Between rules, the accumulator holds the call's number.
struct BpfProgram(Vec<sock_filter>);

// Offsets into the kernel's `seccomp_data`.
const NUMBER: u32 = 0;
const MACHINE: u32 = 4;
const ARGUMENTS: u32 = 16;

const ALLOW: sock_filter = statement(libc::BPF_RET, libc::SECCOMP_RET_ALLOW);

impl BpfProgram {
    /// The 32-bit interfaces number their calls differently, and would pass every rule.
    fn native_only() -> Self {
        const X32: u32 = 0x4000_0000;
        Self(vec![
            load(MACHINE),
            jump(libc::BPF_JEQ, ARCH.unwrap_or(0), 1, 0),
            statement(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS),
            load(NUMBER),
            jump(libc::BPF_JGE, X32, 0, 1),
            fail(ENOSYS),
        ])
    }

    fn refuse(&mut self, calls: &[c_long], errno: c_int) {
        self.0.extend(calls.iter().flat_map(|&call| [jump(libc::BPF_JEQ, call as u32, 0, 1), fail(errno)]));
    }

    fn refuse_if(&mut self, call: c_long, test: ArgumentTest, errno: c_int) {
        let (offset, branch) = match test {
            ArgumentTest::Is(argument, value) => (8 * argument, jump(libc::BPF_JEQ, value, 0, 1)),
            ArgumentTest::IsNot(argument, value) => (8 * argument, jump(libc::BPF_JEQ, value, 1, 0)),
            ArgumentTest::AnyBit(argument, bits) => (8 * argument, jump(libc::BPF_JSET, bits, 0, 1)),
            ArgumentTest::HighHalfSet(argument) => (8 * argument + 4, jump(libc::BPF_JEQ, 0, 1, 0)),
        };
        let rule = [load(ARGUMENTS + offset), branch, fail(errno), load(NUMBER)];
        self.0.push(jump(libc::BPF_JEQ, call as u32, 0, rule.len() as u8));
        self.0.extend(rule);
    }
}

const fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset)
}

fn fail(errno: c_int) -> sock_filter {
    statement(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32)
}

/// Skips `if_true` or `if_false` instructions.
fn jump(test: u32, k: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { jt: if_true, jf: if_false, ..statement(libc::BPF_JMP | test, k) }
}
