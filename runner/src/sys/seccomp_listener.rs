//! The descriptor on which the kernel reports the calls that a seccomp filter holds back, and takes their answers.

use std::ffi::c_long;
use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::sock_filter;
use rustix::io::Errno;

use super::check_result;
use super::seccomp_thread::load_filter_with;

// The requests of `ioctl`, which have the same numbers on all machines that can confine guests.
const RECEIVE: u32 = 0xc050_2100;
const SEND: u32 = 0xc018_2101;
const ID_VALID: u32 = 0x4008_2102;
const ADD_FD: u32 = 0x4018_2103;
const SET_FLAGS: u32 = 0x4008_2104;
const SYNC_WAKE_UP: usize = 1;

/// Once this is dropped, each call that the filter holds back fails with `ENOSYS`.
pub(crate) struct SeccompListener {
    fd: OwnedFd,
    /// Whether only a fatal signal ends the wait of a call that has been received. It is so from Linux 5.19.
    pub defers_signals: bool,
}

/// A system call whose thread waits for an answer.
#[derive(Clone, Copy)]
pub(crate) struct Notification {
    id: u64,
    pub thread: i32,
    pub number: c_long,
    pub arguments: [u64; 6],
}

impl SeccompListener {
    /// Loads the filter, for the calling thread alone. It fails with `EBUSY` below another filter with a listener.
    pub(super) fn load(filter: &[sock_filter]) -> Result<Self, Errno> {
        let listening = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        let (fd, defers_signals) =
            match load_filter_with(filter, listening | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
                Err(Errno::INVAL) => (load_filter_with(filter, listening)?, false),
                loaded => (loaded?, true),
            };
        // From Linux 6.6 the caller hands its core straight to the listener's thread, which shortens the wait.
        // SAFETY: this request reads no memory.
        unsafe { libc::syscall(libc::SYS_ioctl, fd, SET_FLAGS, SYNC_WAKE_UP) };
        // SAFETY: the descriptor is new, and ours alone.
        Ok(Self { fd: unsafe { OwnedFd::from_raw_fd(fd as i32) }, defers_signals })
    }

    /// Call it once the listener is readable. It fails if the caller has stopped waiting since.
    pub fn receive(&self) -> Result<Notification, Errno> {
        // SAFETY: the structure holds only integers.
        let mut received: libc::seccomp_notif = unsafe { mem::zeroed() };
        // SAFETY: this is the request's structure.
        unsafe { self.request(RECEIVE, &mut received) }?;
        let libc::seccomp_notif { id, pid, data, .. } = received;
        Ok(Notification { id, thread: pid as i32, number: data.nr.into(), arguments: data.args })
    }

    /// Fails unless the caller still waits. If it does, its id has not passed to another thread.
    pub fn check_waiting(&self, call: &Notification) -> Result<(), Errno> {
        // SAFETY: the request reads one id.
        unsafe { self.request(ID_VALID, &mut { call.id }) }.map(drop)
    }

    /// Ends the call with this result. The kernel does not carry it out.
    pub fn answer(&self, call: &Notification, result: Result<i64, Errno>) {
        let error = result.err().map_or(0, |errno| -errno.raw_os_error());
        self.send(libc::seccomp_notif_resp { id: call.id, val: result.unwrap_or(0), error, flags: 0 });
    }

    /// Lets the kernel carry the call out. It then reads the caller's memory and descriptors afresh.
    pub fn let_continue(&self, call: &Notification) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        self.send(libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags });
    }

    /// Gives the caller a copy of `file`, in the place of its descriptor `replacing` if given. Returns its number.
    pub fn add_fd(
        &self,
        call: &Notification,
        file: BorrowedFd,
        replacing: Option<i32>,
        closes_on_exec: bool,
    ) -> Result<i64, Errno> {
        let mut request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: if replacing.is_some() { libc::SECCOMP_ADDFD_FLAG_SETFD as u32 } else { 0 },
            srcfd: file.as_raw_fd() as u32,
            newfd: replacing.unwrap_or(0) as u32,
            newfd_flags: if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this is the request's structure.
        unsafe { self.request(ADD_FD, &mut request) }
    }

    fn send(&self, mut response: libc::seccomp_notif_resp) {
        // SAFETY: this is the request's structure. It fails only if the caller has stopped waiting.
        let _ = unsafe { self.request(SEND, &mut response) };
    }

    /// # Safety
    ///
    /// `T` must be the type that the request reads and writes.
    unsafe fn request<T>(&self, request: u32, data: &mut T) -> Result<c_long, Errno> {
        // SAFETY: the data is live, and of the right type.
        check_result(unsafe { libc::syscall(libc::SYS_ioctl, self.fd.as_raw_fd(), request, &raw mut *data) })
    }
}

impl AsFd for SeccompListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
