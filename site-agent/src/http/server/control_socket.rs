//! Accepts connections to the control socket, and no more from one user than their share.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use common::limits;
use tokio::net::{UnixListener, UnixStream};

use crate::disk::StateDir;
use crate::http::server::connection_limit::{ConnectionLimit, ConnectionPermit};

/// The listener on the Unix socket in the state directory.
pub struct ControlSocket {
    listener: UnixListener,
    limit: ConnectionLimit,
}

impl ControlSocket {
    /// Creates the socket. The directory's lock shows that any socket already there is a dead agent's.
    pub fn bind(dir: &StateDir) -> io::Result<Self> {
        let _ = fs::remove_file(dir.socket());
        // A socket's address holds only 108 bytes, and a descriptor's path is always short.
        let handle = File::open(dir.root())?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{}", handle.as_raw_fd(), api::SOCKET))?;
        let mode = if crate::users::is_root() { 0o666 } else { 0o600 };
        fs::set_permissions(dir.socket(), Permissions::from_mode(mode))?;
        // A connection that reads a log takes two descriptors, so this leaves half of them to the rest.
        let share = (runner::raise_open_files() / 4).min(limits::CONNECTIONS as u64) as usize;
        Ok(Self { listener, limit: ConnectionLimit::new(share) })
    }
}

impl Listener for ControlSocket {
    type Io = UnixStream;
    type Addr = ConnectionPermit;

    async fn accept(&mut self) -> (UnixStream, ConnectionPermit) {
        loop {
            let (stream, _) = Listener::accept(&mut self.listener).await;
            if let Some(peer) = stream.peer_cred().ok().and_then(|peer| self.limit.take(peer.uid())) {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<ConnectionPermit> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Connected<IncomingStream<'_, ControlSocket>> for ConnectionPermit {
    fn connect_info(stream: IncomingStream<'_, ControlSocket>) -> Self {
        stream.remote_addr().clone()
    }
}
