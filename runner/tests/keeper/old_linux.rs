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
#[allow(unsafe_code)]
fn refuse_calls_after(last: u32) {
    let step = |code: u32, k: u32, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JGT, last, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is live, and the kernel only reads it.
    assert_eq!(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) }, 0);
}
