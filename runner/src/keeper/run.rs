//! One run, from its launch to its outcome, on a thread of its own.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use common::{Channel, Exit, Outcome, Place, Usage, Wall};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::process::{Rlimit, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use super::capture::{self, Capture};
use super::memory::Gauge;
use super::procs::{self, Process, Reaper};
use super::scratch::{Scratch, Slot};
use super::{command, wall_now};
use crate::sandbox::Reach;
use crate::sys::{self, Child, Spawner};
use crate::{Account, Dirs, Launch, sandbox};

/// From TERM to KILL.
const GRACE: Duration = Duration::from_secs(5);
/// How often to look at processes whose end wakes nobody.
const GLANCE: Duration = Duration::from_millis(20);

/// What carrying out runs takes.
pub(super) struct Bench {
    pub dirs: Dirs,
    pub scratch: Scratch,
    pub reaper: Reaper,
    /// The limit that this process had before it raised its own.
    pub open_files: Rlimit,
}

impl Bench {
    pub fn new(dirs: Dirs, open_files: Rlimit) -> Self {
        Self { scratch: Scratch::new(dirs.clone()), dirs, reaper: Reaper::new(), open_files }
    }
}

/// Asks a run to stop, and says what its exit will then be. The first request stands. Also suspends it.
pub(super) struct Stop {
    exit: OnceLock<Exit>,
    is_suspended: AtomicBool,
    bell: OwnedFd,
}

