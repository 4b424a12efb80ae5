//! Copies a run's output from its pipes to the spool, up to a limit.

use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::PathBuf;
use std::time::Duration;

use common::limits::INLINE_OUTPUT_BYTES;
use common::{Channel, Output, RunId};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::{Account, Dirs};

const CHUNK_BYTES: usize = 64 << 10;
/// A job can grow its pipe to 1 MiB. More than that comes from a process that would not die.
const FINAL_CHUNKS: usize = 32;
/// A pause after each full chunk that is thrown away, so that `yes` costs little CPU.
const THROTTLE: Duration = Duration::from_micros(500);
const TAIL_BYTES: usize = 16 << 10;

/// One channel of one run.
pub(super) struct Capture {
    pipe: OwnedFd,
    path: PathBuf,
    /// Made at the first byte.
    file: Option<File>,
    limit: u64,
    length: u64,
    /// All of the output, for as long as it could go inline.
    copy: Option<Vec<u8>>,
    /// The end of the output, past the limit too, if it was asked for.
    tail: Option<Vec<u8>>,
    capped: bool,
    /// Why the file lacks some of the output.
    failure: Option<io::Error>,
}

impl Capture {
    /// Also returns the end that the job writes to.
    pub fn new(path: PathBuf, limit: u64, account: Option<&Account>) -> io::Result<(Self, OwnedFd)> {
        let (pipe, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        if let Some(account) = account {
            // Or `echo > /dev/stdout` would be refused.
            fchown(&writer, Some(account.uid), Some(account.gid))?;
        }
        let copy = Some(Vec::new());
        Ok((
            Self { pipe, path, file: None, limit, length: 0, copy, tail: None, capped: false, failure: None },
            writer,
        ))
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

    /// Takes one chunk, and says whether there was any.
    pub fn pump(&mut self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); CHUNK_BYTES];
        let Ok((bytes, _)) = rustix::io::read(&self.pipe, &mut buffer) else { return false };
        if let Some(tail) = &mut self.tail {
            tail.extend_from_slice(bytes);
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        }
        if !self.capped {
            let room = usize::try_from(self.limit - self.length).unwrap_or(usize::MAX);
            self.store(&bytes[..bytes.len().min(room)]);
            if bytes.len() > room {
                self.capped = true;
                self.store(notice(format_args!("it passed the limit of {} bytes", self.limit)).as_bytes());
            }
        } else if bytes.len() > CHUNK_BYTES / 16 {
            std::thread::sleep(THROTTLE);
        }
        !bytes.is_empty()
    }

    fn store(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        self.copy.take_if(|_| self.length > INLINE_OUTPUT_BYTES);
        self.copy.iter_mut().for_each(|copy| copy.extend_from_slice(bytes));
        if self.failure.is_none() && !bytes.is_empty() {
            self.failure = self.write(bytes).err();
        }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut options = File::options();
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                none.insert(options.write(true).create(true).truncate(true).mode(0o600).open(&self.path)?)
            }
        };
        file.write_all(bytes)
    }

    fn make_durable(&mut self) {
        // The disk may have room again by now. If not, there is nowhere left to say so.
        if let Some(error) = self.failure.take() {
            let _ = self.write(notice(error).as_bytes());
        }
        let _ = self.file.as_ref().map(File::sync_all);
    }
}

/// Takes what is left in the pipes. Output that does not go inline is on disk afterwards.
pub(super) fn conclude(dirs: &Dirs, channels: &mut [Capture; 2], files: bool) -> Output {
    for channel in channels.iter_mut() {
        let _ = (0..FINAL_CHUNKS).all(|_| channel.pump());
    }
    let [stdout, stderr] = &mut *channels;
    if !files
        && stdout.length + stderr.length <= INLINE_OUTPUT_BYTES
        && let (Some(stdout), Some(stderr)) = (stdout.copy.take(), stderr.copy.take())
    {
        return Output::Inline { stdout, stderr };
    }
    channels.iter_mut().for_each(Capture::make_durable);
    let _ = File::open(dirs.spool()).and_then(|dir| dir.sync_all());
    Output::Spooled { files }
}

/// What a run had printed when its keeper died.
pub(super) fn salvage(dirs: &Dirs, run: RunId, files: bool) -> Output {
    let paths = [Channel::Stdout, Channel::Stderr].map(|channel| dirs.output(run, channel));
    if !files
        && paths.iter().flat_map(fs::metadata).map(|metadata| metadata.len()).sum::<u64>()
            <= INLINE_OUTPUT_BYTES
    {
        let [stdout, stderr] = paths.map(|path| fs::read(path).unwrap_or_default());
        return Output::Inline { stdout, stderr };
    }
    paths.iter().chain([&dirs.spool()]).flat_map(File::open).for_each(|file| _ = file.sync_all());
    Output::Spooled { files }
}

fn notice(cause: impl std::fmt::Display) -> String {
    format!("\n[gridlb: output truncated: {cause}]\n")
}
