//! Jobs' standard input. The origin keeps what the submitter sends in a [`Spool`], and the site that runs an attempt
//! relays it from there to its keeper, at the pace at which the task reads.

mod relay;
mod spool;

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use common::{JobNo, JobSpec, RunId, SiteId, Ticket};
use futures_util::{StreamExt, TryStreamExt, stream};
use runner::StdinQueue;
pub use spool::{Refusal, Spool};

use crate::agent::Agent;
use crate::pieces::{PIECE_BYTES, Pieces};
use crate::store::{StoreError, StoredJob};
use crate::{blocking, lock};

#[derive(Default)]
pub struct Stdin {
    /// Those of unfinished jobs, by the names of their folders.
    spools: Mutex<HashMap<String, Arc<Spool>>>,
    relayed: Mutex<HashSet<RunId>>,
}

impl Agent {
    /// Takes up where the last agent left off. Call it before any run is started.
    pub async fn resume_stdin(self: &Arc<Self>) {
        let (dirs, runs) = (self.runner.clone(), self.view(|site| site.runs_with_stdin()));
        let runs = blocking(move || {
            StdinQueue::retain(&dirs, &runs);
            runs
        });
        for run in runs.await {
            self.relay_stdin(run);
        }
    }

    /// The spool of one of this site's jobs. `None` if the job has ended.
    pub async fn spool(self: &Arc<Self>, spec: &JobSpec) -> io::Result<Option<Arc<Spool>>> {
        let (job, name) = (spec.number, name_of(spec));
        if !self.view(|site| site.is_unfinished(job)) {
            return Ok(None);
        }
        if let Some(spool) = lock(&self.inputs.stdin.spools).get(&name) {
            return Ok(Some(spool.clone()));
        }
        let dir = self.spools_dir().join(&name);
        let opened = Arc::new(blocking(move || Spool::open(dir)).await?);
        let mut spools = lock(&self.inputs.stdin.spools);
        let spool = spools.entry(name.clone()).or_insert_with(|| {
            tokio::spawn(self.clone().close_at_end(job, name, opened.clone()));
            opened
        });
        Ok(Some(spool.clone()))
    }

    /// The encoded portion at `offset`, for the site that has the attempt.
    pub fn serve_stdin(
        self: &Arc<Self>,
        site: SiteId,
        ticket: Ticket,
        offset: u64,
        wait: bool,
    ) -> io::Result<Pieces> {
        let gone = || io::Error::new(ErrorKind::NotFound, "its origin no longer wants it run here");
        let (agent, spec) = (self.clone(), self.view(|view| view.stdin_of(site, ticket)).ok_or_else(gone)?);
        let portion = async move {
            let spool = agent.spool(&spec).await?.ok_or_else(gone)?;
            let bytes = Bytes::from(spool.read(offset, wait).await.encode());
            let starts = (0..bytes.len()).step_by(PIECE_BYTES);
            let piece =
                move |start: usize| io::Result::Ok(bytes.slice(start..bytes.len().min(start + PIECE_BYTES)));
            io::Result::Ok(stream::iter(starts.map(piece)))
        };
        Ok(stream::once(portion).try_flatten().boxed())
    }

    /// Deletes the input of jobs that have been pruned.
    pub async fn sweep_stdin(&self) {
        let dir = self.spools_dir();
        let list = move || -> Vec<String> {
            let entries = dir.read_dir().into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
        };
        for name in blocking(list).await {
            self.delete_unless_needed(name).await;
        }
    }

    async fn close_at_end(self: Arc<Self>, job: JobNo, name: String, spool: Arc<Spool>) {
        let mut changes = self.watch(job);
        while self.view(|site| site.is_unfinished(job)) && changes.changed().await.is_ok() {}
        spool.close().await;
        lock(&self.inputs.stdin.spools).remove(&name);
        if !spool.is_empty() && self.durable().await.is_ok() {
            self.delete_unless_needed(name).await;
        }
    }

    async fn delete_unless_needed(&self, name: String) {
        if matches!(self.is_needed(&name).await, Ok(false)) {
            let dir = self.spools_dir().join(name);
            let _ = blocking(move || std::fs::remove_dir_all(dir)).await;
        }
    }

    /// A job needs its input for as long as it may be retried.
    async fn is_needed(&self, name: &str) -> Result<bool, StoreError> {
        let number = name.split('-').next().and_then(|number| number.parse().ok());
        let Some(number) = number.map(JobNo) else { return Ok(false) };
        let stored = self.store.read(move |db| db.job(number)).await?;
        let may_run =
            |stored: StoredJob| name_of(&stored.job.spec) == name && !stored.progress.has_succeeded();
        Ok(stored.is_some_and(may_run))
    }

    fn spools_dir(&self) -> PathBuf {
        self.dir.root().join("stdin")
    }
}

/// The number alone would not do, since a store that has gone back in time may use it again.
/// A retry with other files changes the first half of the UUID, and must still find the input.
fn name_of(spec: &JobSpec) -> String {
    format!("{}-{:016x}", spec.number.0, spec.uuid.as_u64_pair().1)
}
