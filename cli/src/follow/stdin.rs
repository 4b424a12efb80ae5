//! Handles the standard input of `gridlb run`: streams it to a single task, and refuses it for an array.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use api::{JobRef, NewJob, StdinQuery};
use common::limits::STDIN_REQUEST_BYTES;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, OFlags, SeekFrom, fcntl_getfl, fstat, seek, stat};
use rustix::io::{Errno, ioctl_fionread, pread};
use rustix::stdio::stdin;
use tokio::sync::{mpsc, oneshot};

use super::ReconnectingClient;
use crate::output;

const READ_BYTES: usize = 256 << 10;
/// How many reads may wait to be sent.
const READS_AHEAD: usize = 32;
/// How long the command before ours in a pipeline gets to print, so that an array is refused before it is queued.
const FIRST_DATA_TIMEOUT: Duration = Duration::from_millis(200);
/// How often a command in the background checks whether it has the terminal again.
const BACKGROUND_POLL_INTERVAL: Duration = Duration::from_millis(100);
const ARRAY_ADVICE: &str = "put the data in a file for --input, make a task of each line with `--each-line -`, or add -n to leave it unread";

/// What `gridlb run` does with its standard input.
#[derive(Clone, Copy, PartialEq)]
pub enum StdinMode {
    Unused,
    Streamed,
    /// The job is an array, and the input is open but has had no data so far. Any that comes is an error.
    Watched,
}

/// What [`peek`] finds on the standard input.
#[derive(PartialEq)]
enum StdinContent {
    Nothing,
    Data,
    NothingYet,
}

impl StdinMode {
    /// Chooses the mode, and marks the job if it is to get the input.
    pub fn choose(job: &mut NewJob) -> Result<Self> {
        if job.array.is_none() && job.lines.is_none() {
            job.stdin = io::stdin().is_terminal() || peek(Some(Duration::ZERO)) != StdinContent::Nothing;
            return Ok(if job.stdin { Self::Streamed } else { Self::Unused });
        }
        if io::stdin().is_terminal() {
            return Ok(Self::Unused);
        }
        let content = peek(Some(FIRST_DATA_TIMEOUT));
        ensure!(
            content != StdinContent::Data,
            "an array's tasks cannot share standard input: {ARRAY_ADVICE}"
        );
        Ok(if content == StdinContent::NothingYet { Self::Watched } else { Self::Unused })
    }

    /// Streams or watches the input until `follow` ends, and returns the result of `follow`.
    pub async fn run_alongside(
        self,
        agent: &ReconnectingClient<'_>,
        id: &JobRef,
        follow: impl Future<Output = Result<ExitCode>>,
    ) -> Result<ExitCode> {
        let mut follow = std::pin::pin!(follow);
        match self {
            Self::Unused => follow.await,
            Self::Streamed => tokio::select! {
                result = &mut follow => result,
                streamed = stream(agent, id) => {
                    // The site then sees the input as cut off, and a task that reads that far does not succeed.
                    if let Err(error) = streamed {
                        output::notice(format!("{error:#}"));
                    }
                    follow.await
                }
            },
            Self::Watched => watch(id, follow).await,
        }
    }
}

/// Watches an array's input. Data that comes once the array is queued does not cancel it, but makes the command
/// fail.
async fn watch(id: &JobRef, follow: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    let (sender, seen) = oneshot::channel();
    let _ = std::thread::Builder::new().spawn(move || sender.send(peek(None)));
    let late = format!("data came on standard input, and the tasks of {id} got none of it: {ARRAY_ADVICE}");
    let mut follow = std::pin::pin!(follow);
    let code = tokio::select! {
        code = &mut follow => code?,
        Ok(StdinContent::Data) = seen => {
            output::notice(format!("data has come on standard input, which {id} does not get: Ctrl-C cancels it"));
            follow.await?
        }
    };
    let content = peek(Some(Duration::ZERO));
    ensure!(content != StdinContent::Data, late);
    if content == StdinContent::NothingYet {
        output::notice(format!(
            "standard input is still open, and the tasks of {id} had none: add -n if that is right"
        ));
    }
    Ok(code)
}

