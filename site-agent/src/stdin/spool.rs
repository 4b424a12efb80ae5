//! One job's standard input at its origin: a folder of segments, and a file `end` with its length once it is whole.
//!
//! The sender may be only so far ahead of the task. An input is kept whole for retries up to a size, and past that
//! each segment goes as soon as the task's site has it. So a spool's size is bounded, and the input's is not.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use api::StdinReceipt;
use common::limits::{STDIN_AHEAD_BYTES, STDIN_KEPT_BYTES};
use runner::StdinChunk;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};

use crate::blocking;
use crate::disk::{private_file, sync_parent};

const SEGMENT_BYTES: u64 = 16 << 20;
/// The most bytes that one read returns.
pub const PORTION_BYTES: u64 = 2 << 20;
/// The longest that a sender waits for room, or a reader for data, in one call.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(3);
/// An input without a sender for this long is cut off. That leaves `run` the time to find an agent that has restarted.
const SENDER_TIMEOUT: Duration = Duration::from_secs(10);

/// One job's standard input on disk. Its submitter appends to it, and the task's site reads from it.
pub struct StdinSpool {
    dir: PathBuf,
    state: watch::Sender<SpoolState>,
    /// This is held while files are written or deleted.
    writing: Arc<Mutex<()>>,
}

#[derive(Clone, Copy)]
struct SpoolState {
    length: u64,
    is_whole: bool,
    /// The spool's job has ended.
    is_closed: bool,
    /// The first segment that has not been deleted.
    first_segment: u64,
    /// The furthest offset that a reader has asked for.
    taken: u64,
    senders: usize,
    /// When the last sender left.
    last_sender_left: Instant,
}

/// Why a spool has not taken some bytes.
pub enum AppendError {
    /// The bytes would not join on to the input, which has this length.
    Gap(u64),
    Io(io::Error),
}

/// Stands for a connected sender. While one lives, more input may come.
pub struct SenderGuard(Arc<StdinSpool>);

