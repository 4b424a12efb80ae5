//! Copies a run's output from its pipes to the spool, and keeps account of any that does not get there.
//!
//! While the disk has no room, the pipe is not read, so the task waits in its own `write`. Once output has been
//! dropped, all that follows is dropped too: the file is always the beginning of the output, with no gap.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use common::limits::{INLINE_OUTPUT_BYTES, OUTPUT_WAIT_SECONDS};
use common::{Channel, Note, Output, RunId};
use files::RESERVE_BYTES;
use rustix::fs::{OFlags, fcntl_setfl, syncfs};
use rustix::io::ioctl_fionread;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::{Account, KeeperDirs, Launch, Redirect};
use files::disk;

const CHUNK_BYTES: usize = 64 << 10;
/// A pause after each full chunk that is thrown away, so that `yes` costs little CPU.
const DISCARD_PAUSE: Duration = Duration::from_micros(500);
const TAIL_BYTES: usize = 16 << 10;
/// Long output stops a little short of the reserve, so that the site goes on taking jobs.
const KEEP_FREE_BYTES: u64 = RESERVE_BYTES + (1 << 20);

/// The capture of one run's stdout or stderr.
pub(super) struct OutputCapture {
    channel: Channel,
    pipe: OwnedFd,
    path: PathBuf,
    /// The spool file, which is made when the first byte arrives.
    file: Option<File>,
    limit: u64,
    /// Bytes read from the pipe, whether they were kept or not.
    received: u64,
    /// Bytes that the file has taken.
    written: u64,
    /// All of the output, for as long as it could go inline.
    copy: Option<Vec<u8>>,
    /// The end of the output, past the limit too, if it was asked for.
    tail: Option<Vec<u8>>,
    /// Output that the file has not taken yet.
    unwritten: Vec<u8>,
    /// Since when the task has been held up because the file takes no more.
    waiting_since: Option<Instant>,
    /// Why the file lacks some of the output.
    failure: Option<io::Error>,
}

impl OutputCapture {
    /// Also returns the end of the pipe that the job writes to.
    pub fn new(
        dirs: &KeeperDirs,
        launch: &Launch,
        channel: Channel,
        account: Option<&Account>,
    ) -> io::Result<(Self, OwnedFd)> {
        let (pipe, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        if let Some(account) = account {
            // Otherwise `echo > /dev/stdout` would be refused.
            fchown(&writer, Some(account.uid), Some(account.gid))?;
        }
        let capture = Self {
            channel,
            pipe,
            path: dirs.output(launch.run, channel),
            file: None,
            limit: launch.output_limit,
            received: 0,
            written: 0,
            copy: Some(Vec::new()),
            tail: None,
            unwritten: Vec::new(),
            waiting_since: None,
            failure: None,
        };
        Ok((capture, writer))
    }

    pub fn pipe(&self) -> &OwnedFd {
        &self.pipe
    }

    pub fn keep_tail(&mut self) {
        self.tail = Some(Vec::new());
    }

    pub fn tail(&self) -> &[u8] {
        self.tail.as_deref().unwrap_or_default()
    }

    /// How much the job has printed so far, with what is still in the pipe.
    pub fn printed(&self) -> u64 {
        self.received + ioctl_fionread(&self.pipe).unwrap_or(0)
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    /// While this is true, the caller must leave the pipe alone, and call [`Self::flush`] from time to time.
    pub fn is_waiting_for_room(&self) -> bool {
        self.waiting_since.is_some()
    }

    /// Takes one chunk, and says whether there was any.
    pub fn copy_output(&mut self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); CHUNK_BYTES];
        let Ok((bytes, _)) = rustix::io::read(&self.pipe, &mut buffer) else { return false };
        if let Some(tail) = &mut self.tail {
            tail.extend_from_slice(bytes);
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        }
        let room = if self.failure.is_some() { 0 } else { self.limit.saturating_sub(self.received) };
        let kept = &bytes[..room.min(bytes.len() as u64) as usize];
        self.received += bytes.len() as u64;
        if !kept.is_empty() {
            self.keep(kept);
        } else if bytes.len() > CHUNK_BYTES / 16 {
            std::thread::sleep(DISCARD_PAUSE);
        }
        !bytes.is_empty()
    }

    fn keep(&mut self, bytes: &[u8]) {
        if let Some(copy) = &mut self.copy {
            copy.extend_from_slice(bytes);
        }
        self.copy.take_if(|copy| copy.len() as u64 > INLINE_OUTPUT_BYTES);
        self.unwritten.extend_from_slice(bytes);
        self.flush();
    }

    /// Tries to write what the file lacks, and gives up if that has failed for too long.
    pub fn flush(&mut self) {
        match self.write() {
            Ok(()) => self.waiting_since = None,
            // Output that can still go inline does not need the file.
            Err(_) if self.copy.is_some() => {}
            Err(error) => {
                let since = self.waiting_since.get_or_insert_with(Instant::now);
                if since.elapsed().as_secs() >= OUTPUT_WAIT_SECONDS {
                    self.give_up(error);
                }
            }
        }
    }

