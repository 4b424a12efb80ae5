//! Stays with a started run: copies its output, holds it to its limits, and suspends or stops it when asked.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use common::{Exit, JobSpec, Output};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use super::bell::Bell;
use super::capture::{self, Capture};
use super::memory::Gauge;
use super::procs::{self, Leftover, Process, Reaper};
use crate::KeeperDirs;
use crate::sys::{self, Child, Reaped, Starting};

/// From TERM to KILL.
const GRACE: Duration = Duration::from_secs(5);
/// How often to look at processes whose end wakes nobody.
const GLANCE: Duration = Duration::from_millis(20);
/// How often output that waits for room on the disk is tried again.
const RETRY: Duration = Duration::from_millis(250);

/// Asks a run to stop, and says what its exit will then be. The first request stands. Also suspends it.
pub(super) struct Stop {
    exit: OnceLock<Exit>,
    is_suspended: AtomicBool,
    bell: Bell,
    pub starting: Starting,
}

impl Stop {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            exit: OnceLock::new(),
            is_suspended: false.into(),
            bell: Bell::new()?,
            starting: Starting::default(),
        })
    }

    pub fn request(&self, exit: Exit) {
        if self.exit.set(exit).is_ok() {
            self.starting.abort();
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

pub(super) struct Watch<'a> {
    child: Child,
    reaper: &'a Reaper,
    pub channels: [Capture; 2],
    pub gauge: Gauge,
    limit: Option<Duration>,
    /// Before it was last suspended.
    worked: Duration,
    working_since: Option<Instant>,
    /// Whether the main process has been seen to exit.
    has_exited: bool,
    /// Whether all of the job's other processes have gone too.
    has_gone: bool,
}

impl<'a> Watch<'a> {
    pub fn new(
        spec: &JobSpec,
        child: Child,
        reaper: &'a Reaper,
        channels: [Capture; 2],
        began: Instant,
    ) -> Self {
        Self {
            child,
            reaper,
            channels,
            gauge: Gauge::new(spec.requirements.resources.memory),
            limit: spec.time_limit,
            worked: Duration::ZERO,
            working_since: Some(began),
            has_exited: false,
            has_gone: false,
        }
    }

    /// Returns why the run must be stopped, if its main process does not end first.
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
            self.pump(Some(stop), timeout);
            if self.check_exit() {
                // A suspension may have come too late for the main process, and caught its helpers.
                self.set_suspended(false);
                return None;
            }
            if self.is_out_of_time() {
                stop.request(Exit::OutOfTime);
            }
            if let Some(exit) = self.obey(stop) {
                return Some(exit);
            }
        }
    }

    /// Stays with the leftovers for a while. Returns why the run must be stopped, if it must.
    pub fn linger(&mut self, stop: &Stop, span: Duration) -> Option<Exit> {
        let end = Instant::now() + span;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.pump(Some(stop), Some(left));
        }
        self.obey(stop)
    }

    fn obey(&mut self, stop: &Stop) -> Option<Exit> {
        let (reaper, main, has_exited) = (self.reaper, self.child.pid, self.has_exited);
        self.gauge.sample_if_due(|| {
            if has_exited {
                reaper.leftovers(main).iter().map(|leftover| leftover.process.id()).collect()
            } else {
                procs::family(main)
            }
        });
        if self.gauge.is_over() {
            stop.request(Exit::OutOfMemory);
        }
        if let Some(exit) = stop.requested() {
            return Some(exit.clone());
        }
        self.set_suspended(stop.is_suspended.load(Ordering::SeqCst));
        None
    }

    /// Its time so far, less any that it spent suspended.
    pub fn worked(&self) -> Duration {
        self.worked + self.working_since.map(|since| since.elapsed()).unwrap_or_default()
    }

    pub fn is_out_of_time(&self) -> bool {
        self.limit.is_some_and(|limit| self.worked() >= limit)
    }

    pub fn printed(&self) -> u64 {
        self.channels.iter().map(Capture::printed).sum()
    }

    pub fn is_waiting_for_room(&self) -> bool {
        self.channels.iter().any(Capture::is_waiting_for_room)
    }

    /// Call it once the main process has exited.
    pub fn leftovers(&mut self) -> Vec<Leftover> {
        let leftovers = self.reaper.leftovers(self.child.pid);
        self.has_gone = leftovers.is_empty();
        leftovers
    }

    /// The processes that are certainly the job's.
    fn processes(&mut self) -> Vec<Process> {
        if !self.check_exit() {
            return procs::tree(self.child.pid);
        }
        let own = self.leftovers().into_iter().filter(|leftover| !leftover.is_shared);
        own.map(|leftover| leftover.process).collect()
    }

    fn set_suspended(&mut self, is_suspended: bool) {
        match (is_suspended, self.working_since) {
            (true, Some(_)) => {
                procs::freeze(|| self.processes());
                (self.worked, self.working_since) = (self.worked(), None);
            }
            (false, None) => {
                // Children first, so that no shell finds one of its own stopped.
                self.processes().iter().rev().for_each(|process| process.signal(Signal::CONT));
                self.working_since = Some(Instant::now());
            }
            _ => {}
        }
    }

    /// The whole job gets the grace, even if its main process goes at once.
    pub fn terminate(&mut self) {
        let all = self.processes();
        self.terminate_some(all);
    }

    /// Sends TERM, and KILL to those that outlast the grace.
    pub fn terminate_some(&mut self, mut processes: Vec<Process>) {
        for signal in [Signal::TERM, Signal::CONT] {
            processes.iter().for_each(|process| process.signal(signal));
        }
        let deadline = Instant::now() + GRACE;
        while !processes.is_empty() && Instant::now() < deadline {
            let has_printed = self.pump(None, Some(GLANCE));
            if self.check_exit() || !has_printed {
                processes.retain(Process::is_running);
            }
        }
        processes.iter().for_each(|process| process.signal(Signal::KILL));
    }

    /// Kills all that is left, and reaps the main process. Also returns whether every process is gone.
    pub fn reap(&mut self) -> (io::Result<Reaped>, bool) {
        // Until it is reaped, the main process keeps its id, its group's and its session's from being used again.
        let main = self.child.pid;
        let _ = kill_process_group(main, Signal::KILL);
        if !self.has_exited {
            let _ = kill_process(main, Signal::KILL);
            let _ = waitid(WaitId::Pid(main), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            self.has_exited = true;
        }
        let has_gone = self.has_gone || self.reaper.sweep(main);
        let reaped = sys::reap(main);
        self.reaper.release(main);
        (reaped, has_gone)
    }

    /// Output that does not go inline is on disk afterwards, or is known lost.
    pub fn conclude_output(&mut self, dirs: &KeeperDirs, stop: &Stop, files: bool) -> Output {
        if !files && let Some(inline) = capture::take_inline(&mut self.channels) {
            return inline;
        }
        for channel in &mut self.channels {
            channel.require_file(dirs);
        }
        while self.is_waiting_for_room() && stop.requested().is_none() {
            std::thread::sleep(RETRY);
            self.channels.iter_mut().for_each(Capture::flush);
        }
        capture::make_durable(dirs, &mut self.channels);
        Output::Spooled { files, lengths: self.channels.each_ref().map(Capture::written) }
    }

    /// Waits for output, for the main process to exit, or for the stop if given. Returns whether there was output.
    fn pump(&mut self, stop: Option<&Stop>, timeout: Option<Duration>) -> bool {
        let timeout = timeout.into_iter().chain(self.is_waiting_for_room().then_some(RETRY)).min();
        let pipes = self.channels.iter().map(|channel| {
            let wanted = if channel.is_waiting_for_room() { PollFlags::empty() } else { PollFlags::IN };
            PollFd::new(channel.pipe(), wanted)
        });
        let others =
            [self.child.pidfd.as_ref().filter(|_| !self.has_exited), stop.map(|stop| stop.bell.fd())];
        let others = others.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN));
        let mut fds: Vec<_> = pipes.chain(others).collect();
        let _ = poll(&mut fds, timeout.and_then(|span| span.try_into().ok()).as_ref());
        if let Some(stop) = stop.filter(|_| fds.last().is_some_and(|bell| !bell.revents().is_empty())) {
            stop.bell.silence();
        }
        let ready = [0, 1].map(|index| !fds[index].revents().is_empty());
        for (channel, is_ready) in self.channels.iter_mut().zip(ready) {
            if channel.is_waiting_for_room() {
                channel.flush();
            } else if is_ready {
                channel.pump();
            }
        }
        ready.contains(&true)
    }

    fn check_exit(&mut self) -> bool {
        let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.has_exited = self.has_exited || !matches!(waitid(WaitId::Pid(self.child.pid), peek), Ok(None));
        self.has_exited
    }
}
