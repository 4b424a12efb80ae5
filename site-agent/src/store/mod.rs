//! The durable store. One thread owns the database, so whatever gathers during a sync is the next commit.

mod counter;
mod db;
mod jobs;
mod listing;
mod load;
mod migrate;
mod prune;
mod queries;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use scheduler::Batch;
use tokio::sync::oneshot;

pub use db::{Db, Loaded, StoreError};
pub use jobs::StoredJob;
pub use listing::{Filter, counts};
pub use prune::Retention;
pub use queries::Printed;

use crate::agent::Agent;

/// Between tries to write to a full disk.
const RETRY: Duration = Duration::from_millis(200);

enum Request {
    Flush,
    Read(Box<dyn FnOnce(&Db) + Send>),
}

/// Unbounded, but each caller waits for its answer and only one flush is ever queued.
pub struct Store(mpsc::Sender<Request>);

pub struct Writer {
    db: Db,
    requests: mpsc::Receiver<Request>,
}

pub fn new(db: Db) -> (Store, Writer) {
    let (sender, requests) = mpsc::channel();
    (Store(sender), Writer { db, requests })
}

impl Store {
    pub fn flush(&self) {
        let _ = self.0.send(Request::Flush);
    }

    /// Sees only what is durable.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Db) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(Request::Read(Box::new(move |db| _ = reply.send(query(db)))));
        answer.await.unwrap_or(Err(StoreError::Closed))
    }
}

impl Writer {
    /// Returns only on a fault after which nothing written could be trusted.
    pub fn run(mut self, agent: &Arc<Agent>) -> StoreError {
        while let Ok(request) = self.requests.recv() {
            match request {
                Request::Read(query) => query(&self.db),
                Request::Flush => {
                    if let Some(Err(error)) = agent.take_batch().map(|batch| self.commit(agent, &batch)) {
                        return error;
                    }
                }
            }
        }
        StoreError::Closed
    }

    fn commit(&mut self, agent: &Arc<Agent>, batch: &Batch) -> Result<(), StoreError> {
        while let Err(error) = self.db.commit(batch) {
            if !error.is_out_of_space() {
                return Err(error);
            }
            agent.disk_is_full();
            std::thread::sleep(RETRY);
            for request in self.requests.try_iter().collect::<Vec<_>>() {
                if let Request::Read(query) = request {
                    query(&self.db);
                }
            }
        }
        agent.synced(batch);
        Ok(())
    }
}
