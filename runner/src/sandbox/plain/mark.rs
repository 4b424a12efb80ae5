//! Tells a task's processes from all others, by a number that they inherit.
//!
//! The number is the hard limit on file locks, which Linux has not enforced since 2.4. Unlike a parent, a session or
//! a variable, it stays with a process whatever that does, and can only be lowered. Each task's number is higher than
//! the last, so a process that has outlived one task cannot pass for a later one's.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, fs};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, setrlimit};
use uuid::Uuid;

/// The number of one task.
#[derive(Clone, Copy)]
pub(crate) struct TaskMark(u64);

impl TaskMark {
    pub(super) fn next() -> Self {
        // The random start keeps the tasks of different keepers apart.
        static NEXT: LazyLock<AtomicU64> =
            LazyLock::new(|| AtomicU64::new(1 << 61 | Uuid::new_v4().as_u64_pair().1 & ((1 << 60) - 1)));
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// Marks the calling process. It makes only a system call.
    pub fn apply(self) -> Result<(), Errno> {
        setrlimit(Resource::Locks, Rlimit { current: Some(self.0), maximum: Some(self.0) })
    }

    /// Fails with `ESRCH` if there is no such process or thread, and with `EPERM` if it is not the task's.
    pub(super) fn check(self, id: i32) -> Result<(), Errno> {
        let limits = fs::read_to_string(format!("/proc/{id}/limits")).map_err(|_| Errno::SRCH)?;
        let values =
            limits.lines().find_map(|line| line.strip_prefix("Max file locks")).ok_or(Errno::SRCH)?;
        let hard = values.split_whitespace().nth(1).and_then(|hard| hard.parse().ok());
        if hard == Some(self.0) { Ok(()) } else { Err(Errno::PERM) }
    }
}

impl fmt::Display for TaskMark {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