/// Waits up to `timeout` for data on the standard input, without consuming any.
fn peek(timeout: Option<Duration>) -> StdinContent {
    let Ok(found) = fstat(stdin()) else { return StdinContent::Nothing };
    let kind = FileType::from_raw_mode(found.st_mode);
    let is_null = kind.is_char_device() && stat("/dev/null").is_ok_and(|null| null.st_rdev == found.st_rdev);
    if is_null || fcntl_getfl(stdin()).is_ok_and(|flags| flags.contains(OFlags::WRONLY)) {
        return StdinContent::Nothing;
    }
    let count = if kind.is_file() {
        seek(stdin(), SeekFrom::Current(0))
            .and_then(|at| pread(stdin(), &mut [0; 1], at))
            .map(|count| count as u64)
    } else if is_readable(timeout) {
        ioctl_fionread(stdin())
    } else {
        return StdinContent::NothingYet;
    };
    if count == Ok(0) { StdinContent::Nothing } else { StdinContent::Data }
}

fn is_readable(timeout: Option<Duration>) -> bool {
    let timeout = timeout.and_then(|span| span.try_into().ok());
    let mut fds = [PollFd::from_borrowed_fd(stdin(), PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref())) != Ok(0)
}

async fn stream(agent: &ReconnectingClient<'_>, id: &JobRef) -> Result<()> {
    let (sender, reads) = mpsc::channel(READS_AHEAD);
    let reader = std::thread::Builder::new().spawn(move || read_all(&sender));
    reader.context("cannot read standard input")?;
    // This request stays open while we are stopped, as by Ctrl-Z, and closes if we are killed.
    let hold = agent.call(async || agent.client.hold_stdin(id).await);
    tokio::select! {
        sent = send(agent, id, reads) => sent,
        Err(error) = hold => Err(error.into()),
    }
}

/// One read of the standard input. An empty one means that the input has ended.
type ReadResult = io::Result<Vec<u8>>;

async fn send(
    agent: &ReconnectingClient<'_>,
    id: &JobRef,
    mut reads: mpsc::Receiver<ReadResult>,
) -> Result<()> {
    let (mut query, mut unsent) = (StdinQuery::default(), Vec::new());
    loop {
        // All the reads that have come in meanwhile go in one request.
        while !query.end
            && (unsent.is_empty() || !reads.is_empty() && unsent.len() + READ_BYTES <= STDIN_REQUEST_BYTES)
        {
            let read = reads.recv().await.unwrap_or_else(|| Err(io::ErrorKind::BrokenPipe.into()));
            let bytes =
                read.with_context(|| format!("cannot read standard input, so {id} lacks the rest"))?;
            query.end = bytes.is_empty();
            unsent.extend_from_slice(&bytes);
        }
        let receipt = agent.call(async || agent.client.send_stdin(id, &query, &unsent).await).await?;
        if !receipt.open {
            return Ok(());
        }
        let taken = receipt.received.saturating_sub(query.offset).min(unsent.len() as u64);
        unsent.drain(..taken as usize);
        query.offset += taken;
    }
}

fn read_all(reads: &mpsc::Sender<ReadResult>) {
    // A read of the terminal from the background then fails, and does not stop the command.
    runner::block_sigttin();
    let was_terminal = io::stdin().is_terminal();
    let mut buffer = vec![0; READ_BYTES];
    loop {
        let read = match rustix::io::read(stdin(), &mut buffer[..]) {
            Err(Errno::INTR) => continue,
            Err(Errno::AGAIN) if is_readable(None) => continue,
            Err(Errno::IO) if io::stdin().is_terminal() => {
                std::thread::sleep(BACKGROUND_POLL_INTERVAL);
                continue;
            }
            // A terminal that has hung up reads as if its user had ended the input.
            Ok(0) if was_terminal && !io::stdin().is_terminal() => {
                Err(io::Error::other("the terminal has hung up"))
            }
            read => read.map(|count| buffer[..count].to_vec()).map_err(Into::into),
        };
        let is_last = !read.as_ref().is_ok_and(|bytes| !bytes.is_empty());
        if reads.blocking_send(read).is_err() || is_last {
            return;
        }
    }
}
