//! Lets a guest choose the cores of its own task's threads, and of no others.

use libc::SYS_sched_setaffinity;
use rustix::io::Errno;

use super::TaskMark;
use super::call::{Answer, Call, DONE};
use crate::sandbox::seccomp::{ArgumentTest, BpfProgram};
use crate::sys;

/// The kernel has at most 8192 cores, and ignores the rest of a mask.
const MAX_MASK_BYTES: u32 = 1024;

pub(super) fn add_rules(filter: &mut BpfProgram) {
    filter.supervise_if(SYS_sched_setaffinity, &[ArgumentTest::IsNot(0, 0)]);
}

pub(super) fn decide(call: &Call, mark: TaskMark) -> Result<Answer, Errno> {
    let mut mask = vec![0; call.int(1).cast_unsigned().min(MAX_MASK_BYTES) as usize];
    call.read(2, &mut mask)?;
    mark.check(call.int(0))?;
    sys::set_affinity(call.int(0), &mask).map(|()| DONE)
}
