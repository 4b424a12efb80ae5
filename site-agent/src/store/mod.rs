//! The durable store. One thread owns the database, so the changes that gather during one sync form the next
//! commit.

mod commit_counter;
mod counter_mirror;
mod db;
mod erase;
mod jobs;
mod listing;
mod load;
mod migrate;
mod prune;
mod queries;
mod schema;

use std::sync::mpsc;
use std::time::{Duration, Instant};

use common::SiteId;
use runner::KeeperDirs;
use scheduler::{RowKey, WriteBatch};
use tokio::sync::oneshot;

pub use db::{Db, LoadedState, StoreError};
pub use jobs::StoredJob;
pub use listing::{JobFilter, counts};
pub use prune::RetentionRule;
pub use queries::StoredOutput;

/// The time between tries to write to a full disk.
const DISK_FULL_RETRY_DELAY: Duration = Duration::from_millis(200);
/// How long after another site's job is deleted its data is erased from the files. All the jobs that are deleted
/// meanwhile share the cost of one erasure.
const ERASE_DELAY: Duration = Duration::from_secs(5);

/// Gives the store's thread what it is to write, and hears how that went.
pub trait BatchSource {
    /// The site whose store this is.
    fn site_id(&self) -> SiteId;
    /// Returns all the changes that have gathered since the last call, if there are any.
    fn take_batch(&self) -> Option<WriteBatch>;
    /// The batch is durable.
    fn on_committed(&self, batch: &WriteBatch);
    /// The batch that was taken last cannot be written until there is room. The store keeps trying.
    fn on_disk_full(&self);
}

enum StoreRequest {
    Flush,
    Read(Box<dyn FnOnce(&Db) + Send>),
}

/// The handle through which the agent sends requests to the store's thread. The channel is unbounded, but each
/// reader waits for its answer, and only one flush is ever queued.
pub struct Store(mpsc::Sender<StoreRequest>);

/// The store's thread, which owns the database and serves the requests of a [`Store`].
pub struct StoreWriter {
    db: Db,
    requests: mpsc::Receiver<StoreRequest>,
    erase_at: Option<Instant>,
}

/// Returns the handle and the thread's half, which the caller must run.
pub fn new(db: Db) -> (Store, StoreWriter) {
    let (sender, requests) = mpsc::channel();
    let erase_at = db.had_log.then(|| Instant::now() + ERASE_DELAY);
    (Store(sender), StoreWriter { db, requests, erase_at })
}

impl Store {
    /// Asks the thread to commit the agent's pending changes.
    pub fn flush(&self) {
        let _ = self.0.send(StoreRequest::Flush);
    }

    /// Runs `query` on the store's thread. It sees only what has been committed.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Db) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(StoreRequest::Read(Box::new(move |db| {
            let _ = reply.send(query(db));
        })));
        answer.await.unwrap_or(Err(StoreError::Closed))
    }
}

impl StoreWriter {
    /// Serves requests. This returns only on a fault after which no write could be trusted.
    pub fn run(mut self, source: &impl BatchSource, dirs: &KeeperDirs) -> StoreError {
        loop {
            let request = match self.next_request() {
                Ok(request) => request,
                Err(error) => return error,
            };
            match request {
                StoreRequest::Read(query) => query(&self.db),
                StoreRequest::Flush => {
                    if let Some(batch) = source.take_batch()
                        && let Err(error) = self.commit(source, dirs, &batch)
                    {
                        return error;
                    }
                }
            }
        }
    }

    /// Waits for a request, and meanwhile erases deleted runs when that is due.
    fn next_request(&mut self) -> Result<StoreRequest, StoreError> {
        while let Some(at) = self.erase_at {
            if let Some(wait) = at.checked_duration_since(Instant::now())
                && let Ok(request) = self.requests.recv_timeout(wait)
            {
                return Ok(request);
            }
            self.erase_at = match self.db.erase_old_runs() {
                Ok(()) => None,
                Err(error) if error.is_out_of_space() => Some(Instant::now() + ERASE_DELAY),
                Err(error) => return Err(error),
            };
        }
        self.requests.recv().map_err(|_| StoreError::Closed)
    }

    /// Commits the batch. While the disk is full, this keeps trying and still serves reads.
    fn commit(
        &mut self,
        source: &impl BatchSource,
        dirs: &KeeperDirs,
        batch: &WriteBatch,
    ) -> Result<(), StoreError> {
        let mut has_recycled = false;
        while let Err(error) = self.db.commit(batch) {
            if !error.is_out_of_space() {
                return Err(error);
            }
            if !has_recycled {
                has_recycled = true;
                self.recycle_log(dirs)?;
                continue;
            }
            if dirs.draw_on_reserve() {
                continue;
            }
            has_recycled = false;
            source.on_disk_full();
            std::thread::sleep(DISK_FULL_RETRY_DELAY);
            for request in self.requests.try_iter().collect::<Vec<_>>() {
                if let StoreRequest::Read(query) = request {
                    query(&self.db);
                }
            }
        }
        source.on_committed(batch);
        let is_guest = |key: &RowKey| matches!(key, RowKey::Spec(origin, _) if *origin != source.site_id());
        if self.erase_at.is_none() && batch.changes.iter().any(|(key, row)| row.is_none() && is_guest(key)) {
            self.erase_at = Some(Instant::now() + ERASE_DELAY);
        }
        Ok(())
    }

    /// Lets the next commit overwrite the write-ahead log from its start. That needs no new disk space, so it
    /// spares the reserve.
    fn recycle_log(&self, dirs: &KeeperDirs) -> Result<(), StoreError> {
        // Under a disk quota, the only sign that no job should start is that the reserve has been used.
        if !dirs.is_short_of_room() {
            dirs.draw_on_reserve();
        }
        match self.db.sql.execute_batch("PRAGMA wal_checkpoint(RESTART)").map_err(StoreError::from) {
            Err(error) if !error.is_out_of_space() => Err(error),
            _ => Ok(()),
        }
    }
}
