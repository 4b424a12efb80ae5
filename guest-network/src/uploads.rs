//! Counts the connections that may still hold bytes of the guest's, which the end of the process would lose.

use std::net::TcpListener;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How often to look whether the connections that wait at a listener have been accepted.
const BACKLOG_POLL_INTERVAL: Duration = Duration::from_millis(1);

static UNFINISHED: Mutex<usize> = Mutex::new(0);
static ALL_FINISHED: Condvar = Condvar::new();
static WATCHED: Mutex<Vec<Weak<TcpListener>>> = Mutex::new(Vec::new());

/// Waits until the guest has closed each connection, and the host's kernel has all that it sent. Returns whether that
/// happened in time.
///
/// Call it after the guest's last process has ended, and before this process does. It returns at once if there is
/// nothing to wait for. A connection that is cut short is reset.
pub fn finish_uploads(timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    while has_backlog() {
        if Instant::now() >= deadline {
            return false;
        }
        thread::sleep(BACKLOG_POLL_INTERVAL);
    }
    let timeout = deadline.saturating_duration_since(Instant::now());
    let count = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
    let waited = ALL_FINISHED.wait_timeout_while(count, timeout, |count| *count > 0);
    *waited.unwrap_or_else(PoisonError::into_inner).0 == 0
}

fn has_backlog() -> bool {
    let watched = WATCHED.lock().unwrap_or_else(PoisonError::into_inner);
    watched.iter().filter_map(Weak::upgrade).any(|listener| {
        poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    })
}

/// Until this is dropped, the connections that a listener has yet to accept count as unfinished. A guest can connect,
/// send and end before then.
pub struct BacklogWatch {
    _listener: Arc<TcpListener>,
}

impl BacklogWatch {
    pub fn new(listener: &TcpListener) -> io::Result<Self> {
        let listener = Arc::new(listener.try_clone()?);
        WATCHED.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&listener));
        Ok(Self { _listener: listener })
    }
}

/// Counts as unfinished until it is dropped. Begin it before the guest can send, or before its connection leaves a
/// watched backlog.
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
