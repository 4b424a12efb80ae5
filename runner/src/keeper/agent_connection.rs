//! The keeper's end of the agent's connection. It never blocks: a stalled agent must not stall jobs.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::Serialize;

use crate::protocol::{KeeperRequest, push_line};

const CHUNK_BYTES: usize = 32 << 10;

/// A non-blocking socket to the agent, with its buffers.
pub(super) struct AgentConnection {
    stream: Arc<UnixStream>,
    /// The start of a line whose end has yet to arrive.
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    open: bool,
}

impl AgentConnection {
    pub fn admit(stream: UnixStream) -> io::Result<Self> {
        if socket_peercred(&stream)?.uid != geteuid() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        stream.set_nonblocking(true)?;
        Ok(Self { stream: Arc::new(stream), incoming: Vec::new(), outgoing: Vec::new(), open: true })
    }

    /// The stream and the events to poll it for. It is shared, so that it can be polled without holding the lock.
    pub fn interest(&self) -> (Arc<UnixStream>, PollFlags) {
        (self.stream.clone(), if self.is_blocked() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })
    }

    pub fn is_blocked(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Returns false once the agent has closed its end, and all that it sent has been received.
    pub fn is_open(&self) -> bool {
        self.open
    }

    /// Lets the agent send no more. What it has sent can still be received.
    pub fn cut_off(&mut self) {
        self.open &= self.stream.shutdown(Shutdown::Read).is_ok();
    }

    pub fn receive(&mut self) -> Vec<KeeperRequest> {
        let mut chunk = [0; CHUNK_BYTES];
        let chunk = match (&*self.stream).read(&mut chunk) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => &[][..],
            Ok(0) | Err(_) => {
                self.open = false;
                &[]
            }
            Ok(count) => &chunk[..count],
        };
        let mut requests = Vec::new();
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            self.incoming.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                requests.extend(KeeperRequest::decode(&std::mem::take(&mut self.incoming)));
            }
        }
        requests
    }

    pub fn queue(&mut self, message: &impl Serialize) {
        // Outcomes hold no paths, which alone can fail to become JSON.
        let _ = push_line(&mut self.outgoing, message);
    }

    pub fn flush(&mut self) {
        if self.outgoing.is_empty() {
            return;
        }
        match (&*self.stream).write(&self.outgoing) {
            Ok(count) if count < self.outgoing.len() => drop(self.outgoing.drain(..count)),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Ok(_) => self.outgoing = Vec::new(),
            // The next snapshot repeats what is dropped here.
            Err(_) => {
                self.outgoing = Vec::new();
                self.cut_off();
            }
        }
    }
}
