//! Copies bytes both ways between a guest's connection and the one that was opened for it.

use std::cell::Cell;
use std::io;
use std::time::Duration;

use rustix::net::{SendFlags, Shutdown, sockopt};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::coop::consume_budget;

use crate::uploads::Upload;

const COPY_BYTES: usize = 64_000;
/// How long one end has to take what the other sent before it was reset.
const RESET_GRACE: Duration = Duration::from_secs(5);
/// How often a silent end is asked whether it is still there.
pub const KEEPALIVE: Duration = Duration::from_secs(60);
/// How many such questions in a row may go unanswered.
const KEEPALIVE_PROBES: u32 = 15;

/// One of the two connections. To drop it before `shut_down` resets it, so that a cut stream never looks whole.
pub trait Stream {
    async fn read(&self, buffer: &mut [u8]) -> io::Result<usize>;
    async fn write_all(&self, bytes: &[u8]) -> io::Result<()>;
    /// Ends the stream that is being written.
    fn shut_down(&self) -> io::Result<()>;
    /// Waits until a kernel has all that was written.
    async fn flush(&self) {}
    /// Waits until the connection is reset or times out.
    async fn broken(&self);
}

/// Runs until both directions have ended, or one of the connections has failed.
pub async fn relay(guest: &impl Stream, remote: &impl Stream, unfinished: Upload) {
    let failure = WriteFailure::default();
    let upload = async {
        let _unfinished = unfinished;
        copy(guest, remote, &failure).await
    };
    let transfer = async {
        let _ = tokio::try_join!(upload, copy(remote, guest, &failure));
        guest.flush().await;
    };
    // The transfer alone would miss a failure while it waits for the other connection.
    let deadline = async {
        tokio::select! {
            () = guest.broken() => {}
            () = remote.broken() => {}
            () = failure.signal.notified() => {}
        }
        tokio::time::sleep(RESET_GRACE).await;
    };
    tokio::select! {
        () = transfer => {}
        () = deadline => {}
    }
}

/// The kernel reports a reset only once. If a write gets that report, reads then see what looks like a clean end.
#[derive(Default)]
struct WriteFailure {
    happened: Cell<bool>,
    signal: Notify,
}

async fn copy(from: &impl Stream, to: &impl Stream, failure: &WriteFailure) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BYTES];
    loop {
        let written = match from.read(&mut buffer).await? {
            0 if failure.happened.get() => return Err(io::ErrorKind::ConnectionReset.into()),
            0 => break,
            count => to.write_all(&buffer[..count]).await,
        };
        if written.is_err() {
            // The other direction goes on, since a server often says why before it resets.
            failure.happened.set(true);
            failure.signal.notify_one();
            return Ok(());
        }
        consume_budget().await;
    }
    // This fails only after a reset, which stays there for the other direction to read.
    let _ = to.shut_down();
    Ok(())
}

/// A connection of the kernel's.
pub struct Socket(TcpStream);

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        // The sender has already decided what to gather into one segment.
        stream.set_nodelay(true)?;
        sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        // A guest's own probes go no further than this process.
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE)?;
        sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        Ok(Self(stream))
    }
}

impl Stream for Socket {
    async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.async_io(Interest::READABLE, || Ok(rustix::io::read(&self.0, &mut *buffer)?)).await
    }

    async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = || Ok(rustix::net::send(&self.0, bytes, SendFlags::NOSIGNAL)?);
            bytes = &bytes[self.0.async_io(Interest::WRITABLE, send).await?..];
        }
        Ok(())
    }

    fn shut_down(&self) -> io::Result<()> {
        sockopt::set_socket_linger(&self.0, None)?;
        Ok(rustix::net::shutdown(&self.0, Shutdown::Write)?)
    }

    async fn broken(&self) {
        let _ = self.0.ready(Interest::ERROR).await;
    }
}
