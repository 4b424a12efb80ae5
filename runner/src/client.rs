//! The agent's side: finding or starting the keeper, and talking to it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use common::RunId;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::Command;
use tokio::sync::mpsc;

use crate::protocol::{Hello, Request, VERSION};
use crate::{Dirs, Event, Launch, Snapshot, open_files, sandbox};

/// Long enough for a keeper that was told to stop to end its jobs and go.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(20);
const BATCH: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {} as the job keeper: {source}", exe.display())]
    Spawn { exe: PathBuf, source: io::Error },
    #[error("the job keeper could not start: {0}")]
    Startup(String),
    #[error("the job keeper does not answer: look for a stopped gridlb-keeper process, and continue it")]
    Silent,
    #[error("a newer gridlb keeps this site's jobs (protocol {0}): run that one, or let the jobs end")]
    Newer(u32),
    #[error("the job keeper's answer is unreadable: {0}")]
    Garbled(#[from] serde_json::Error),
}

/// A handle on the keeper. The connection closes when the last clone is dropped; jobs go on.
#[derive(Clone, Debug)]
pub struct Keeper {
    // Unbounded, but the scheduler sends at most three requests for each run that it holds.
    requests: mpsc::UnboundedSender<Request>,
}

#[derive(Debug)]
pub struct Events {
    lines: Lines<BufReader<OwnedReadHalf>>,
}

impl Keeper {
    /// Adopts the keeper that serves this state directory, or starts one as `<exe> internal ...`.
    pub async fn connect(dirs: &Dirs, exe: &Path) -> Result<(Self, Snapshot, Events), Error> {
        let attempts = async {
            loop {
                if let Some(connection) = Self::adopt(dirs).await? {
                    return Ok(connection);
                }
                spawn_keeper(dirs, exe).await?;
                if let Some(connection) = Self::adopt(dirs).await? {
                    return Ok(connection);
                }
                // A keeper on its way out still holds the lock.
                tokio::time::sleep(RETRY).await;
            }
        };
        tokio::time::timeout(PATIENCE, attempts).await.map_err(|_| Error::Silent)?
    }

    /// A run that the keeper knows is never started again.
    pub fn start(&self, launch: Launch) {
        self.send(Request::Start(launch));
    }

    /// Sends TERM to all of the run's processes, and KILL to those left after a grace.
    pub fn cancel(&self, run: RunId) {
        self.send(Request::Cancel(run));
    }

    /// Stops all of a started run's processes, and its time limit's clock. `false` lets them go on.
    pub fn suspend(&self, run: RunId, is_suspended: bool) {
        self.send(Request::Suspend(run, is_suspended));
    }

    /// Drops an ended run's record, output and files, once its result is durable elsewhere.
    pub fn forget(&self, run: RunId) {
        self.send(Request::Forget(run));
    }

    fn send(&self, request: Request) {
        // With the keeper gone, `Events` ends, and the next snapshot shows what is left to do.
        let _ = self.requests.send(request);
    }

    async fn adopt(dirs: &Dirs) -> Result<Option<(Self, Snapshot, Events)>, Error> {
        let Ok(stream) = UnixStream::connect(dirs.socket()).await else { return Ok(None) };
        let (mut reader, writer) = {
            let (reader, writer) = stream.into_split();
            (BufReader::with_capacity(64 << 10, reader), writer)
        };
        let mut line = Vec::new();
        if reader.read_until(b'\n', &mut line).await.is_err() || !line.ends_with(b"\n") {
            return Ok(None);
        }
        let Hello::<serde::de::IgnoredAny> { version, .. } = serde_json::from_slice(&line)?;
        if version > VERSION {
            return Err(Error::Newer(version));
        }
        let Hello { snapshot, .. } = serde_json::from_slice(&line)?;
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(forward(queue, writer));
        Ok(Some((Self { requests }, snapshot, Events { lines: reader.lines() })))
    }
}

impl Events {
    /// Whether [`Self::next`] would return without waiting.
    pub fn is_ready(&mut self) -> bool {
        self.lines.get_ref().buffer().contains(&b'\n')
    }

    /// `None` when the keeper is gone: connect again. Cancel-safe.
    pub async fn next(&mut self) -> Option<Event> {
        let line = self.lines.next_line().await.ok()??;
        serde_json::from_str(&line).inspect_err(|error| tracing::warn!(%error, "the keeper broke off")).ok()
    }
}

async fn forward(mut queue: mpsc::UnboundedReceiver<Request>, mut writer: OwnedWriteHalf) {
    let mut requests = Vec::new();
    while queue.recv_many(&mut requests, BATCH).await > 0 {
        let mut buffer = Vec::new();
        requests.drain(..).for_each(|request| request.encode(&mut buffer));
        if writer.write_all(&buffer).await.is_err() {
            return;
        }
    }
}

/// Returns once the new keeper listens, or has found another in its place.
async fn spawn_keeper(dirs: &Dirs, exe: &Path) -> Result<(), Error> {
    let failed = |source| Error::Spawn { exe: exe.to_owned(), source };
    let mut child = Command::new(exe)
        .arg0("gridlb")
        .args(["internal", "keeper"])
        .arg(dirs.state())
        .env_clear()
        .envs(sandbox::SETTINGS.iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
        .envs(open_files::for_keeper())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .map_err(failed)?;
    let mut verdict = String::new();
    if let Some(mut pipe) = child.stdout.take() {
        pipe.read_to_string(&mut verdict).await.map_err(failed)?;
    }
    if verdict.trim() == crate::keeper::READY {
        tokio::spawn(async move { child.wait().await });
        return Ok(());
    }
    let status = child.wait().await.map_err(failed)?;
    Err(Error::Startup(if verdict.is_empty() { status.to_string() } else { verdict.trim().to_owned() }))
}
