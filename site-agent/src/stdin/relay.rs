//! Brings a run's standard input from its origin, which may be this site, to the queue that its keeper reads.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::RunId;
use futures_util::TryStreamExt;
use runner::{StdinChunk, StdinQueue};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::spool::PORTION_BYTES;
use crate::agent::Agent;
use crate::transfer::Part;
use crate::{blocking, lock};

/// Portions that wait for the task to read them.
const QUEUED: usize = 8;
/// Between tries after an error, and between requests that may not wait for data.
const RETRY: Duration = Duration::from_millis(250);
/// For each piece of an answer.
const PATIENCE: Duration = Duration::from_secs(30);
/// Another site's words on a cut are stored with the task.
const CAUSE_BYTES: usize = 500;

/// Requests that wait at other sites for data. Each holds one of the few streams that files travel on too.
static WAITING: Semaphore = Semaphore::const_new(16);

impl Agent {
    /// Keeps the run's queue filled for as long as the run is here, and then removes it.
    pub fn relay_stdin(self: &Arc<Self>, run: RunId) {
        if !lock(&self.inputs.stdin.relayed).insert(run) {
            return;
        }
        let relay = Relay { agent: self.clone(), run, queue: StdinQueue::new(&self.runner, run) };
        tokio::spawn(async move {
            relay.run().await;
            relay.on_disk(StdinQueue::remove).await;
            lock(&relay.agent.inputs.stdin.relayed).remove(&run);
        });
    }
}

struct Relay {
    agent: Arc<Agent>,
    run: RunId,
    queue: StdinQueue,
}

impl Relay {
    async fn run(&self) {
        let mut is_complete = false;
        while self.is_wanted() {
            // A full disk holds the input up, and loses none of it.
            is_complete = is_complete || self.fill().await.is_ok();
            sleep(RETRY).await;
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
        while self.on_disk(StdinQueue::count).await? >= QUEUED {
            self.check_wanted()?;
            sleep(StdinQueue::pause(began.elapsed())).await;
        }
        Ok(())
    }

    /// It is never empty. An origin that stays out of reach cuts the input off.
    async fn next_portion(&self, offset: u64) -> io::Result<StdinChunk> {
        let mut heard = Instant::now();
        loop {
            self.check_wanted()?;
            let is_home = self.run.origin == self.agent.id;
            let turn = if is_home { None } else { WAITING.try_acquire().ok() };
            let wait = is_home || turn.is_some();
            let fetched = self.fetch(offset, wait).await;
            drop(turn);
            match fetched {
                Ok(StdinChunk::Data(bytes)) if bytes.is_empty() => {
                    heard = Instant::now();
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
                Err(_) if heard.elapsed() > self.agent.settings.lost_after => {
                    return Ok(StdinChunk::Cut("its origin stayed out of reach: retry it".into()));
                }
                Err(_) => {}
            }
            sleep(RETRY).await;
        }
    }

    async fn fetch(&self, offset: u64, wait: bool) -> io::Result<StdinChunk> {
        let RunId { origin, ticket } = self.run;
        let mut pieces =
            timeout(PATIENCE, self.agent.fetch(origin, ticket, Part::Stdin { offset, wait })).await??;
        let mut bytes = Vec::new();
        while let Some(piece) = timeout(PATIENCE, pieces.try_next()).await?? {
            bytes.extend_from_slice(&piece);
            if bytes.len() as u64 > PORTION_BYTES + 1 {
                return Err(ErrorKind::InvalidData.into());
            }
        }
        StdinChunk::decode(bytes)
    }

    fn is_wanted(&self) -> bool {
        self.agent.view(|site| site.hosts(self.run))
    }

    fn check_wanted(&self) -> io::Result<()> {
        if self.is_wanted() { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
    }

    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&StdinQueue) -> T + Send + 'static) -> T {
        let queue = self.queue.clone();
        blocking(move || work(&queue)).await
    }
}
