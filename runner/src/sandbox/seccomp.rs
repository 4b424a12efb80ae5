//! Builds seccomp filters, and holds the rules that every sandbox has.

use std::ffi::{c_int, c_long};

use libc::{EACCES, ENOSYS, EPERM, sock_filter};

use crate::sys::CLONE3_KEY;

/// The kernel's `AUDIT_ARCH` for this machine. Both are little-endian.
pub(super) const ARCH: Option<u32> = if cfg!(target_arch = "x86_64") {
    Some(0xc000_003e)
} else if cfg!(target_arch = "aarch64") {
    Some(0xc000_00b7)
} else {
    None
};

/// A test of the low 32 bits of one argument, given by its position.
#[derive(Clone, Copy)]
pub(super) enum ArgumentTest {
    Is(u32, u32),
    IsNot(u32, u32),
    AnyBit(u32, u32),
    /// The bits in the mask, which comes first, have this value.
    Masked(u32, u32, u32),
}

/// A program in classic BPF. Between rules, the accumulator holds the call's number.
pub(super) struct BpfProgram(Vec<sock_filter>);

// Offsets into the kernel's `seccomp_data`.
const NUMBER: u32 = 0;
const MACHINE: u32 = 4;
const ARGUMENTS: u32 = 16;

/// `FS_IOC_RESVSP`, `FS_IOC_RESVSP64` and `FS_IOC_ZERO_RANGE` work like `fallocate`, with a length that no filter sees.
const ALLOCATING_IOCTLS: [u32; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];

const ALLOW: sock_filter = statement(libc::BPF_RET, libc::SECCOMP_RET_ALLOW);
const NOTIFY: sock_filter = statement(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF);

impl BpfProgram {
    /// Begins a filter with the rules that hold in every sandbox.
    pub fn for_any_guest() -> Self {
        let mut filter = Self::native_only();
        // The operations of `io_uring` would bypass the filter. Programs fall back to other calls on ENOSYS.
        filter.refuse(
            &[libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register],
            ENOSYS,
        );
        // Keyrings and the kernel's log belong to the account and the machine, whatever the namespace.
        filter.refuse(&[libc::SYS_add_key, libc::SYS_request_key, libc::SYS_keyctl], ENOSYS);
        filter.refuse(&[libc::SYS_syslog, libc::SYS_bpf], EPERM);
        // Process -1 stands for all that run on a core.
        filter.refuse_if(libc::SYS_perf_event_open, ArgumentTest::Is(1, u32::MAX), EACCES);
        // A user namespace would open much more of the kernel to a guest. The flags of `clone3` cannot be read here.
        filter.refuse_without_key(libc::SYS_clone3, *CLONE3_KEY, ENOSYS);
        for call in [libc::SYS_clone, libc::SYS_unshare] {
            filter.refuse_if(call, ArgumentTest::AnyBit(0, libc::CLONE_NEWUSER as u32), EPERM);
        }
        for request in ALLOCATING_IOCTLS {
            filter.refuse_if(libc::SYS_ioctl, ArgumentTest::Is(1, request), libc::EOPNOTSUPP);
        }
        filter
    }

    /// Refuses to allocate more than `most` bytes of a disk at one stroke. The answer is that of a file system that
    /// cannot do so at all, and `posix_fallocate` then writes the file instead.
    pub fn limit_allocations(&mut self, most: u64) {
        const MODE: u32 = ARGUMENTS + 8;
        const LENGTH: u32 = ARGUMENTS + 24;
        let (high, low) = ((most >> 32) as u32, most as u32);
        self.0.extend([
            jump(libc::BPF_JEQ, libc::SYS_fallocate as u32, 0, 9),
            load(MODE),
            jump(libc::BPF_JSET, libc::FALLOC_FL_PUNCH_HOLE as u32, 6, 0),
            load(LENGTH + 4),
            jump(libc::BPF_JGT, high, 3, 0),
            jump(libc::BPF_JEQ, high, 0, 3),
            load(LENGTH),
            jump(libc::BPF_JGT, low, 0, 1),
            fail(libc::EOPNOTSUPP),
            load(NUMBER),
        ]);
    }