impl Stop {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            exit: OnceLock::new(),
            is_suspended: false.into(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub fn request(&self, exit: Exit) {
        if self.exit.set(exit).is_ok() {
            self.ring();
        }
    }

    pub fn suspend(&self, is_suspended: bool) {
        if self.is_suspended.swap(is_suspended, Ordering::SeqCst) != is_suspended {
            self.ring();
        }
    }

    fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

/// Also returns a slot that must be removed, which can take long.
pub(super) fn carry_out(
    bench: &Bench,
    launch: &Launch,
    stop: &Stop,
    spawner: &mut Spawner,
    on_start: impl FnOnce(Wall, Option<Process>),
) -> (Outcome, Option<Slot>) {
    let not_started = |cause| Outcome::bare(Exit::NotStarted(cause));
    let (account, mut slot) = match settle_in(bench, launch) {
        Ok(ready) => ready,
        Err(cause) => return (not_started(cause), None),
    };
    let stopped = || stop.exit.get().is_some();
    let laid = slot.as_mut().map_or(Ok(()), |slot| slot.lay_inputs(&bench.dirs, launch, &stopped));
    let outcome = match (stop.exit.get(), laid) {
        (Some(exit), _) => Outcome::bare(exit.clone()),
        (None, Err(error)) => not_started(format!("cannot copy the job's inputs: {error}")),
        (None, Ok(())) => {
            slot.iter_mut().for_each(|slot| slot.claim(&bench.dirs, launch));
            execute(bench, launch, account.as_ref(), slot.as_mut(), stop, spawner, on_start)
                .unwrap_or_else(not_started)
        }
    };
    // A clean slot is back in time for the run that takes this one's place.
    (outcome, slot.and_then(|slot| bench.scratch.give_back(slot)))
}

fn settle_in(bench: &Bench, launch: &Launch) -> Result<(Option<Account>, Option<Slot>), String> {
    let spec = &launch.spec;
    spec.validate().map_err(|error| error.to_string())?;
    let confined = launch.confinement.is_some();
    let account = sandbox::account_for(launch.account.as_ref(), confined);
    account.iter().try_for_each(Account::check).map_err(|error| error.to_string())?;
    let needed =
        confined || spec.place == Place::Fresh || matches!(spec.program, common::Program::Script { .. });
    let slot = needed.then(|| bench.scratch.take(account.as_ref(), launch)).transpose();
    Ok((account, slot.map_err(|error| format!("cannot make the job's directories: {error}"))?))
}

/// An error means that the command never began.
fn execute(
    bench: &Bench,
    launch: &Launch,
    account: Option<&Account>,
    mut slot: Option<&mut Slot>,
    stop: &Stop,
    spawner: &mut Spawner,
    on_start: impl FnOnce(Wall, Option<Process>),
) -> Result<Outcome, String> {
    let capture = |channel| {
        Capture::new(bench.dirs.output(launch.run, channel), launch.output_limit, account)
            .map_err(|error| format!("cannot capture the job's output: {error}"))
    };
    let ((stdout, stdout_pipe), (mut stderr, stderr_pipe)) =
        (capture(Channel::Stdout)?, capture(Channel::Stderr)?);
    if launch.confinement.is_some() {
        stderr.keep_tail();
    }
    let (started, began) = (wall_now(), Instant::now());
    let pipes = [stdout_pipe.as_fd(), stderr_pipe.as_fd()];
    let (child, process) = command::start(bench, launch, account, slot.as_deref_mut(), pipes, spawner)?;
    on_start(started, process);

    // Our copies of the write ends stay open, so the main process's exit is the only thing to wake up for.
    let mut watch = Watch {
        gauge: Gauge::new(child.pid, launch.spec.kit.resources.memory),
        limit: launch.spec.time_limit,
        worked: Duration::ZERO,
        working_since: Some(began),
        child,
        channels: [stdout, stderr],
    };
    let stopped = watch.until_exit(stop);
    // A job that is short of memory gets no grace in which to take more.
    if stopped.as_ref().is_some_and(|exit| *exit != Exit::OutOfMemory) {
        watch.terminate(bench);
    }
    // Until it is reaped, the main process keeps its id and its group's from being used again.
    let _ = kill_process_group(watch.child.pid, Signal::KILL);
    let reaped = sys::reap(watch.child.pid);
    let elapsed = watch.worked();
    let alone = bench.reaper.sweep(watch.child.pid);

    let (mut exit, usage) = match reaped {
        Ok(reaped) => {
            let usage = Usage {
                elapsed,
                cpu: reaped.cpu,
                disk_bytes: reaped.disk_bytes,
                peak_memory: watch.gauge.conclude(&reaped),
            };
            (if watch.gauge.is_over() { Exit::OutOfMemory } else { reaped.exit }, usage)
        }
        Err(error) => (Exit::Lost(format!("its exit could not be read: {error}")), Usage::default()),
    };
    let own = slot.as_ref().map(|slot| slot.path().to_owned());
    let mut files = false;
    if let Some(slot) = slot {
        slot.reusable &= alone;
        match slot.keep_files(&bench.dirs, launch.run, &launch.spec.outputs) {
            Ok(kept) => {
                files = kept.files;
                kept.notes.iter().for_each(|note| watch.channels[1].add_note(note));
            }
            Err(error) => exit = Exit::Lost(format!("its files could not be kept: {error}")),
        }
    }
    let output = capture::conclude(&bench.dirs, &mut watch.channels, files);
    let exit = stopped.unwrap_or(exit);
    let failed = matches!(exit, Exit::Code(1..) | Exit::Signal(_));
    let denied = launch.confinement.as_ref().zip(own).filter(|_| failed).and_then(|(confinement, own)| {
        sandbox::denial(watch.channels[1].tail(), &Reach::new(&bench.dirs, confinement), &own)
    });
    Ok(Outcome { exit, started: Some(started), usage, output, denied })
}

struct Watch {
    child: Child,
    channels: [Capture; 2],
    gauge: Gauge,
    limit: Option<Duration>,
    /// Before it was last suspended.
    worked: Duration,
    working_since: Option<Instant>,
}

impl Watch {
    /// Returns why the run must be stopped, if it does not end first.
    fn until_exit(&mut self, stop: &Stop) -> Option<Exit> {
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
    fn worked(&self) -> Duration {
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
    fn terminate(&mut self, bench: &Bench) {
        let mut tree = procs::tree(self.child.pid);
        let _spared = bench.reaper.spare(&tree);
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
        let others = [self.child.pidfd.as_ref().filter(|_| exit), stop.map(|stop| &stop.bell)];
        let sources = self.channels.iter().map(Capture::pipe).chain(others.into_iter().flatten());
        let mut fds: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let _ = poll(&mut fds, timeout.and_then(|span| span.try_into().ok()).as_ref());
        if let Some(stop) = stop.filter(|_| fds.last().is_some_and(|bell| !bell.revents().is_empty())) {
            let _ = rustix::io::read(&stop.bell, &mut [0; 8]);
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
