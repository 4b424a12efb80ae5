//! Starts a child in a cgroup. To move it there afterwards can take many milliseconds.

use std::ffi::{c_int, c_long, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::LazyLock;

use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Guests' seccomp filters refuse `clone3`, whose flags they cannot read, and the thread that starts a guest is under
/// that filter already. So the filter lets a call pass that has this secret for its unused third and fourth arguments.
/// A guest can read neither the filter nor this process's memory.
pub(crate) static CLONE3_KEY: LazyLock<[u64; 2]> =
    LazyLock::new(|| uuid::Uuid::new_v4().as_u64_pair().into());

type ChildMain = extern "C" fn(*mut c_void) -> c_int;

/// The kernel's `clone_args`.
#[derive(Default)]
#[repr(C)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

/// Works like libc's `clone`, with `SIGCHLD` as the signal. It needs Linux 5.7.
///
/// # Safety
///
/// `flags` must include `CLONE_VFORK`, and `main` must be safe to call with `argument` in such a child.
pub(super) unsafe fn clone_into_cgroup(
    cgroup: BorrowedFd,
    flags: c_int,
    stack: &mut [MaybeUninit<u128>],
    (main, argument): (ChildMain, *mut c_void),
    pidfd: &mut c_int,
) -> Result<c_int, Errno> {
    let args = CloneArgs {
        flags: u64::from(flags.cast_unsigned()) | CLONE_INTO_CGROUP,
        pidfd: std::ptr::from_mut(pidfd) as u64,
        exit_signal: libc::SIGCHLD as u64,
        stack: stack.as_mut_ptr() as u64,
        stack_size: size_of_val(stack) as u64,
        cgroup: cgroup.as_raw_fd() as u64,
        ..CloneArgs::default()
    };
    // SAFETY: the stack and the place for the pidfd are live, and the caller answers for the rest.
    let result = unsafe { clone3(&args, *CLONE3_KEY, main, argument) };
    if result < 0 { Err(Errno::from_raw_os_error(-result as i32)) } else { Ok(result as c_int) }
}

/// Moves the calling process into a cgroup, where the kernel could not start it there.
pub(super) fn enter_cgroup(cgroup: BorrowedFd) -> Result<(), Errno> {
    let procs = openat(cgroup, c"cgroup.procs", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(procs, b"0").map(drop)
}

/// libc has no wrapper for this call. The child wakes on its new stack, so it cannot return into compiled code.
#[cfg(target_arch = "x86_64")]
unsafe fn clone3(args: &CloneArgs, key: [u64; 2], main: ChildMain, argument: *mut c_void) -> c_long {
    let result;
    // SAFETY: the parent sees one system call. The child calls `main` on an aligned stack, and exits.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r13",
            "call r12",
            "mov edi, eax",
            "mov eax, {exit}",
            "syscall",
            "2:",
            exit = const libc::SYS_exit,
            inout("rax") libc::SYS_clone3 => result,
            in("rdi") args,
            in("rsi") size_of::<CloneArgs>(),
            in("rdx") key[0],
            in("r10") key[1],
            in("r12") main,
            in("r13") argument,
            out("rcx") _,
            out("r11") _,
        );
    }
    result
}

#[cfg(target_arch = "aarch64")]
unsafe fn clone3(args: &CloneArgs, key: [u64; 2], main: ChildMain, argument: *mut c_void) -> c_long {
    let result;
    // SAFETY: the parent sees one system call. The child calls `main` on an aligned stack, and exits.
    unsafe {
        std::arch::asm!(
            "svc 0",
            "cbnz x0, 2f",
            "mov x0, x10",
            "blr x9",
            "mov x8, {exit}",
            "svc 0",
            "2:",
            exit = const libc::SYS_exit,
            inout("x0") std::ptr::from_ref(args) as c_long => result,
            in("x1") size_of::<CloneArgs>(),
            in("x2") key[0],
            in("x3") key[1],
            in("x8") libc::SYS_clone3,
            in("x9") main,
            in("x10") argument,
        );
    }
    result
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
unsafe fn clone3(_: &CloneArgs, _: [u64; 2], _: ChildMain, _: *mut c_void) -> c_long {
    -c_long::from(libc::ENOSYS)
}
