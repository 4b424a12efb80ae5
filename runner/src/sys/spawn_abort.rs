//! Lets another thread end a child that has yet to exec.
//!
//! The thread that starts a child sleeps until then, and a child can be stuck for ever on a mount that hangs.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

const NO_CHILD: i32 = 0;
const ABORTED: i32 = -1;
const FINISHED: i32 = -2;

/// The handle by which a spawn is aborted. It holds one of the states above, or the child's id.
#[derive(Default)]
pub(crate) struct SpawnAbort(AtomicI32);

impl SpawnAbort {
    /// Kills the child, or keeps it from going on if it has yet to be born. Does nothing once the start is over.
    pub fn abort(&self) {
        let before = self.0.fetch_update(SeqCst, SeqCst, |state| (state != FINISHED).then_some(ABORTED));
        if let Some(child) = before.ok().filter(|&state| state > 0).and_then(Pid::from_raw) {
            let _ = kill_process(child, Signal::KILL);
        }
    }

    /// Call it before the child is reaped. Returns whether the start was aborted.
    pub fn finish(&self) -> bool {
        self.0.swap(FINISHED, SeqCst) == ABORTED
    }

    /// Names the process that an abort kills. Call it before anything that can hang.
    pub fn announce(&self, child: Pid) -> Result<(), Errno> {
        let claim = |state| (state != ABORTED).then_some(child.as_raw_pid());
        self.0.fetch_update(SeqCst, SeqCst, claim).map(drop).or(Err(Errno::CANCELED))
    }

    /// Call it before a child that has failed is reaped.
    pub fn withdraw(&self, child: Pid) {
        let _ = self.0.compare_exchange(child.as_raw_pid(), NO_CHILD, SeqCst, SeqCst);
    }
}
