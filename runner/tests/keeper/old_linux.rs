//! Stands in for the oldest Linux that gridlb runs on.

use libc::{BPF_ABS, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// From here on, each system call that Linux 3.10 lacks fails as it does there, in this process and all below it.
#[allow(unsafe_code)]
pub fn refuse_newer_calls() {
    let step = |code: u32, k: u32, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JGT, libc::SYS_finit_module as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is live, and the kernel only reads it.
    assert_eq!(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &program) }, 0);
}
