//! The sending half of an admitted connection, and the signs that it has gone dead.

use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use common::message::Message;
use common::wire;
use quinn::{Connection, ConnectionError, RecvStream, SendStream, VarInt};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::{Error, frame, lock, write_frame};

const QUEUE_BYTES: usize = 64 << 20;
/// With nothing acknowledged for this long, a fresh connection is a better bet than QUIC's back-off.
const STALL: Duration = Duration::from_secs(2);
const STALL_CHECK: Duration = Duration::from_millis(500);
/// Below the control stream. Datagrams go ahead of both.
pub const BULK_PRIORITY: i32 = -1;

/// Why a connection was closed, as QUIC tells the peer.
#[derive(Clone, Copy)]
pub enum Close {
    Done = 0,
    /// Another connection between the same sites won.
    Replaced = 1,
    Overflow = 2,
    Malformed = 3,
}

impl From<Close> for VarInt {
    fn from(close: Close) -> Self {
        Self::from_u32(close as u32)
    }
}

/// Opens each stream after the control stream.
#[derive(Serialize, Deserialize)]
pub enum Opening {
    Bulk,
    DialBack(Vec<String>),
    Inquire,
}

pub struct Link {
    pub connection: Connection,
    /// The peer's.
    pub release: String,
    queue: Mutex<Queue>,
    queued: Notify,
    /// How many acknowledgements had come when we sent the first thing since the latest, and when that was.
    waiting: Mutex<Option<(u64, Instant)>>,
    began_waiting: Notify,
    cut: AtomicBool,
}

#[derive(Default)]
struct Queue {
    frames: Vec<u8>,
    /// Bytes in the batch that is being written.
    writing: usize,
    finishing: bool,
}

impl Link {
    pub fn new(connection: Connection, release: String) -> Self {
        Self {
            connection,
            release,
            queue: Mutex::default(),
            queued: Notify::new(),
            waiting: Mutex::default(),
            began_waiting: Notify::new(),
            cut: AtomicBool::new(false),
        }
    }

    pub fn send(&self, message: &Message) {
        if message.is_datagram() {
            self.expect_ack();
            let _ = self.connection.send_datagram(wire::encode(message).into());
        } else if let Err(error) = frame::encode(message).and_then(|frame| self.enqueue(&frame)) {
            // A message may be lost only with its connection.
            tracing::warn!(peer = %self.connection.remote_address(), %error, "cannot queue a message");
            self.cut(Close::Overflow);
        }
    }

    pub async fn open(&self, opening: &Opening) -> Result<(SendStream, RecvStream), Error> {
        let (mut send, recv) = self.connection.open_bi().await?;
        let _ = send.set_priority(BULK_PRIORITY);
        self.expect_ack();
        write_frame(&mut send, opening).await?;
        Ok((send, recv))
    }

    /// Closes at once. What has arrived and is still unread is dropped.
    pub fn cut(&self, why: Close) {
        self.cut.store(true, Ordering::Relaxed);
        self.close(why);
    }

    pub fn close(&self, why: Close) {
        // Closing again would overwrite the peer's reason.
        if self.connection.close_reason().is_none() {
            self.connection.close(why.into(), &[]);
        }
    }

    /// Ends the control stream after what is queued. The peer closes once it has read that far.
    pub fn finish(&self) {
        lock(&self.queue).finishing = true;
        self.queued.notify_one();
    }

    pub fn is_cut(&self) -> bool {
        self.cut.load(Ordering::Relaxed)
    }

    /// Whether the peer closed this in favour of a connection that we are about to see.
    pub fn awaits_successor(&self) -> bool {
        matches!(
            self.connection.close_reason(),
            Some(ConnectionError::ApplicationClosed(close)) if close.error_code == Close::Replaced.into()
        )
    }

    pub fn is_closed(&self) -> bool {
        self.connection.close_reason().is_some()
    }

    pub fn is_sound(&self) -> bool {
        !self.is_closed() && !self.is_stalled()
    }

    pub fn is_stalled(&self) -> bool {
        self.waited().is_some_and(|span| span >= STALL)
    }

    /// Writes the queue to the control stream, in batches of whatever has gathered.
    pub async fn write(&self, stream: &mut SendStream) -> io::Result<()> {
        loop {
            let (batch, finishing) = {
                let mut queue = lock(&self.queue);
                queue.writing = queue.frames.len();
                (std::mem::take(&mut queue.frames), queue.finishing)
            };
            if !batch.is_empty() {
                self.expect_ack();
                stream.write_chunk(batch.into()).await?;
            } else if finishing {
                return Ok(stream.finish()?);
            } else {
                self.queued.notified().await;
            }
        }
    }

    /// Calls `redial` again and again during a stall. An unused link sets no timer.
    pub async fn watch(&self, redial: impl Fn()) {
        loop {
            self.began_waiting.notified().await;
            while self.waited().is_some() {
                sleep(STALL_CHECK).await;
                if self.is_stalled() {
                    redial();
                }
            }
        }
    }

    fn enqueue(&self, frame: &[u8]) -> Result<(), Error> {
        let mut queue = lock(&self.queue);
        let bytes = queue.writing + queue.frames.len() + frame.len();
        if bytes > QUEUE_BYTES {
            return Err(Error::TooLong { bytes, limit: QUEUE_BYTES });
        }
        queue.frames.extend_from_slice(frame);
        self.queued.notify_one();
        Ok(())
    }

    /// Comes before the sending, or a quick acknowledgement would be missed.
    fn expect_ack(&self) {
        let mut waiting = lock(&self.waiting);
        let acks = self.acks();
        if waiting.is_none_or(|(before, _)| before != acks) {
            *waiting = Some((acks, Instant::now()));
            self.began_waiting.notify_one();
        }
    }

    fn waited(&self) -> Option<Duration> {
        let (before, since) = (*lock(&self.waiting))?;
        (before == self.acks()).then(|| since.elapsed())
    }

    /// Other packets prove nothing: the peer's may arrive while ours are lost or held back.
    fn acks(&self) -> u64 {
        self.connection.stats().frame_rx.acks
    }
}
