//! Lets other threads ask a run's thread to stop or suspend the run.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use common::Exit;

use super::waker::PollWaker;
use crate::sys::SpawnAbort;

/// The requests to stop or suspend one run.
pub(super) struct RunControl {
    exit: OnceLock<Exit>,
    is_suspended: AtomicBool,
    is_withdrawn: AtomicBool,
    /// Wakes the run's thread when there is a new request.
    pub waker: PollWaker,
    pub spawn_abort: SpawnAbort,
}

impl RunControl {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            exit: OnceLock::new(),
            is_suspended: false.into(),
            is_withdrawn: false.into(),
            waker: PollWaker::new()?,
            spawn_abort: SpawnAbort::default(),
        })
    }

    /// Asks the run to stop, and to end with `exit`. Only the first such request counts.
    pub fn request(&self, exit: Exit) {
        if self.exit.set(exit).is_ok() {
            self.spawn_abort.abort();
            self.waker.wake();
        }
    }

    pub fn requested(&self) -> Option<&Exit> {
        self.exit.get()
    }

    /// Asks that the run be given back, unless its command begins first.
    pub fn withdraw(&self) {
        self.is_withdrawn.store(true, Ordering::SeqCst);
    }

    /// How the run must end, if its command has not begun yet and should not.
    pub fn instead_of_starting(&self) -> Option<Exit> {
        self.requested().cloned().or(self.is_withdrawn.load(Ordering::SeqCst).then_some(Exit::Returned))
    }

    pub fn is_suspended(&self) -> bool {
        self.is_suspended.load(Ordering::SeqCst)
    }

    pub fn suspend(&self, is_suspended: bool) {
        if self.is_suspended.swap(is_suspended, Ordering::SeqCst) != is_suspended {
            self.waker.wake();
        }
    }
}
