//! Keeps a guest's signals within its task, where Landlock cannot.
//!
//! A signal to the caller's own process continues. The supervisor sends any other itself, since an id could pass to
//! one of the owner's processes before the caller ran again.

use std::ffi::c_long;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};

use libc::{
    EPERM, SYS_fcntl, SYS_ioctl, SYS_kill, SYS_pidfd_send_signal, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo,
    SYS_tgkill, SYS_tkill,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::TaskMark;
use super::call::{Answer, Call, DONE, open_process, process_of};
use crate::sandbox::seccomp::ArgumentTest::{Is, IsNot};
use crate::sandbox::seccomp::BpfProgram;
use crate::sys::{self, SignalInfo};

pub(super) const CALLS: [c_long; 7] = [
    SYS_kill,
    SYS_fcntl,
    SYS_tkill,
    SYS_tgkill,
    SYS_rt_sigqueueinfo,
    SYS_rt_tgsigqueueinfo,
    SYS_pidfd_send_signal,
];

const F_SETOWN_EX: u32 = 15;
const FIOSETOWN: u32 = 0x8901;
const SIOCSPGRP: u32 = 0x8902;
const LAST_SIGNAL: i32 = 64;
/// How long a call that may have ended a process waits to see that.
const EXIT_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

pub(super) fn add_rules(filter: &mut BpfProgram) {
    // A task has a session of its own, so the caller's own group holds no other process.
    filter.supervise_if(SYS_kill, &[IsNot(0, 0)]);
    // A descriptor's owner gets SIGIO, or any other signal that is chosen for it.
    filter.supervise_if(SYS_fcntl, &[Is(1, libc::F_SETOWN as u32), IsNot(2, 0)]);
    filter.refuse_if(SYS_fcntl, Is(1, F_SETOWN_EX), EPERM);
    for request in [FIOSETOWN, SIOCSPGRP] {
        filter.refuse_if(SYS_ioctl, Is(1, request), EPERM);
    }
    filter.supervise(&CALLS[2..]);
}

pub(super) fn decide(call: &Call, mark: TaskMark) -> Result<Answer, Errno> {
    let (caller, first) = (call.process()?, call.int(0));
    let is_to_itself = match call.number() {
        SYS_fcntl => call.int(2) == caller,
        SYS_tkill => first == call.thread(),
        // Another thread could put a different pidfd at that number.
        SYS_pidfd_send_signal => false,
        _ => first == caller,
    };
    if is_to_itself {
        return Ok(Answer::Continue);
    }
    mark.check(call.thread())?;
    let signal = |number, info| Signal::read(call, caller, mark, number, info);
    match call.number() {
        SYS_kill if first == -1 => signal(1, None)?.send_to_all(|process| process != caller),
        SYS_kill if first < 0 => {
            signal(1, None)?.send_to_all(|process| sys::process_group(process) == Ok(first.wrapping_neg()))
        }
        SYS_kill => signal(1, None)?.send_to_process(first),
        SYS_rt_sigqueueinfo => signal(1, Some(2))?.send_to_process(first),
        SYS_tkill => signal(1, None)?.send_to_thread(process_of(first)?, first),
        SYS_tgkill => signal(2, None)?.send_to_thread(first, call.int(1)),
        SYS_rt_tgsigqueueinfo => signal(2, Some(3))?.send_to_thread(first, call.int(1)),
        SYS_pidfd_send_signal if call.int(3) != 0 => Err(Errno::INVAL),
        SYS_pidfd_send_signal => {
            let process = call.fd_info(first, "Pid:")?.parse().map_err(|_| Errno::BADF)?;
            signal(1, if call.is_null(2) { None } else { Some(2) })?.send_to_process(process)
        }
        _ => Err(Errno::PERM),
    }
}

/// A signal that a call asks for.
struct Signal<'a> {
    call: &'a Call<'a>,
    mark: TaskMark,
    number: i32,
    info: SignalInfo,
}

impl<'a> Signal<'a> {
    /// `number` and `given_info` are the positions of those arguments.
    fn read(
        call: &'a Call,
        caller: i32,
        mark: TaskMark,
        number: usize,
        given_info: Option<usize>,
    ) -> Result<Self, Errno> {
        let (number, mut info) = (call.int(number), [0; size_of::<SignalInfo>()]);
        if !(0..=LAST_SIGNAL).contains(&number) {
            return Err(Errno::INVAL);
        }
        // Only a queued signal can name another sender. PyTorch's workers look at who sent theirs.
        let fields = [number, 0, libc::SI_QUEUE, 0, caller, geteuid().as_raw().cast_signed()];
        info[..size_of_val(&fields)].copy_from_slice(fields.map(i32::to_ne_bytes).as_flattened());
        if let Some(argument) = given_info {
            call.read(argument, &mut info)?;
            info[..size_of_val(&number)].copy_from_slice(&number.to_ne_bytes());
        }
        Ok(Self { call, mark, number, info })
    }

    fn send_to_process(&self, process: i32) -> Result<Answer, Errno> {
        let pidfd = self.open(process)?;
        self.answer_early_if_needed();
        sys::signal_process(pidfd.as_fd(), self.number, &self.info)?;
        if [libc::SIGHUP, libc::SIGINT, libc::SIGKILL, libc::SIGTERM].contains(&self.number) {
            // A handled signal interrupts a call that the supervisor has yet to receive. So in `kill $a $b`, the
            // first child's SIGCHLD must come before the second call.
            let _ = poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&EXIT_WAIT));
        }
        Ok(DONE)
    }

    fn send_to_thread(&self, process: i32, thread: i32) -> Result<Answer, Errno> {
        self.mark.check(process)?;
        sys::signal_thread(process, thread, self.number, &self.info).map(|()| DONE)
    }

    /// Signals each of the task's processes that `is_chosen`.
    fn send_to_all(&self, is_chosen: impl Fn(i32) -> bool) -> Result<Answer, Errno> {
        let entries = fs::read_dir("/proc").map_err(|_| Errno::AGAIN)?.flatten();
        let processes = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut result = Err(Errno::SRCH);
        for pidfd in processes.filter(|&process| is_chosen(process)).flat_map(|process| self.open(process)) {
            self.answer_early_if_needed();
            let _ = sys::signal_process(pidfd.as_fd(), self.number, &self.info);
            result = Ok(DONE);
        }
        result
    }

    /// The mark is read second, so if the id has passed on meanwhile, the pidfd names a process that has gone.
    fn open(&self, process: i32) -> Result<OwnedFd, Errno> {
        let pidfd = open_process(process)?;
        self.mark.check(process).map(|()| pidfd)
    }

    /// On older kernels the signal, or a SIGCHLD that follows from it, would make the caller repeat its call. The
    /// kernel ignores any later answer.
    fn answer_early_if_needed(&self) {
        if !self.call.listener.defers_signals {
            self.call.listener.answer(&self.call.notification, Ok(0));
        }
    }
}
