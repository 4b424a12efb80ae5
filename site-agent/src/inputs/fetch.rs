//! Brings a guest's inputs from its origin. Whoever claims a file first fetches it for all.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use common::{Digest, RunId};
use runner::{BlobStore, MissingFile};
use tokio::sync::{OwnedRwLockReadGuard, watch};

use super::Shelf;
use crate::agent::Agent;
use crate::download::{Download, Incoming};
use crate::transfer::{Part, WANTS};
use crate::{blocking, lock};

/// Files share a request, and a sync, up to this size. So a small one never waits for a large one.
const BATCH_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Fetches {
    claimed: Mutex<HashSet<Item>>,
    released: watch::Sender<()>,
    /// When a fetch last gave up on the origin. Those that were waiting for it do not wait as long again.
    silent: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Item {
    Manifest(Digest),
    File(Digest),
}

/// The sole right to write these. File work holds it, since that outlives a fetch that is stopped.
struct Claim {
    shelf: Arc<Shelf>,
    items: Vec<Item>,
    _access: Arc<OwnedRwLockReadGuard<()>>,
}

struct Fetch {
    agent: Arc<Agent>,
    run: RunId,
    manifest: Digest,
    blobs: BlobStore,
    shelf: Arc<Shelf>,
    access: Arc<OwnedRwLockReadGuard<()>>,
    began: Instant,
}

impl Agent {
    /// Returns once all of a guest's inputs are on disk here. What has come is kept if this fails or is dropped.
    pub async fn fetch_inputs(self: &Arc<Self>, run: RunId, manifest: Digest) -> io::Result<()> {
        let (shelf, blobs) = (self.inputs.shelf(run.origin), BlobStore::new(&self.runner, run.origin));
        let access = Arc::new(shelf.access.clone().read_owned().await);
        let fetch = Fetch { agent: self.clone(), run, manifest, blobs, shelf, access, began: Instant::now() };
        let fetched = fetch.all().await;
        if fetched
            .as_ref()
            .is_err_and(|error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
        {
            tokio::spawn(self.clone().evict_inputs());
        }
        fetched
    }
}

impl Fetch {
    async fn all(&self) -> io::Result<()> {
        let manifest = self.manifest;
        let (claim, _) = self.claim(&mut vec![manifest], Item::Manifest, |_| 0).await;
        let claim = Arc::new(claim);
        if self.disk(&claim, move |blobs| blobs.has_all(manifest)).await {
            return Ok(());
        }
        let mut missing = loop {
            let offset = self.disk(&claim, move |blobs| blobs.begin(manifest)).await?;
            let receive = move |blobs: &BlobStore, input| blobs.receive_manifest(manifest, input);
            if let Some(missing) = self.download(&claim, Part::Manifest(offset), receive).await? {
                break missing;
            }
        };
        while !missing.is_empty() {
            let (claim, files) =
                self.claim(&mut missing, |file| Item::File(file.digest), |file| file.size).await;
            missing.extend(self.files(&Arc::new(claim), files).await?);
        }
        self.disk(&claim, move |blobs| blobs.finish(manifest)).await
    }

    /// Returns those that must be fetched again.
    async fn files(&self, claim: &Arc<Claim>, mut files: Vec<MissingFile>) -> io::Result<Vec<MissingFile>> {
        let survey = self.disk(claim, move |blobs| {
            files.retain(|file| !blobs.has(file.digest));
            (files.iter().map(|file| blobs.want(file)).collect(), files)
        });
        let (wants, files) = survey.await;
        if files.is_empty() {
            return Ok(files);
        }
        self.download(claim, Part::Inputs(wants), move |blobs, input| blobs.receive(&files, input)).await
    }

    /// Takes a batch off the end of `wanted`, as soon as there is any that nobody else is fetching.
    async fn claim<T: Copy>(
        &self,
        wanted: &mut Vec<T>,
        item: fn(T) -> Item,
        size: fn(T) -> u64,
    ) -> (Claim, Vec<T>) {
        let mut released = self.shelf.fetches.released.subscribe();
        let (mut batch, mut busy, mut bytes) = (Vec::new(), Vec::new(), 0u64);
        loop {
            while let Some(next) = wanted.pop_if(|&mut next| {
                batch.is_empty() || batch.len() < WANTS && bytes.saturating_add(size(next)) <= BATCH_BYTES
            }) {
                if lock(&self.shelf.fetches.claimed).insert(item(next)) {
                    bytes += size(next);
                    batch.push(next);
                } else {
                    busy.push(next);
                }
            }
            wanted.extend(busy.drain(..).rev());
            if !batch.is_empty() {
                let items = batch.iter().copied().map(item).collect();
                return (Claim { shelf: self.shelf.clone(), items, _access: self.access.clone() }, batch);
            }
            let _ = released.changed().await;
        }
    }

    async fn download<T: Send + 'static>(
        &self,
        claim: &Arc<Claim>,
        part: Part,
        receive: impl FnOnce(&BlobStore, Incoming) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let silent = &self.shelf.fetches.silent;
        if *lock(silent) > Some(self.began) {
            return Err(io::Error::new(ErrorKind::TimedOut, "its origin has stopped sending"));
        }
        let (RunId { origin, ticket }, patience) = (self.run, self.agent.settings.lost_after);
        let download = Download { site: origin, ticket, part, patience, resume: &|_, _| true };
        let (blobs, claim) = (self.blobs.clone(), claim.clone());
        let received = download.run(&self.agent, move |input| {
            let _claim = claim;
            receive(&blobs, input)
        });
        received.await.inspect_err(|error| {
            if error.kind() == ErrorKind::TimedOut {
                *lock(silent) = Some(Instant::now());
            }
        })
    }

    async fn disk<T: Send + 'static>(
        &self,
        claim: &Arc<Claim>,
        work: impl FnOnce(&BlobStore) -> T + Send + 'static,
    ) -> T {
        let (blobs, claim) = (self.blobs.clone(), claim.clone());
        blocking(move || {
            let _claim = claim;
            work(&blobs)
        })
        .await
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claimed = lock(&self.shelf.fetches.claimed);
        self.items.iter().for_each(|item| _ = claimed.remove(item));
        self.shelf.fetches.released.send_replace(());
    }
}
