//! Brings a guest's inputs from its origin. Whoever claims a file first fetches it for all.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use common::{Digest, RunId};
use files::tree::usage::DiskAmount;
use files::{BlobStore, MissingFile};
use runner::{DiskReservation, DiskShare, ShareRefusal};
use tokio::sync::{OwnedRwLockReadGuard, watch};

use super::{InputStore, OriginInputs};
use crate::transfer::{DownloadReader, MAX_FILES_PER_REQUEST, ResumableDownload, RunData};
use crate::{blocking, lock};

/// Files share a request, and a sync, up to this size. So a small one never waits for a large one.
const BATCH_BYTES: u64 = 256 << 20;

/// Why a guest's inputs are not here.
#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error(transparent)]
    OverShare(#[from] ShareRefusal),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What is being fetched from one origin, so that no two runs fetch the same file.
#[derive(Default)]
pub struct ActiveFetches {
    claimed: Mutex<HashSet<BlobKey>>,
    released: watch::Sender<()>,
    /// When a fetch last gave up on the origin. Those that were waiting for it do not wait as long again.
    last_timeout: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum BlobKey {
    Manifest(Digest),
    File(Digest),
}

/// The sole right to write some manifests or files. File work holds it, since that outlives a fetch that is
/// stopped.
struct FetchClaim {
    origin_inputs: Arc<OriginInputs>,
    items: Vec<BlobKey>,
    _access: Arc<OwnedRwLockReadGuard<()>>,
}

/// The fetching of one run's inputs.
struct InputFetch {
    store: Arc<InputStore>,
    run: RunId,
    manifest: Digest,
    share: Option<DiskShare>,
    blobs: BlobStore,
    origin_inputs: Arc<OriginInputs>,
    access: Arc<OwnedRwLockReadGuard<()>>,
    began: Instant,
}

impl InputStore {
    /// Returns once all of a guest's inputs are on disk here. What has come is kept if this fails or is dropped.
    /// The inputs of a confined guest must fit in the `share`.
    pub async fn fetch(
        self: &Arc<Self>,
        run: RunId,
        manifest: Digest,
        share: Option<DiskShare>,
    ) -> Result<(), FetchError> {
        let origin_inputs = self.origin_inputs(run.origin);
        let blobs = BlobStore::new(&self.keeper_dirs, run.origin);
        let access = Arc::new(origin_inputs.access.clone().read_owned().await);
        let fetch = InputFetch {
            store: self.clone(),
            run,
            manifest,
            share,
            blobs,
            origin_inputs,
            access,
            began: Instant::now(),
        };
        let fetched = fetch.all().await;
        let lacks_room = match &fetched {
            Err(FetchError::Io(error)) => {
                matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
            }
            Err(FetchError::OverShare(refusal)) => matches!(refusal, ShareRefusal::ForNow(_)),
            Ok(()) => false,
        };
        if lacks_room {
            tokio::spawn(self.clone().evict_unused());
        }
        fetched
    }
}

impl InputFetch {
    async fn all(&self) -> Result<(), FetchError> {
        let manifest = self.manifest;
        let (claim, _) = self.claim(&mut vec![manifest], BlobKey::Manifest, |_| 0).await;
        let claim = Arc::new(claim);
        if self.on_disk(&claim, move |blobs| blobs.has_all(manifest)).await {
            return Ok(());
        }
        let mut missing = loop {
            let offset = self.on_disk(&claim, move |blobs| blobs.begin(manifest)).await?;
            let receive = move |blobs: &BlobStore, input| blobs.receive_manifest(manifest, input);
            if let Some(missing) = self.download(&claim, RunData::Manifest(offset), receive).await? {
                break missing;
            }
        };
        let _reservation = self.reserve(&missing).await?;
        while !missing.is_empty() {
            let (claim, files) =
                self.claim(&mut missing, |file| BlobKey::File(file.digest), |file| file.size).await;
            missing.extend(self.fetch_files(&Arc::new(claim), files).await?);
        }
        Ok(self.on_disk(&claim, move |blobs| blobs.finish(manifest)).await?)
    }

    /// Sets room aside within guests' share of the disk. A sparse file counts at its full length, since only its
    /// origin says that it has holes.
    async fn reserve(&self, missing: &[MissingFile]) -> Result<Option<DiskReservation>, ShareRefusal> {
        let Some(share) = self.share else { return Ok(None) };
        let (blobs, meter, missing) = (self.blobs.clone(), self.store.guest_disk.clone(), missing.to_vec());
        let reserved = blocking(move || {
            let mut amount = DiskAmount::default();
            for file in &missing {
                amount += DiskAmount { bytes: blobs.bytes_left(file), inodes: 1 };
            }
            meter.reserve_for_fetch(share, amount)
        });
        reserved.await.map(Some)
    }

    /// Returns the files that must be fetched again.
    async fn fetch_files(
        &self,
        claim: &Arc<FetchClaim>,
        mut files: Vec<MissingFile>,
    ) -> io::Result<Vec<MissingFile>> {
        let survey = self.on_disk(claim, move |blobs| {
            files.retain(|file| !blobs.has(file.digest));
            (files.iter().map(|file| blobs.want(file)).collect(), files)
        });
        let (requests, files) = survey.await;
        if files.is_empty() {
            return Ok(files);
        }
        self.download(claim, RunData::Inputs(requests), move |blobs, input| blobs.receive(&files, input))
            .await
    }

    /// Takes a batch off the end of `wanted`, as soon as there is any that nobody else is fetching.
    async fn claim<T: Copy>(
        &self,
        wanted: &mut Vec<T>,
        item: fn(T) -> BlobKey,
        size: fn(T) -> u64,
    ) -> (FetchClaim, Vec<T>) {
        let mut released = self.origin_inputs.fetches.released.subscribe();
        let (mut batch, mut busy, mut bytes) = (Vec::new(), Vec::new(), 0u64);
        loop {
            while let Some(next) = wanted.pop_if(|&mut next| {
                batch.is_empty()
                    || batch.len() < MAX_FILES_PER_REQUEST && bytes.saturating_add(size(next)) <= BATCH_BYTES
            }) {
                if lock(&self.origin_inputs.fetches.claimed).insert(item(next)) {
                    bytes += size(next);
                    batch.push(next);
                } else {
                    busy.push(next);
                }
            }
            wanted.extend(busy.drain(..).rev());
            if !batch.is_empty() {
                let items = batch.iter().copied().map(item).collect();
                return (
                    FetchClaim {
                        origin_inputs: self.origin_inputs.clone(),
                        items,
                        _access: self.access.clone(),
                    },
                    batch,
                );
            }
            let _ = released.changed().await;
        }
    }

    async fn download<T: Send + 'static>(
        &self,
        claim: &Arc<FetchClaim>,
        data: RunData,
        receive: impl FnOnce(&BlobStore, DownloadReader) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let last_timeout = &self.origin_inputs.fetches.last_timeout;
        if *lock(last_timeout) > Some(self.began) {
            return Err(io::Error::new(ErrorKind::TimedOut, "its origin has stopped sending"));
        }
        let RunId { origin, ticket } = self.run;
        let idle_timeout = self.store.settings.lost_after;
        let download = ResumableDownload { site: origin, ticket, data, idle_timeout, resume: &|_, _| true };
        let (blobs, claim) = (self.blobs.clone(), claim.clone());
        let received = download.run(&self.store.transfers, move |input| {
            let _claim = claim;
            receive(&blobs, input)
        });
        received.await.inspect_err(|error| {
            if error.kind() == ErrorKind::TimedOut {
                *lock(last_timeout) = Some(Instant::now());
            }
        })
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        claim: &Arc<FetchClaim>,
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

impl Drop for FetchClaim {
    fn drop(&mut self) {
        let mut claimed = lock(&self.origin_inputs.fetches.claimed);
        for item in &self.items {
            claimed.remove(item);
        }
        self.origin_inputs.fetches.released.send_replace(());
    }
}
