//! Stays with a started run: copies its output, holds it to its limits, and suspends or stops it when asked.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use common::{Exit, JobSpec};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::bell::Bell;
use super::capture::Capture;
use super::memory::Gauge;
use super::procs::{self, Process, Reaper};
use crate::sys::Child;

/// From TERM to KILL.
const GRACE: Duration = Duration::from_secs(5);
/// How often to look at processes whose end wakes nobody.
const GLANCE: Duration = Duration::from_millis(20);

/// Asks a run to stop, and says what its exit will then be. The first request stands. Also suspends it.
pub(super) struct Stop {
    exit: OnceLock<Exit>,
    is_suspended: AtomicBool,
    bell: Bell,
}

impl Stop {
    pub fn new() -> io::Result<Self> {
        Ok(Self { exit: OnceLock::new(), is_suspended: false.into(), bell: Bell::new()? })
    }

    pub fn request(&self, exit: Exit) {
        if self.exit.set(exit).is_ok() {
            self.bell.ring();
        }
    }

    pub fn requested(&self) -> Option<&Exit> {
        self.exit.get()
    }

    pub fn suspend(&self, is_suspended: bool) {
        if self.is_suspended.swap(is_suspended, Ordering::SeqCst) != is_suspended {
            self.bell.ring();
        }
    }
}

pub(super) struct Watch {
    pub child: Child,
    pub channels: [Capture; 2],
    pub gauge: Gauge,
    limit: Option<Duration>,
    /// Before it was last suspended.
    worked: Duration,
    working_since: Option<Instant>,
}

impl Watch {
    pub fn new(spec: &JobSpec, child: Child, channels: [Capture; 2], began: Instant) -> Self {
        let gauge = Gauge::new(child.pid, spec.kit.resources.memory);
        Self {
            child,
            channels,
            gauge,
            limit: spec.time_limit,
            worked: Duration::ZERO,
            working_since: Some(began),
        }
    }

    /// Returns why the run must be stopped, if it does not end first.
    pub fn until_exit(&mut self, stop: &Stop) -> Option<Exit> {
        loop {
            let left = self
                .limit
                .filter(|_| self.working_since.is_some())
                .map(|limit| limit.saturating_sub(self.worked()));
            let waits = left
                .into_iter()
                .chain(self.gauge.due().map(|due| due.saturating_duration_since(Instant::now())));
            let timeout = waits.chain(self.child.pidfd.is_none().then_some(GLANCE)).min();
            self.pump(true, Some(stop), timeout);
            if self.has_exited() {
                return None;
            }
            self.gauge.sample_if_due();
            if self.gauge.is_over() {
                stop.request(Exit::OutOfMemory);
            } else if self.limit.is_some_and(|limit| self.worked() >= limit) {
                stop.request(Exit::OutOfTime);
            }
            if let Some(exit) = stop.exit.get() {
                return Some(exit.clone());
            }
            self.set_suspended(stop.is_suspended.load(Ordering::SeqCst));
        }
    }

    /// Its time so far, less any that it spent suspended.
    pub fn worked(&self) -> Duration {
        self.worked + self.working_since.map(|since| since.elapsed()).unwrap_or_default()
    }

    fn set_suspended(&mut self, is_suspended: bool) {
        match (is_suspended, self.working_since) {
            (true, Some(_)) => {
                procs::freeze(self.child.pid);
                (self.worked, self.working_since) = (self.worked(), None);
            }
            (false, None) => {
                // Children first, so that no shell finds one of its own stopped.
                procs::tree(self.child.pid).iter().rev().for_each(|process| process.signal(Signal::CONT));
                self.working_since = Some(Instant::now());
            }
            _ => {}
        }
    }

    /// The whole tree gets the grace, even if its main process goes at once.
    pub fn terminate(&mut self, reaper: &Reaper) {
        let mut tree = procs::tree(self.child.pid);
        let _spared = reaper.spare(&tree);
        for signal in [Signal::TERM, Signal::CONT] {
            tree.iter().for_each(|process| process.signal(signal));
        }
        let deadline = Instant::now() + GRACE;
        let mut exited = false;
        while !(exited && tree.is_empty()) && Instant::now() < deadline {
            if !self.pump(!exited, None, Some(GLANCE)) || exited {
                tree.retain(Process::is_running);
            }
            exited = self.has_exited();
        }
        let _ = kill_process(self.child.pid, Signal::KILL);
    }

    /// Waits for output, or for the exit or the stop if given. Returns whether there was output.
    fn pump(&mut self, exit: bool, stop: Option<&Stop>, timeout: Option<Duration>) -> bool {
        let others = [self.child.pidfd.as_ref().filter(|_| exit), stop.map(|stop| stop.bell.fd())];
        let sources = self.channels.iter().map(Capture::pipe).chain(others.into_iter().flatten());
        let mut fds: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let _ = poll(&mut fds, timeout.and_then(|span| span.try_into().ok()).as_ref());
        if let Some(stop) = stop.filter(|_| fds.last().is_some_and(|bell| !bell.revents().is_empty())) {
            stop.bell.silence();
        }
        let ready = [0, 1].map(|index| !fds[index].revents().is_empty());
        for (channel, _) in self.channels.iter_mut().zip(ready).filter(|(_, ready)| *ready) {
            channel.pump();
        }
        ready.contains(&true)
    }

    fn has_exited(&self) -> bool {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        !matches!(waitid(WaitId::Pid(self.child.pid), peek), Ok(None))
    }
}
