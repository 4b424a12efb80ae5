//! Counts the connections that may still hold bytes of the guest's, which the end of the process would lose.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

static UNFINISHED: Mutex<usize> = Mutex::new(0);
static ALL_FINISHED: Condvar = Condvar::new();

/// Waits until the guest has closed each connection, and the host's kernel has all that it sent. Returns whether that
/// happened in time.
///
/// Call it after the guest's last process has ended, and before this process does. It returns at once if there is
/// nothing to wait for. A connection that is cut short is reset.
pub fn finish_uploads(timeout: Duration) -> bool {
    let count = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
    let waited = ALL_FINISHED.wait_timeout_while(count, timeout, |count| *count > 0);
    *waited.unwrap_or_else(PoisonError::into_inner).0 == 0
}

/// Counts as unfinished until it is dropped.
pub struct Upload(());

impl Upload {
    pub fn begin() -> Self {
        *UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        Self(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let mut count = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
        *count -= 1;
        if *count == 0 {
            ALL_FINISHED.notify_all();
        }
    }
}
