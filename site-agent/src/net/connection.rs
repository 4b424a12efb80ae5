//! An admitted connection to a peer: its queue of outgoing messages, and the detection of stalls.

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

use super::{NetworkError, framing, lock, write_frame};

const MAX_QUEUE_BYTES: usize = 64 << 20;
/// When nothing has been acknowledged for this long, a new connection is likely to work sooner than QUIC's retries.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// Bulk streams yield to the control stream, which carries messages. Datagrams go ahead of both.
pub const BULK_PRIORITY: i32 = -1;

/// The reason that QUIC gives the peer when a connection is closed.
#[derive(Clone, Copy)]
pub enum CloseCode {
    Done = 0,
    /// Another connection between the same sites won.
    Replaced = 1,
    /// A message could not be queued.
    Overflow = 2,
    /// The peer sent something that could not be decoded.
    Malformed = 3,
}

impl From<CloseCode> for VarInt {
    fn from(close: CloseCode) -> Self {
        Self::from_u32(close as u32)
    }
}

/// The first frame of each stream other than the control stream, which says what the stream is for.
#[derive(Serialize, Deserialize)]
pub enum StreamHeader {
    Bulk,
    DialBack(Vec<String>),
    Inquire,
}

/// A QUIC connection to an admitted peer, with the messages that wait to be written to it.
pub struct PeerConnection {
    pub quic: Connection,
    /// The release of gridlb that the peer runs.
    pub release: String,
    queue: Mutex<SendQueue>,
    queued: Notify,
    /// The number of acknowledgements received, and the time, when the first data after the latest of them was
    /// sent.
    unacknowledged: Mutex<Option<(u64, Instant)>>,
    ack_expected: Notify,
    aborted: AtomicBool,
}

#[derive(Default)]
struct SendQueue {
    frames: Vec<u8>,
    /// The size in bytes of the batch that is being written.
    writing: usize,
    finishing: bool,
}

impl PeerConnection {
    pub fn new(quic: Connection, release: String) -> Self {
        Self {
            quic,
            release,
            queue: Mutex::default(),
            queued: Notify::new(),
            unacknowledged: Mutex::default(),
            ack_expected: Notify::new(),
            aborted: AtomicBool::new(false),
        }
    }

    pub fn send(&self, message: &Message) {
        if message.is_datagram() {
            self.expect_ack();
            let _ = self.quic.send_datagram(wire::encode(message).into());
        } else if let Err(error) = framing::encode(message).and_then(|frame| self.enqueue(&frame)) {
            // A message may be lost only with its connection.
            tracing::warn!(peer = %self.quic.remote_address(), %error, "cannot queue a message");
            self.abort(CloseCode::Overflow);
        }
    }

    pub async fn open(&self, header: &StreamHeader) -> Result<(SendStream, RecvStream), NetworkError> {
        let (mut send, recv) = self.quic.open_bi().await?;
        let _ = send.set_priority(BULK_PRIORITY);
        self.expect_ack();
        write_frame(&mut send, header).await?;
        Ok((send, recv))
    }

    /// Closes at once, and drops whatever has arrived but is still unread.
    pub fn abort(&self, why: CloseCode) {
        self.aborted.store(true, Ordering::Relaxed);
        self.close(why);
    }

    pub fn close(&self, why: CloseCode) {
        // Closing again would overwrite the peer's reason.
        if self.quic.close_reason().is_none() {
            self.quic.close(why.into(), &[]);
        }
    }

    /// Ends the control stream after what is queued. The peer closes once it has read that far.
    pub fn finish(&self) {
        lock(&self.queue).finishing = true;
        self.queued.notify_one();
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.load(Ordering::Relaxed)
    }

    /// Whether the peer closed this connection in favour of another, which should arrive soon.
    pub fn awaits_replacement(&self) -> bool {
        matches!(
            self.quic.close_reason(),
            Some(ConnectionError::ApplicationClosed(close)) if close.error_code == CloseCode::Replaced.into()
        )
    }

    pub fn is_closed(&self) -> bool {
        self.quic.close_reason().is_some()
    }

    pub fn is_healthy(&self) -> bool {
        !self.is_closed() && !self.is_stalled()
    }

    pub fn is_stalled(&self) -> bool {
        self.unacknowledged_for().is_some_and(|span| span >= STALL_TIMEOUT)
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

    /// Calls `redial` repeatedly during a stall. An unused connection sets no timer.
    pub async fn watch(&self, redial: impl Fn()) {
        loop {
            self.ack_expected.notified().await;
            while self.unacknowledged_for().is_some() {
                sleep(STALL_CHECK_INTERVAL).await;
                if self.is_stalled() {
                    redial();
                }
            }
        }
    }

    fn enqueue(&self, frame: &[u8]) -> Result<(), NetworkError> {
        let mut queue = lock(&self.queue);
        let bytes = queue.writing + queue.frames.len() + frame.len();
        if bytes > MAX_QUEUE_BYTES {
            return Err(NetworkError::TooLong { bytes, limit: MAX_QUEUE_BYTES });
        }
        queue.frames.extend_from_slice(frame);
        self.queued.notify_one();
        Ok(())
    }

    /// Starts the stall timer. Call this before sending, or a quick acknowledgement would be missed.
    fn expect_ack(&self) {
        let mut unacknowledged = lock(&self.unacknowledged);
        let acks = self.acks();
        if unacknowledged.is_none_or(|(before, _)| before != acks) {
            *unacknowledged = Some((acks, Instant::now()));
            self.ack_expected.notify_one();
        }
    }

    fn unacknowledged_for(&self) -> Option<Duration> {
        let (before, since) = (*lock(&self.unacknowledged))?;
        (before == self.acks()).then(|| since.elapsed())
    }

    /// Counts the acknowledgements received. Other packets prove nothing, since the peer's may arrive while this
    /// site's are lost.
    fn acks(&self) -> u64 {
        self.quic.stats().frame_rx.acks
    }
}