    fn give_up(&mut self, error: io::Error) {
        self.unwritten = Vec::new();
        self.waiting_since = None;
        self.failure = Some(error);
    }

    fn write(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let mut options = File::options();
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                none.insert(options.write(true).create(true).truncate(true).mode(0o600).open(&self.path)?)
            }
        };
        let needed = KEEP_FREE_BYTES + self.unwritten.len() as u64;
        let is_long = self.received > INLINE_OUTPUT_BYTES;
        if is_long && matches!(disk::free_bytes(file), Ok(Some(free)) if free < needed) {
            return Err(disk_full());
        }
        while !self.unwritten.is_empty() {
            match file.write(&self.unwritten)? {
                0 => return Err(ErrorKind::WriteZero.into()),
                count => {
                    self.unwritten.drain(..count);
                    self.written += count as u64;
                }
            }
        }
        Ok(())
    }

    /// Takes what is in the pipe now, and no more: a process that would not die may go on printing.
    pub fn drain(&mut self) {
        let end = self.printed();
        while self.received < end && self.copy_output() {}
    }

    /// The output will not go inline, so the file must take all of it.
    pub fn require_file(&mut self, dirs: &KeeperDirs) {
        // The run's own files may be what fills the disk, and short output is where it says so.
        if self.copy.take().is_some() && !self.unwritten.is_empty() {
            dirs.make_room_for_results();
        }
        self.flush();
    }

    /// Stops waiting for room, and puts the file on disk.
    pub fn sync(&mut self) {
        if let Err(error) = self.write() {
            self.give_up(error);
        }
        if let Some(Err(error)) = self.file.as_ref().map(File::sync_all) {
            self.failure.get_or_insert(error);
        }
    }

    /// What is missing from the output.
    pub fn losses(&self) -> Vec<Note> {
        let (channel, mut notes) = (self.channel, Vec::new());
        if let Some(error) = &self.failure {
            notes.push(Note::OutputNotStored { channel, cause: error.to_string() });
        }
        if self.received > self.limit {
            notes.push(Note::OutputOverLimit { channel, limit: self.limit });
        }
        notes
    }
}

/// All of the output, if it is short enough to go with the outcome.
pub(super) fn take_inline([stdout, stderr]: &mut [OutputCapture; 2]) -> Option<Output> {
    let length = stdout.copy.as_ref()?.len() + stderr.copy.as_ref()?.len();
    if length as u64 > INLINE_OUTPUT_BYTES {
        return None;
    }
    Some(Output::Inline { stdout: stdout.copy.take()?, stderr: stderr.copy.take()? })
}

/// Puts the files and their names on disk.
pub(super) fn make_durable(dirs: &KeeperDirs, channels: &mut [OutputCapture; 2]) {
    for channel in channels.iter_mut() {
        channel.sync();
    }
    if File::open(dirs.spool()).and_then(|dir| dir.sync_all()).is_ok() {
        return;
    }
    // The keeper may be out of descriptors, and some file systems cannot sync a directory.
    for channel in channels {
        if let Some(Err(errno)) = channel.file.as_ref().map(syncfs) {
            channel.failure.get_or_insert(errno.into());
        }
    }
}

/// A job writes to the files of a `redirect` itself, and a script goes on after a write has failed.
/// So output whose disk is full at the job's end cannot be taken for whole.
pub(super) fn redirect_losses(redirect: &Redirect, dir: &Path, account: Option<&Account>) -> Vec<Note> {
    let is_full = |path: &Path| path.is_file() && disk::is_exhausted(path, account.is_none());
    let look = || {
        let mut notes = Vec::new();
        let files = [(Channel::Stdout, Some(&redirect.stdout)), (Channel::Stderr, redirect.stderr.as_ref())];
        for (channel, file) in files {
            if let Some(file) = file.filter(|file| is_full(&dir.join(file))) {
                notes.push(Note::OutputNotStored { channel, cause: format!("the disk of {file:?} is full") });
            }
        }
        notes
    };
    Account::act(account, look).unwrap_or_default()
}

/// What a run had printed when its keeper died.
pub(super) fn salvage(dirs: &KeeperDirs, run: RunId, files: bool) -> Output {
    let paths = [Channel::Stdout, Channel::Stderr].map(|channel| dirs.output(run, channel));
    let read = |path: &PathBuf| match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        result => result,
    };
    let lengths = paths.each_ref().map(|path| path.metadata().map_or(0, |found| found.len()));
    // A file that cannot be read just now stays in the spool, to be fetched from there.
    if !files
        && lengths.iter().sum::<u64>() <= INLINE_OUTPUT_BYTES
        && let [Ok(stdout), Ok(stderr)] = paths.each_ref().map(read)
    {
        return Output::Inline { stdout, stderr };
    }
    for file in paths.iter().chain([&dirs.spool()]).flat_map(File::open) {
        let _ = file.sync_all();
    }
    Output::Spooled { files, lengths }
}

fn disk_full() -> io::Error {
    io::Error::new(ErrorKind::StorageFull, "the disk is full")
}