impl StdinSpool {
    /// This blocks. No file is made before there is something to keep.
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        let mut segments: Vec<u64> = Vec::new();
        if dir.try_exists()? {
            for entry in dir.read_dir()? {
                segments.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
            }
        }
        let length = match segments.iter().max() {
            Some(last) => last * SEGMENT_BYTES + dir.join(last.to_string()).metadata()?.len(),
            None => 0,
        };
        let state = SpoolState {
            length,
            is_whole: fs::read_to_string(dir.join("end")).is_ok_and(|end| end == length.to_string()),
            is_closed: false,
            first_segment: segments.into_iter().min().unwrap_or(0),
            taken: 0,
            senders: 0,
            last_sender_left: Instant::now(),
        };
        Ok(Self { dir, state: watch::Sender::new(state), writing: Arc::default() })
    }

    pub fn attach_sender(self: &Arc<Self>) -> SenderGuard {
        self.change_quietly(|state| state.senders += 1);
        SenderGuard(self.clone())
    }

    /// Adds bytes at `offset`, passing over those that the spool has already. If the task is far behind, this
    /// waits a little and takes none.
    pub async fn append(
        self: &Arc<Self>,
        offset: u64,
        bytes: Vec<u8>,
        end: bool,
    ) -> Result<StdinReceipt, AppendError> {
        let has_room = |state: &SpoolState| {
            bytes.is_empty()
                || state.is_closed
                || state.length < state.taken.saturating_add(STDIN_AHEAD_BYTES)
        };
        if timeout(LONG_POLL_TIMEOUT, self.state.subscribe().wait_for(has_room)).await.is_ok() {
            let (spool, writing) = (self.clone(), self.writing.clone().lock_owned().await);
            let write = move || {
                let _writing = writing;
                spool.write(offset, &bytes, end)
            };
            blocking(write).await?;
        }
        let state = self.state();
        Ok(StdinReceipt { received: state.length, open: state.is_open() })
    }

    /// Returns the portion at `offset`, which is empty if there is nothing new. To ask for an offset says
    /// that all before it has arrived.
    pub async fn read(self: &Arc<Self>, offset: u64, wait: bool) -> StdinChunk {
        self.state.send_if_modified(|state| {
            let is_further = state.taken < offset && offset <= state.length;
            if is_further {
                state.taken = offset;
            }
            is_further
        });
        let mut changes = self.state.subscribe();
        if wait && self.state().awaits(offset) {
            let _ = timeout(LONG_POLL_TIMEOUT, changes.changed()).await;
        }
        let state = self.state();
        if state.awaits(offset) {
            StdinChunk::Data(Vec::new())
        } else if offset / SEGMENT_BYTES < state.first_segment {
            let kept = STDIN_KEPT_BYTES >> 20;
            StdinChunk::Cut(format!(
                "an input of over {kept} MiB is not kept for another attempt: run it again"
            ))
        } else if offset < state.length {
            let spool = self.clone();
            let read = blocking(move || spool.read_data(offset, state.length)).await;
            let unread =
                |error| StdinChunk::Cut(format!("its origin cannot read the rest ({error}): run it again"));
            read.map_or_else(unread, StdinChunk::Data)
        } else if offset == state.length && state.is_whole {
            StdinChunk::End
        } else {
            StdinChunk::Cut(
                "its sender went away before the end: run it again, or give it none with `run -n`".into(),
            )
        }
    }

    /// Returns once the spool takes no more input.
    pub async fn until_input_ends(&self) {
        let _ = self.state.subscribe().wait_for(|state| !state.is_open()).await;
    }

    /// Whether the spool has had neither bytes nor their end.
    pub fn is_empty(&self) -> bool {
        let state = self.state();
        state.length == 0 && !state.is_whole
    }

    /// Call it when its job has ended. Nothing is written to its folder after this.
    pub async fn close(&self) {
        let _writing = self.writing.lock().await;
        self.state.send_modify(|state| state.is_closed = true);
    }

    fn state(&self) -> SpoolState {
        *self.state.borrow()
    }

    /// Changes the state without waking those who wait on it.
    fn change_quietly(&self, change: impl FnOnce(&mut SpoolState)) {
        self.state.send_if_modified(|state| {
            change(state);
            false
        });
    }

    fn write(&self, offset: u64, bytes: &[u8], end: bool) -> Result<(), AppendError> {
        let state = self.state();
        if !state.is_open() {
            return Ok(());
        }
        let known = state.length.checked_sub(offset).ok_or(AppendError::Gap(state.length))?;
        // A late repeat of an earlier request has nothing to add, and cannot end the input.
        let Some(new) = usize::try_from(known).ok().and_then(|known| bytes.get(known..)) else {
            return Ok(());
        };
        self.write_data(new).map_err(AppendError::Io)?;
        self.drop_taken_segments();
        if end { self.seal().map_err(AppendError::Io) } else { Ok(()) }
    }

    fn write_data(&self, mut bytes: &[u8]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        while !bytes.is_empty() {
            let length = self.state().length;
            let (segment, within) = (length / SEGMENT_BYTES, length % SEGMENT_BYTES);
            let (part, rest) = bytes.split_at(bytes.len().min((SEGMENT_BYTES - within) as usize));
            private_file().open(self.segment(segment))?.write_all_at(part, within)?;
            self.state.send_modify(|state| state.length += part.len() as u64);
            bytes = rest;
        }
        Ok(())
    }

    /// The last segment always stays, since it shows the length.
    fn drop_taken_segments(&self) {
        let SpoolState { first_segment, taken, .. } = self.state();
        if taken > STDIN_KEPT_BYTES {
            let needed = (taken - 1) / SEGMENT_BYTES;
            self.change_quietly(|state| state.first_segment = first_segment.max(needed));
            for segment in first_segment..needed {
                let _ = fs::remove_file(self.segment(segment));
            }
        }
    }

    /// The task need not wait for the disk. But the file `end` must never vouch for data that a power cut can take.
    fn seal(&self) -> io::Result<()> {
        self.state.send_modify(|state| state.is_whole = true);
        let SpoolState { first_segment, length, .. } = self.state();
        let record = || {
            for segment in first_segment..length.div_ceil(SEGMENT_BYTES) {
                File::open(self.segment(segment))?.sync_data()?;
            }
            files::write_atomically(&self.dir.join("end"), length.to_string().as_bytes())?;
            sync_parent(&self.dir)
        };
        // After a failure the input is open again, so that the sender can repeat its end.
        record().inspect_err(|_| self.change_quietly(|state| state.is_whole = false))
    }

    fn read_data(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let (segment, within) = (offset / SEGMENT_BYTES, offset % SEGMENT_BYTES);
        let count = (length - offset).min(SEGMENT_BYTES - within).min(PORTION_BYTES) as usize;
        // One more byte is added when it is encoded.
        let mut bytes = vec![0; count + 1];
        bytes.truncate(count);
        File::open(self.segment(segment))?.read_exact_at(&mut bytes, within)?;
        Ok(bytes)
    }

    fn segment(&self, number: u64) -> PathBuf {
        self.dir.join(number.to_string())
    }
}

impl SpoolState {
    fn is_open(&self) -> bool {
        !self.is_whole && !self.is_closed
    }

    /// Whether the byte at `offset` has not come, and still may.
    fn awaits(&self, offset: u64) -> bool {
        offset >= self.length
            && !self.is_whole
            && (self.senders > 0 || self.last_sender_left.elapsed() < SENDER_TIMEOUT)
    }
}

impl Drop for SenderGuard {
    fn drop(&mut self) {
        self.0.change_quietly(|state| {
            state.senders -= 1;
            state.last_sender_left = Instant::now();
        });
    }
}
