//! Keeps jobs' standard input at their origin, each in a [`StdinSpool`]. The site that runs an attempt fetches it
//! from there at the pace at which the task reads, in `execution/stdin_relay.rs`.

mod spool;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use common::{JobNo, JobSpec, SiteId, Ticket};
use futures_util::{StreamExt, TryStreamExt, stream};
pub use spool::{AppendError, PORTION_BYTES, StdinSpool};

use crate::core::AgentCore;
use crate::disk::StateDir;
use crate::disk::chunks::{CHUNK_BYTES, ChunkStream};
use crate::store::{StoreError, StoredJob};
use crate::{blocking, lock};

/// The spools of all of this site's jobs.
pub struct StdinSpools {
    core: Arc<AgentCore>,
    /// The directory that has a folder for each spool.
    root: PathBuf,
    /// The open spools of unfinished jobs, by the names of their folders.
    open: Mutex<HashMap<String, Arc<StdinSpool>>>,
}

impl StdinSpools {
    pub fn new(core: &Arc<AgentCore>, dir: &StateDir) -> Arc<Self> {
        Arc::new(Self { core: core.clone(), root: dir.root().join("stdin"), open: Mutex::default() })
    }

    /// Opens the spool of one of this site's jobs. Returns `None` if the job has ended.
    pub async fn spool(self: &Arc<Self>, spec: &JobSpec) -> io::Result<Option<Arc<StdinSpool>>> {
        let (job, name) = (spec.number, folder_name(spec));
        if !self.core.view(|site| site.is_unfinished(job)) {
            return Ok(None);
        }
        if let Some(spool) = lock(&self.open).get(&name) {
            return Ok(Some(spool.clone()));
        }
        let dir = self.root.join(&name);
        let opened = Arc::new(blocking(move || StdinSpool::open(dir)).await?);
        let mut spools = lock(&self.open);
        let spool = spools.entry(name.clone()).or_insert_with(|| {
            tokio::spawn(self.clone().close_at_end(job, name, opened.clone()));
            opened
        });
        Ok(Some(spool.clone()))
    }

    /// Returns the encoded portion at `offset`, to the site that has the attempt.
    pub fn serve(
        self: &Arc<Self>,
        site: SiteId,
        ticket: Ticket,
        offset: u64,
        wait: bool,
    ) -> io::Result<ChunkStream> {
        let gone = || io::Error::new(ErrorKind::NotFound, "its origin no longer wants it run here");
        let spec = self.core.view(|view| view.stdin_of(site, ticket)).ok_or_else(gone)?;
        let this = self.clone();
        let portion = async move {
            let spool = this.spool(&spec).await?.ok_or_else(gone)?;
            let bytes = Bytes::from(spool.read(offset, wait).await.encode());
            let starts = (0..bytes.len()).step_by(CHUNK_BYTES);
            let chunk =
                move |start: usize| io::Result::Ok(bytes.slice(start..bytes.len().min(start + CHUNK_BYTES)));
            io::Result::Ok(stream::iter(starts.map(chunk)))
        };
        Ok(stream::once(portion).try_flatten().boxed())
    }

    /// Deletes the input of jobs that have been pruned.
    pub async fn sweep(&self) {
        let dir = self.root.clone();
        let list = move || -> Vec<String> {
            let entries = dir.read_dir().into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
        };
        for name in blocking(list).await {
            self.delete_unless_needed(name).await;
        }
    }

    async fn close_at_end(self: Arc<Self>, job: JobNo, name: String, spool: Arc<StdinSpool>) {
        let mut changes = self.core.job_changes.watch(job);
        while self.core.view(|site| site.is_unfinished(job)) && changes.changed().await.is_ok() {}
        spool.close().await;
        lock(&self.open).remove(&name);
        if !spool.is_empty() && self.core.durable().await.is_ok() {
            self.delete_unless_needed(name).await;
        }
    }

    async fn delete_unless_needed(&self, name: String) {
        if matches!(self.is_needed(&name).await, Ok(false)) {
            let dir = self.root.join(name);
            let _ = blocking(move || std::fs::remove_dir_all(dir)).await;
        }
    }

    /// A job needs its input for as long as it may be retried.
    async fn is_needed(&self, name: &str) -> Result<bool, StoreError> {
        let number = name.split('-').next().and_then(|number| number.parse().ok());
        let Some(number) = number.map(JobNo) else { return Ok(false) };
        let stored = self.core.store.read(move |db| db.job(number)).await?;
        let may_run =
            |stored: StoredJob| folder_name(&stored.job.spec) == name && !stored.progress.has_succeeded();
        Ok(stored.is_some_and(may_run))
    }
}

/// Names a job's spool. The number alone would not do, since a store that has gone back in time may use it
/// again. Only the second half of the UUID is used, since a retry with other files changes the first.
fn folder_name(spec: &JobSpec) -> String {
    format!("{}-{:016x}", spec.number.0, spec.uuid.as_u64_pair().1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::testing::TestCore;

    #[tokio::test]
    async fn a_sweep_deletes_the_input_of_a_job_that_the_store_no_longer_has() {
        let site = TestCore::new();
        let spools = StdinSpools::new(&site.core, &site.dir);
        let folder = spools.root.join("7-0000000000000001");
        let spool = Arc::new(StdinSpool::open(folder.clone()).unwrap());
        assert!(spool.append(0, b"input".to_vec(), true).await.is_ok());
        assert!(folder.exists());
        spools.sweep().await;
        assert!(!folder.exists());
    }
}
