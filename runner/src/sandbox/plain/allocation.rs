//! Refuses to allocate so much of a disk at one stroke that the guest would pass its share before anyone could look.

use rustix::io::Errno;

use super::Grants;
use super::call::{Answer, Call};
use crate::sandbox::seccomp::ArgumentTest::Masked;
use crate::sandbox::seccomp::BpfProgram;

/// The filter serves one task after another, so it cannot hold the limit itself.
pub(super) fn add_rules(filter: &mut BpfProgram) {
    filter.supervise_if(libc::SYS_fallocate, &[Masked(1, libc::FALLOC_FL_PUNCH_HOLE as u32, 0)]);
}

pub(super) fn decide(call: &Call, grants: &Grants) -> Result<Answer, Errno> {
    if call.long(3) > grants.largest_allocation { Err(Errno::OPNOTSUPP) } else { Ok(Answer::Continue) }
}
