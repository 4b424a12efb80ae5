//! Stands in for an old Linux, by refusing the system calls that it lacks.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// The variable that holds the number of the old kernel's last call.
pub const VARIABLE: &str = "GRIDLB_TEST_LAST_CALL";

/// If [`VARIABLE`] is set, starts this program again as on that kernel.
pub fn imitate_if_asked() {
    if let Ok(last) = env::var(VARIABLE) {
        refuse_calls_after(last.parse().unwrap());
        // glibc has already found those calls here, and would abort on losing one.
        panic!("{}", Command::new(crate::test_site::EXE).env_remove(VARIABLE).exec());
    }
}

/// From here on, each later call fails as an unknown one does, in this process and all below it.
fn refuse_calls_after(last: u32) {
    load_filter(&[load(NUMBER), unless(BPF_JGT, last, 1), fail(libc::ENOSYS), ALLOW], 0);
}

// Offsets into the kernel's `seccomp_data`.
pub const NUMBER: u32 = 0;
pub const SECOND_ARGUMENT: u32 = 24;

pub const ALLOW: sock_filter = step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0);

pub fn load(offset: u32) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, offset, 0)
}

/// Skips this many steps unless the test holds.
pub fn unless(test: u32, value: u32, skipped: u8) -> sock_filter {
    step(BPF_JMP | test, value, skipped)
}

pub fn fail(errno: i32) -> sock_filter {
    step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0)
}

const fn step(code: u32, k: u32, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf, k }
}

#[allow(unsafe_code)]
pub fn load_filter(filter: &[sock_filter], flags: libc::c_ulong) {
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is live, and the kernel only reads it.
    assert!(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) } >= 0);
}
