//! Supervises a started run: copies its output, holds it to its limits, and suspends or stops it when asked.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use common::{Exit, JobSpec, Output};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;

use super::cgroups::TaskCgroup;
use super::memory_monitor::MemoryMonitor;
use super::output_capture::{self, OutputCapture};
use super::processes::{self, LeftoverProcess, ProcessIdentity, TaskProcesses};
use super::run_control::RunControl;
use crate::KeeperDirs;
use crate::sys::ExitReport;

/// The time from TERM to KILL.
const KILL_GRACE_PERIOD: Duration = Duration::from_secs(5);
/// How often to look at processes whose end wakes nobody.
const PROCESS_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How often output that waits for room on the disk is tried again.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// The processes, output and limits of one started run.
pub(super) struct RunSupervisor<'a> {
    processes: TaskProcesses<'a>,
    pub cgroup: Option<TaskCgroup<'a>>,
    pub channels: [OutputCapture; 2],
    pub memory_monitor: MemoryMonitor,
    limit: Option<Duration>,
    /// How long the run had worked when it was last suspended.
    worked: Duration,
    working_since: Option<Instant>,
    /// Whether the main process has been seen to exit.
    has_exited: bool,
}

impl<'a> RunSupervisor<'a> {
    pub fn new(
        spec: &JobSpec,
        processes: TaskProcesses<'a>,
        cgroup: Option<TaskCgroup<'a>>,
        channels: [OutputCapture; 2],
        began: Instant,
    ) -> Self {
        Self {
            processes,
            cgroup,
            channels,
            memory_monitor: MemoryMonitor::new(spec.requirements.resources.memory),
            limit: spec.time_limit,
            worked: Duration::ZERO,
            working_since: Some(began),
            has_exited: false,
        }
    }

    /// Returns why the run must be stopped, if its main process does not end first.
    pub fn until_exit(&mut self, control: &RunControl) -> Option<Exit> {
        loop {
            let timeout = self.time_until_next_check();
            self.copy_output(Some(control), timeout);
            if self.check_exit() {
                // A suspension may have come too late for the main process, and caught its helpers.
                self.set_suspended(false);
                return None;
            }
            if self.is_out_of_time() {
                control.request(Exit::OutOfTime);
            }
            if let Some(exit) = self.apply_control(control) {
                return Some(exit);
            }
        }
    }

    /// How long the thread may sleep before the time limit, a memory sample, or a look at the main process is due.
    fn time_until_next_check(&self) -> Option<Duration> {
        let time_left = match (self.limit, self.working_since) {
            (Some(limit), Some(_)) => Some(limit.saturating_sub(self.worked())),
            _ => None,
        };
        let next_sample = self.memory_monitor.due().map(|due| due.saturating_duration_since(Instant::now()));
        let next_poll = if self.processes.exit_fd().is_none() { Some(PROCESS_POLL_INTERVAL) } else { None };
        [time_left, next_sample, next_poll].into_iter().flatten().min()
    }

