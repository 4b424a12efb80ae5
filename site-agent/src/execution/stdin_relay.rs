//! Brings a run's standard input from its origin, which may be this site, to the queue that its keeper reads.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use common::RunId;
use futures_util::TryStreamExt;
use runner::{KeeperDirs, StdinChunk, StdinQueue};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::core::AgentCore;
use crate::stdin::PORTION_BYTES;
use crate::transfer::{RunData, TransferClient};
use crate::{blocking, lock};

/// The most portions of input that wait for the task to read them.
const MAX_QUEUED_PORTIONS: usize = 8;
/// The pause after an error, and between requests that may not wait for data.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long each chunk of the origin's answer is waited for.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The origin's reason for cutting an input off is stored with the task, so it is shortened to this.
const CAUSE_BYTES: usize = 500;

/// Limits the requests that wait at other sites for data. Each holds one of the few streams that files travel
/// on too.
static LONG_POLLS: Semaphore = Semaphore::const_new(16);

/// The relays of all the runs at this site that read a standard input.
pub struct StdinRelays {
    core: Arc<AgentCore>,
    keeper_dirs: KeeperDirs,
    transfers: Arc<TransferClient>,
    /// How long an origin may be out of reach before its input is cut off.
    lost_after: Duration,
    active: Mutex<HashSet<RunId>>,
}

impl StdinRelays {
    pub fn new(
        core: &Arc<AgentCore>,
        keeper_dirs: &KeeperDirs,
        transfers: &Arc<TransferClient>,
        lost_after: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            keeper_dirs: keeper_dirs.clone(),
            transfers: transfers.clone(),
            lost_after,
            active: Mutex::default(),
        })
    }

    /// Restarts the relays of an earlier agent, and deletes the queues of runs that have gone.
    pub(super) async fn resume(self: &Arc<Self>) {
        let dirs = self.keeper_dirs.clone();
        let runs = self.core.view(|site| site.runs_with_stdin());
        let runs = blocking(move || {
            StdinQueue::retain(&dirs, &runs);
            runs
        });
        for run in runs.await {
            self.start(run);
        }
    }

    /// Keeps the run's queue filled for as long as the run is here, and then removes it.
    pub(super) fn start(self: &Arc<Self>, run: RunId) {
        if !lock(&self.active).insert(run) {
            return;
        }
        let relay =
            RunStdinRelay { relays: self.clone(), run, queue: StdinQueue::new(&self.keeper_dirs, run) };
        tokio::spawn(async move {
            relay.run().await;
            relay.on_disk(StdinQueue::remove).await;
            lock(&relay.relays.active).remove(&run);
        });
    }
}

/// The relay of one run.
struct RunStdinRelay {
    relays: Arc<StdinRelays>,
    run: RunId,
    queue: StdinQueue,
}

impl RunStdinRelay {
    async fn run(&self) {
        let mut is_complete = false;
        while self.is_wanted() {
            // A full disk holds the input up, and loses none of it.
            is_complete = is_complete || self.fill().await.is_ok();
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Succeeds once the queue has the last portion.
    async fn fill(&self) -> io::Result<()> {
        let mut next = self.on_disk(StdinQueue::next_offset).await?;
        while let Some(offset) = next {
            self.until_room().await?;
            let portion = self.next_portion(offset).await?;
            next = match &portion {
                StdinChunk::Data(bytes) => Some(offset + bytes.len() as u64),
                StdinChunk::End | StdinChunk::Cut(_) => None,
            };
            self.on_disk(move |queue| queue.push(offset, &portion.encode())).await?;
        }
        Ok(())
    }

    async fn until_room(&self) -> io::Result<()> {
        let began = Instant::now();
        while self.on_disk(StdinQueue::count).await? >= MAX_QUEUED_PORTIONS {
            self.check_wanted()?;
            sleep(StdinQueue::pause(began.elapsed())).await;
        }
        Ok(())
    }

    /// Returns a portion that is never empty. An origin that stays out of reach cuts the input off.
    async fn next_portion(&self, offset: u64) -> io::Result<StdinChunk> {
        let mut last_answer = Instant::now();
        loop {
            self.check_wanted()?;
            let is_home = self.run.origin == self.relays.core.id;
            let turn = if is_home { None } else { LONG_POLLS.try_acquire().ok() };
            let wait = is_home || turn.is_some();
            let fetched = self.fetch(offset, wait).await;
            drop(turn);
            match fetched {
                Ok(StdinChunk::Data(bytes)) if bytes.is_empty() => {
                    last_answer = Instant::now();
                    if wait {
                        continue;
                    }
                }
                Ok(StdinChunk::Cut(mut cause)) => {
                    cause.truncate(cause.floor_char_boundary(CAUSE_BYTES));
                    return Ok(StdinChunk::Cut(cause));
                }
                Ok(portion) => return Ok(portion),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return Ok(StdinChunk::Cut("its origin no longer wants it run here".into()));
                }
                Err(_) if last_answer.elapsed() > self.relays.lost_after => {
                    return Ok(StdinChunk::Cut("its origin stayed out of reach: retry it".into()));
                }
                Err(_) => {}
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn fetch(&self, offset: u64, wait: bool) -> io::Result<StdinChunk> {
        let RunId { origin, ticket } = self.run;
        let mut chunks = timeout(
            READ_TIMEOUT,
            self.relays.transfers.fetch(origin, ticket, RunData::Stdin { offset, wait }),
        )
        .await??;
        let mut bytes = Vec::new();
        while let Some(chunk) = timeout(READ_TIMEOUT, chunks.try_next()).await?? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() as u64 > PORTION_BYTES + 1 {
                return Err(ErrorKind::InvalidData.into());
            }
        }
        StdinChunk::decode(bytes)
    }

    fn is_wanted(&self) -> bool {
        self.relays.core.view(|site| site.hosts(self.run))
    }

    fn check_wanted(&self) -> io::Result<()> {
        if self.is_wanted() { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
    }

    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&StdinQueue) -> T + Send + 'static) -> T {
        let queue = self.queue.clone();
        blocking(move || work(&queue)).await
    }
}