    /// Refuses the call unless its third and fourth arguments are `key`. Every wrong key takes the same steps, so the
    /// time that they take gives nothing away.
    fn refuse_without_key(&mut self, call: c_long, key: [u64; 2], errno: c_int) {
        let mut rule = vec![statement(libc::BPF_LDX | libc::BPF_IMM, 0)];
        let words = key.into_iter().flat_map(|half| [half as u32, (half >> 32) as u32]);
        for (offset, word) in (16..).step_by(4).zip(words) {
            // The index register gathers all the bits that differ.
            rule.extend([
                load(ARGUMENTS + offset),
                statement(libc::BPF_ALU | libc::BPF_XOR | libc::BPF_K, word),
                statement(libc::BPF_ALU | libc::BPF_OR | libc::BPF_X, 0),
                statement(libc::BPF_MISC | libc::BPF_TAX, 0),
            ]);
        }
        rule.extend([jump(libc::BPF_JEQ, 0, 1, 0), fail(errno), load(NUMBER)]);
        self.0.push(jump(libc::BPF_JEQ, call as u32, 0, rule.len() as u8));
        self.0.extend(rule);
    }

    /// Ends the filter, allowing all that it has not refused.
    pub fn finish(mut self) -> Vec<sock_filter> {
        self.0.push(ALLOW);
        self.0
    }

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

    pub fn refuse(&mut self, calls: &[c_long], errno: c_int) {
        self.0.extend(calls.iter().flat_map(|&call| [jump(libc::BPF_JEQ, call as u32, 0, 1), fail(errno)]));
    }

    /// Refuses the call unless the low 32 bits of its argument at this position are one of `allowed`.
    pub fn refuse_unless(&mut self, call: c_long, argument: u32, allowed: &[u32], errno: c_int) {
        let count = allowed.len() as u8;
        self.0.extend([jump(libc::BPF_JEQ, call as u32, 0, count + 3), load(ARGUMENTS + 8 * argument)]);
        for (&value, to_the_end) in allowed.iter().zip((1..=count).rev()) {
            self.0.push(jump(libc::BPF_JEQ, value, to_the_end, 0));
        }
        self.0.extend([fail(errno), load(NUMBER)]);
    }

    pub fn refuse_if(&mut self, call: c_long, test: ArgumentTest, errno: c_int) {
        self.add_rule(call, &[test], fail(errno));
    }

    pub fn refuse_if_all(&mut self, call: c_long, tests: &[ArgumentTest], errno: c_int) {
        self.add_rule(call, tests, fail(errno));
    }

    /// Holds these calls back for the filter's listener.
    pub fn supervise(&mut self, calls: &[c_long]) {
        self.0.extend(calls.iter().flat_map(|&call| [jump(libc::BPF_JEQ, call as u32, 0, 1), NOTIFY]));
    }

    /// Holds the call back for the filter's listener if it passes all of the tests.
    pub fn supervise_if(&mut self, call: c_long, tests: &[ArgumentTest]) {
        self.add_rule(call, tests, NOTIFY);
    }

    /// The rule is built from its end, so that each test knows how far to skip when it fails.
    fn add_rule(&mut self, call: c_long, tests: &[ArgumentTest], verdict: sock_filter) {
        let argument = |position: u32| load(ARGUMENTS + 8 * position);
        let mut rule = vec![verdict];
        for &test in tests.iter().rev() {
            let rest = rule.len() as u8;
            let steps = match test {
                ArgumentTest::Is(at, value) => vec![argument(at), jump(libc::BPF_JEQ, value, 0, rest)],
                ArgumentTest::IsNot(at, value) => vec![argument(at), jump(libc::BPF_JEQ, value, rest, 0)],
                ArgumentTest::AnyBit(at, bits) => vec![argument(at), jump(libc::BPF_JSET, bits, 0, rest)],
                ArgumentTest::Masked(at, mask, value) => {
                    let masking = statement(libc::BPF_ALU | libc::BPF_AND, mask);
                    vec![argument(at), masking, jump(libc::BPF_JEQ, value, 0, rest)]
                }
            };
            rule.splice(..0, steps);
        }
        rule.push(load(NUMBER));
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
