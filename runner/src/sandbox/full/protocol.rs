//! What the keeper and a sandbox's init say to each other. Both run the same binary, so nothing here has a version.
//!
//! The keeper opens with a [`BuildPlan`], and init answers with a `Result<(), BuildError>`. Then the keeper sends
//! [`InitRequest`]s, and init sends [`InitReport`]s. Each message is its length, and then its bytes.

use std::ffi::OsString;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use common::{limits, wire};
use guest_network::NetworkPolicy;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::etc_files::EtcFile;
use super::layout::RootLayout;
use crate::sys::{ExitReport, ProcessCommand, SpawnStep};

/// The room for the most descriptors that come with one message.
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(4));

/// All that init needs to build its sandbox. A success comes with a descriptor of the sandbox's `/dev/shm`.
#[derive(Serialize, Deserialize)]
pub(super) struct BuildPlan {
    pub layout: RootLayout,
    pub etc_files: Vec<EtcFile>,
    pub gpu_devices: Vec<OsString>,
    pub network: NetworkPolicy,
    pub landlock_abi: i32,
    pub largest_allocation: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum InitRequest {
    /// It comes with the descriptors for stdout and stderr, and then for stdin and a cgroup if the task has them.
    Start { command: ProcessCommand, has_cgroup: bool },
    /// Kills all of the task's processes at one stroke, however fast they multiply.
    KillAll,
}

#[derive(Serialize, Deserialize)]
pub(super) enum InitReport {
    Started,
    /// The program certainly never began. The number is the error's.
    NotStarted(SpawnStep, i32),
    /// The task's main process has ended, or the last of its processes has, or both.
    Ended {
        main: Option<ExitReport>,
        all: Option<Vacated>,
    },
}

/// The state of a sandbox in which no task's process is left.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Vacated {
    pub is_as_new: bool,
    /// Whether all that the task sent over the network has left the sandbox.
    pub has_sent_all: bool,
}

pub(super) fn send(socket: &UnixStream, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    let body = wire::encode(message);
    if body.len() > limits::FRAME_BYTES {
        return Err(rustix::io::Errno::TOOBIG.into());
    }
    let frame = [&(body.len() as u32).to_ne_bytes()[..], &body].concat();
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let mut rest = &frame[..];
    while !rest.is_empty() {
        let sent =
            retry_on_intr(|| sendmsg(socket, &[IoSlice::new(rest)], &mut control, SendFlags::NOSIGNAL))?;
        rest = &rest[sent..];
        control.clear();
    }
    Ok(())
}

/// Waits for the next message. It reads nothing beyond it, so polling the socket tells whether there is another.
pub(super) fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let (mut length, mut space) = ([0; size_of::<u32>()], [MaybeUninit::uninit(); CONTROL_BYTES]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received =
        retry_on_intr(|| recvmsg(socket, &mut [IoSliceMut::new(&mut length)], &mut control, flags))?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            fds.extend(passed);
        }
    }
    socket.read_exact(&mut length[received.bytes..])?;
    let mut body = vec![0; limits::FRAME_BYTES.min(u32::from_ne_bytes(length) as usize)];
    socket.read_exact(&mut body)?;
    Ok((wire::decode(&body).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?, fds))
}