    /// Copies the leftover processes' output for `span`. Returns why the run must be stopped, if it must.
    pub fn copy_output_for(&mut self, control: &RunControl, span: Duration) -> Option<Exit> {
        let end = Instant::now() + span;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.copy_output(Some(control), Some(left));
        }
        self.apply_control(control)
    }

    fn apply_control(&mut self, control: &RunControl) -> Option<Exit> {
        if self.memory_monitor.due().is_some_and(|due| due <= Instant::now()) {
            if let Some(cgroup) = &self.cgroup {
                cgroup.leave_room_for_cache();
            }
            self.memory_monitor.sample(&self.processes);
        }
        if self.memory_monitor.is_over() {
            control.request(Exit::OutOfMemory);
        }
        if let Some(exit) = control.requested() {
            return Some(exit.clone());
        }
        self.set_suspended(control.is_suspended());
        None
    }

    /// Its time so far, less any that it spent suspended.
    pub fn worked(&self) -> Duration {
        self.worked + self.working_since.map(|since| since.elapsed()).unwrap_or_default()
    }

    pub fn is_out_of_time(&self) -> bool {
        self.limit.is_some_and(|limit| self.worked() >= limit)
    }

    pub fn has_unsent_data(&self) -> bool {
        self.processes.has_unsent_data()
    }

    pub fn printed(&self) -> u64 {
        self.channels.iter().map(OutputCapture::printed).sum()
    }

    pub fn is_waiting_for_room(&self) -> bool {
        self.channels.iter().any(OutputCapture::is_waiting_for_room)
    }

    /// The processes that the run has left. Call it once the main process has exited.
    pub fn leftovers(&mut self) -> Vec<LeftoverProcess> {
        self.processes.leftovers()
    }

    fn set_suspended(&mut self, is_suspended: bool) {
        match (is_suspended, self.working_since) {
            (true, Some(_)) => {
                processes::stop_all(|| self.processes.all());
                self.worked = self.worked();
                self.working_since = None;
            }
            (false, None) => {
                // Children first, so that no shell finds one of its own stopped.
                for process in self.processes.all().iter().rev() {
                    process.signal(Signal::CONT);
                }
                self.working_since = Some(Instant::now());
            }
            _ => {}
        }
    }

    /// Terminates all of the job's processes. All get the grace period, even if the main process ends at once.
    pub fn terminate(&mut self) {
        let all = self.processes.all();
        self.terminate_some(all);
    }

    /// Sends TERM, and KILL to those that outlast the grace.
    pub fn terminate_some(&mut self, mut processes: Vec<ProcessIdentity>) {
        for signal in [Signal::TERM, Signal::CONT] {
            for process in &processes {
                process.signal(signal);
            }
        }
        let deadline = Instant::now() + KILL_GRACE_PERIOD;
        while !processes.is_empty() && Instant::now() < deadline {
            let has_printed = self.copy_output(None, Some(PROCESS_POLL_INTERVAL));
            if self.check_exit() || !has_printed {
                processes.retain(ProcessIdentity::is_running);
            }
        }
        for process in &processes {
            process.signal(Signal::KILL);
        }
    }

    /// Kills all that is left, and reaps the main process. Also returns whether every process is gone.
    pub fn reap(&mut self) -> (io::Result<ExitReport>, bool) {
        let reaped = self.processes.reap();
        self.has_exited = true;
        self.memory_monitor.count_at_least(self.processes.shared_memory_bytes());
        reaped
    }

    /// Output that does not go inline is on disk afterwards, or is known lost.
    pub fn conclude_output(&mut self, dirs: &KeeperDirs, control: &RunControl, files: bool) -> Output {
        if !files && let Some(inline) = output_capture::take_inline(&mut self.channels) {
            return inline;
        }
        for channel in &mut self.channels {
            channel.require_file(dirs);
        }
        while self.is_waiting_for_room() && control.requested().is_none() {
            std::thread::sleep(RETRY_INTERVAL);
            for channel in &mut self.channels {
                channel.flush();
            }
        }
        output_capture::make_durable(dirs, &mut self.channels);
        Output::Spooled { files, lengths: self.channels.each_ref().map(OutputCapture::written) }
    }

    /// Waits for output, for the main process to exit, or for the stop if given. Returns whether there was output.
    fn copy_output(&mut self, control: Option<&RunControl>, mut timeout: Option<Duration>) -> bool {
        if self.is_waiting_for_room() {
            timeout = Some(timeout.map_or(RETRY_INTERVAL, |timeout| timeout.min(RETRY_INTERVAL)));
        }
        let pipes = self.channels.iter().map(|channel| {
            let wanted = if channel.is_waiting_for_room() { PollFlags::empty() } else { PollFlags::IN };
            PollFd::new(channel.pipe(), wanted)
        });
        let pidfd = if self.has_exited { None } else { self.processes.exit_fd() };
        let others = [pidfd, control.map(|control| control.waker.fd().as_fd())];
        let others = others.into_iter().flatten().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let mut fds: Vec<_> = pipes.chain(others).collect();
        let _ = poll(&mut fds, timeout.and_then(|span| span.try_into().ok()).as_ref());
        if let Some(control) = control
            && fds.last().is_some_and(|waker| !waker.revents().is_empty())
        {
            control.waker.reset();
        }
        let ready = [0, 1].map(|index| !fds[index].revents().is_empty());
        for (channel, is_ready) in self.channels.iter_mut().zip(ready) {
            if channel.is_waiting_for_room() {
                channel.flush();
            } else if is_ready {
                channel.copy_output();
            }
        }
        ready.contains(&true)
    }

    fn check_exit(&mut self) -> bool {
        self.has_exited = self.processes.has_exited();
        self.has_exited
    }
}
