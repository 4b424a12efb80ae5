//! Wakes a thread that is polling descriptors.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};

/// An `eventfd` that one thread polls and another signals.
pub(super) struct PollWaker(OwnedFd);

impl PollWaker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// The descriptor is readable from a call of [`Self::wake`] until the next of [`Self::reset`].
    pub fn fd(&self) -> &OwnedFd {
        &self.0
    }

    pub fn wake(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}
