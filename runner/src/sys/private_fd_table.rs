//! Writes files that no child of the keeper can be holding open.
//!
//! A child has a copy of the keeper's descriptors until its `exec` is through, which on a loaded machine can be
//! long after the keeper has closed its own. Linux will not run a file that anyone has open for writing.

use std::hash::RandomState;
use std::path::Path;
use std::sync::RwLock;
use std::{fs, io, thread};

use files::tree::own_descriptors;

use super::low_fds::{CAN_COPY_PART, close_from};
use super::{check_status, close_listed};

/// Each spawn that copies all of the keeper's descriptors holds this lock for reading.
pub(super) static COPYING: RwLock<()> = RwLock::new(());

/// Runs `work` on a thread with a table of descriptors of its own.
///
/// `work` must use no descriptor that was open before, and keep none that it opens.
/// It finds its own in [`own_descriptors`], since `/proc/self/fd` lists those of the first thread.
pub(crate) fn with_private_files<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    // Before Linux 3.17 a hash map's seed comes from a file, which is opened once for all threads.
    let _ = RandomState::new();
    let on_own_thread = || {
        let is_private = leave_table();
        let result = work();
        if !is_private {
            // Some old containers forbid it. The next best thing is to wait for the children that have copies.
            drop(COPYING.write());
        }
        result
    };
    thread::scope(|scope| {
        let worker = thread::Builder::new().spawn_scoped(scope, on_own_thread)?;
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Gives the thread a table of its own, if it can. The copies are closed, or other runs' pipes would never end.
fn leave_table() -> bool {
    if *CAN_COPY_PART {
        return close_from(3, libc::CLOSE_RANGE_UNSHARE).is_ok();
    }
    // SAFETY: the call reads no memory, and this thread owns no descriptor.
    let is_private = check_status(unsafe { libc::unshare(libc::CLONE_FILES) }.into()).is_ok();
    if is_private {
        let is_random =
            |entry: &Path| fs::read_link(entry).is_ok_and(|file| file == Path::new("/dev/urandom"));
        let _ = close_listed(&own_descriptors(), is_random);
    }
    is_private
}
