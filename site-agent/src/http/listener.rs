//! Accepts connections to the control socket, and no more from one user than their share.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use common::limits;
use tokio::net::{UnixListener, UnixStream};

/// Connections past a user's share that stay open long enough to be told so. Further ones are just closed.
const TOLD: usize = 16;

pub struct Doorman {
    listener: UnixListener,
    share: usize,
    /// Each of a user's connections holds a clone.
    seats: HashMap<u32, Arc<()>>,
}

/// The other end of a connection. It lives as long as that does.
#[derive(Clone, Debug)]
pub struct Peer {
    pub uid: u32,
    /// The user's share, if this connection is past it.
    pub past: Option<usize>,
    _seat: Arc<()>,
}

impl Doorman {
    pub fn new(listener: UnixListener, open_files: u64) -> Self {
        // A connection that reads a log takes two descriptors, so this leaves half of them to the rest.
        let share = (open_files / 4).min(limits::CONNECTIONS as u64) as usize;
        Self { listener, share, seats: HashMap::new() }
    }

    fn admit(&mut self, stream: &UnixStream) -> Option<Peer> {
        let uid = stream.peer_cred().ok()?.uid();
        self.seats.retain(|_, seat| Arc::strong_count(seat) > 1);
        let seat = self.seats.entry(uid).or_default();
        let held = Arc::strong_count(seat) - 1;
        let past = (held >= self.share).then_some(self.share);
        (held < self.share + TOLD).then(|| Peer { uid, past, _seat: seat.clone() })
    }
}

impl Listener for Doorman {
    type Io = UnixStream;
    type Addr = Peer;

    async fn accept(&mut self) -> (UnixStream, Peer) {
        loop {
            let (stream, _) = Listener::accept(&mut self.listener).await;
            if let Some(peer) = self.admit(&stream) {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<Peer> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Connected<IncomingStream<'_, Doorman>> for Peer {
    fn connect_info(stream: IncomingStream<'_, Doorman>) -> Self {
        stream.remote_addr().clone()
    }
}
