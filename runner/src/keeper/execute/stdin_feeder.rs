//! Copies a run's standard input from its queue into a pipe, on a thread of its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use common::Note;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::{Errno, ioctl_fionread};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::keeper::waker::PollWaker;
use crate::{Account, KeeperDirs, Launch, StdinChunk, StdinQueue};

/// The pipe of one run's standard input, and the thread that fills it.
pub(super) struct StdinFeeder {
    /// The job's end of the pipe. This copy shows what the job has left unread.
    reader: OwnedFd,
    begin: Option<mpsc::Sender<()>>,
    ended: Arc<PollWaker>,
    thread: Option<JoinHandle<Option<Note>>>,
}

impl StdinFeeder {
    /// Returns `None` for a job without standard input.
    pub fn new(dirs: &KeeperDirs, launch: &Launch, account: Option<&Account>) -> io::Result<Option<Self>> {
        if !launch.spec.stdin {
            return Ok(None);
        }
        let (reader, pipe) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        if let Some(account) = account {
            // Otherwise the job could not open `/dev/stdin`.
            fchown(&reader, Some(account.uid), Some(account.gid))?;
        }
        let ((begin, begun), ended) = (mpsc::channel(), Arc::new(PollWaker::new()?));
        let feed = StdinCopier { queue: StdinQueue::new(dirs, launch.run), pipe, ended: ended.clone() };
        let thread = thread::Builder::new().spawn(move || begun.recv().ok().and_then(|()| feed.run()))?;
        Ok(Some(Self { reader, begin: Some(begin), ended, thread: Some(thread) }))
    }

    pub fn pipe(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }

    /// Call it once the job has started. A start that fails leaves the queue as it was.
    pub fn begin(&self) {
        if let Some(begin) = &self.begin {
            let _ = begin.send(());
        }
    }

    /// Call it once the job's processes have ended. Returns a note if they read on to where the input was cut.
    pub fn finish(mut self) -> Option<Note> {
        let cut = self.stop_thread()?;
        if has_unread(&self.reader) { None } else { Some(cut) }
    }

    fn stop_thread(&mut self) -> Option<Note> {
        self.begin = None;
        let thread = self.thread.take()?;
        self.ended.wake();
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for StdinFeeder {
    fn drop(&mut self) {
        self.stop_thread();
    }
}

/// What the feeding thread works with.
struct StdinCopier {
    queue: StdinQueue,
    pipe: OwnedFd,
    ended: Arc<PollWaker>,
}

/// Each method returns `None` as soon as the run has ended.
impl StdinCopier {
    /// Returns a note if it has marked a cut. The pipe closes either way.
    fn run(self) -> Option<Note> {
        let (mut offset, mut previous) = (0, None);
        let cause = loop {
            let chunk = self.until(|| self.queue.get(offset).transpose())?;
            if let Some(previous) = previous.replace(offset) {
                self.queue.release(previous);
            }
            let written = match chunk {
                Ok(StdinChunk::Data(bytes)) => self.write(&bytes)?.map(|()| bytes.len()),
                Ok(StdinChunk::End) => return None,
                Ok(StdinChunk::Cut(cause)) => break cause,
                Err(error) => Err(error),
            };
            match written {
                Ok(count) => offset += count as u64,
                Err(error) => break format!("the rest could not be passed on ({error}): retry it"),
            }
        };
        // Nothing shows that a process has met the end of a pipe, but a byte that is gone shows that it has read
        // this far. The byte goes in alone, so that it does not come with the last line to one that wants no more.
        self.until(|| (!has_unread(&self.pipe)).then_some(()))?;
        let _ = self.write(b"\0")?;
        Some(Note::StdinCut { after: offset, cause })
    }

    fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let began = Instant::now();
        loop {
            if let Some(found) = look() {
                return Some(found);
            }
            let pause = StdinQueue::pause(began.elapsed()).try_into().ok();
            if poll(&mut [PollFd::new(self.ended.fd(), PollFlags::IN)], pause.as_ref()) == Ok(1) {
                return None;
            }
        }
    }

    fn write(&self, mut bytes: &[u8]) -> Option<io::Result<()>> {
        while !bytes.is_empty() {
            let mut fds =
                [PollFd::new(self.ended.fd(), PollFlags::IN), PollFd::new(&self.pipe, PollFlags::OUT)];
            let _ = poll(&mut fds, None);
            if !fds[0].revents().is_empty() {
                return None;
            }
            match rustix::io::write(&self.pipe, bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Some(Err(error.into())),
            }
        }
        Some(Ok(()))
    }
}

fn has_unread(pipe: &OwnedFd) -> bool {
    ioctl_fionread(pipe).is_ok_and(|count| count > 0)
}
