//! Finds or starts one keeper, and opens a connection to it.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::Command;
use tokio::sync::mpsc;

use super::events::EventLines;
use super::{KeeperError, RequestSender};
use crate::protocol::{KeeperHello, KeeperRequest, VERSION};
use crate::{KeeperDirs, KeeperSnapshot, keeper, open_file_limit, sandbox};

/// This is long enough for a keeper that was told to stop to end its jobs and exit.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const MAX_REQUESTS_PER_WRITE: usize = 256;

/// An open connection to one keeper, with the greeting that it sent.
pub(super) struct KeeperConnection {
    pub number: u32,
    pub hello: KeeperHello<KeeperSnapshot>,
    pub requests: RequestSender,
    pub reader: EventLines,
}

impl KeeperConnection {
    /// Adopts the keeper of this number, or starts one as `<exe> internal ...`.
    pub async fn open(site: &KeeperDirs, number: u32, exe: &Path) -> Result<Self, KeeperError> {
        let dirs = site.of_keeper(number).map_err(|error| KeeperError::Startup(error.to_string()))?;
        let attempts = async {
            loop {
                if let Some(connection) = Self::adopt(&dirs, number).await? {
                    return Ok(connection);
                }
                spawn_keeper(&dirs, number, exe).await?;
                if let Some(connection) = Self::adopt(&dirs, number).await? {
                    return Ok(connection);
                }
                // A keeper on its way out still holds the lock.
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        };
        tokio::time::timeout(CONNECT_TIMEOUT, attempts).await.map_err(|_| KeeperError::Silent)?
    }

    async fn adopt(dirs: &KeeperDirs, number: u32) -> Result<Option<Self>, KeeperError> {
        let Ok(stream) = UnixStream::connect(dirs.socket()).await else { return Ok(None) };
        let (reader, writer) = stream.into_split();
        let (mut reader, mut line) = (BufReader::with_capacity(64 << 10, reader), Vec::new());
        if reader.read_until(b'\n', &mut line).await.is_err() || !line.ends_with(b"\n") {
            return Ok(None);
        }
        let KeeperHello::<serde::de::IgnoredAny> { version, .. } = serde_json::from_slice(&line)?;
        if version > VERSION {
            return Err(KeeperError::Newer(version));
        }
        let hello = serde_json::from_slice(&line)?;
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(forward(queue, writer));
        Ok(Some(Self { number, hello, requests, reader: reader.lines() }))
    }
}

async fn forward(mut queue: mpsc::UnboundedReceiver<KeeperRequest>, mut writer: OwnedWriteHalf) {
    let mut requests = Vec::new();
    while queue.recv_many(&mut requests, MAX_REQUESTS_PER_WRITE).await > 0 {
        let mut buffer = Vec::new();
        for request in requests.drain(..) {
            request.encode(&mut buffer);
        }
        if writer.write_all(&buffer).await.is_err() {
            return;
        }
    }
}

/// Returns once the new keeper listens, or has found another in its place.
async fn spawn_keeper(dirs: &KeeperDirs, number: u32, exe: &Path) -> Result<(), KeeperError> {
    let failed = |source| KeeperError::Spawn { exe: exe.to_owned(), source };
    let passed_on = sandbox::KEEPER_VARIABLES.iter().chain(&keeper::SCOPE_VARIABLES);
    let mut child = Command::new(exe)
        .arg0("gridlb")
        .args(["internal", "keeper"])
        .arg(dirs.state())
        .env_clear()
        .env(keeper::NUMBER_VARIABLE, number.to_string())
        .envs(passed_on.filter_map(|name| Some((name, std::env::var_os(name)?))))
        .envs(sandbox::is_known_to_be_full().then_some((sandbox::FULL_VARIABLE, "1")))
        .envs(open_file_limit::for_keeper())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .map_err(failed)?;
    let mut verdict = String::new();
    if let Some(mut pipe) = child.stdout.take() {
        pipe.read_to_string(&mut verdict).await.map_err(failed)?;
    }
    if verdict.trim() == keeper::READY {
        tokio::spawn(async move { child.wait().await });
        return Ok(());
    }
    let status = child.wait().await.map_err(failed)?;
    Err(KeeperError::Startup(if verdict.is_empty() { status.to_string() } else { verdict.trim().to_owned() }))
}
