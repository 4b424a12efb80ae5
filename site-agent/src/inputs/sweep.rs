//! Deletes stored inputs: this site's own once their jobs are pruned, and guests' once they are out of use.

use std::collections::HashSet;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use common::SiteId;
use files::{BlobStore, ListedManifest};

use super::InputStore;
use crate::blocking;

/// How long a guest's inputs are kept after their last use, while the disk has room.
const GUEST_INPUTS_TTL: Duration = Duration::from_secs(24 * 3600);
/// A sweep waits this long for a submit or a fetch, and then leaves it to the next.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

type SweepError = Box<dyn Error + Send + Sync>;

impl InputStore {
    /// Deletes the inputs that no job needs, but keeps guests' inputs for a while in case more tasks follow.
    pub async fn sweep_unused(&self) {
        // Inputs that nobody uses must not take the room that running guests need.
        let (meter, share) = (self.guest_disk.clone(), self.settings.disk_share(self.core.id));
        let is_crowded = blocking(move || meter.is_half_taken(share)).await;
        self.sweep_all(if is_crowded { Duration::ZERO } else { GUEST_INPUTS_TTL }).await;
    }

    /// Makes room for a guest's inputs, at the cost of those that no guest is using.
    pub async fn evict_unused(self: Arc<Self>) {
        self.sweep_all(Duration::ZERO).await;
    }

    /// Deletes the inputs of another site that none of its tasks here needs. Returns the disk space that they took.
    pub async fn clear_cache(&self, origin: SiteId) -> Result<u64, SweepError> {
        let before = self.cached_bytes(origin).await;
        if !self.sweep(origin, Duration::ZERO).await? {
            return Err("a task is fetching more of them".into());
        }
        Ok(before.saturating_sub(self.cached_bytes(origin).await))
    }

    /// The other sites whose inputs are or were stored here.
    pub async fn cached_origins(&self) -> Vec<SiteId> {
        let dirs = self.keeper_dirs.clone();
        let mut origins = blocking(move || BlobStore::origins(&dirs)).await.unwrap_or_default();
        origins.retain(|&origin| origin != self.core.id);
        origins
    }

    pub async fn cached_bytes(&self, origin: SiteId) -> u64 {
        let blobs = BlobStore::new(&self.keeper_dirs, origin);
        blocking(move || blobs.stored_bytes()).await
    }

    async fn sweep_all(&self, guest_ttl: Duration) {
        let dirs = self.keeper_dirs.clone();
        for origin in blocking(move || BlobStore::origins(&dirs)).await.unwrap_or_default() {
            if let Err(error) = self.sweep(origin, guest_ttl).await {
                tracing::warn!(%error, "cannot delete unused inputs");
            }
        }
    }

    /// Returns `false` if it had to leave the work to a later sweep.
    async fn sweep(&self, origin: SiteId, guest_ttl: Duration) -> Result<bool, SweepError> {
        let blobs = BlobStore::new(&self.keeper_dirs, origin);
        let keep = self.keep_rule(origin, guest_ttl).await?;
        let looking = blobs.clone();
        if blocking(move || looking.listed().map(|listed| listed.iter().all(keep))).await? {
            return Ok(true);
        }
        let access = self.origin_inputs(origin).access.clone().write_owned();
        let Ok(access) = tokio::time::timeout(LOCK_TIMEOUT, access).await else { return Ok(false) };
        // The question is asked again, since only under the lock can no new use go unseen.
        let keep = self.keep_rule(origin, guest_ttl).await?;
        let swept = blocking(move || {
            let _access = access;
            blobs.retain(keep)
        });
        swept.await?;
        Ok(true)
    }

    /// Returns the test of whether a manifest stays.
    async fn keep_rule(
        &self,
        origin: SiteId,
        guest_ttl: Duration,
    ) -> Result<impl Fn(&ListedManifest) -> bool + Send + use<>, SweepError> {
        let mut used: HashSet<_> = self.core.view(|site| site.inputs_in_use(origin).collect());
        let mut ttl = Duration::ZERO;
        if origin == self.core.id {
            self.core.durable().await?;
            used.extend(self.core.store.read(|db| db.inputs()).await?);
        } else {
            let blobs = BlobStore::new(&self.keeper_dirs, origin);
            if !blocking(move || blobs.is_cramped()).await {
                ttl = guest_ttl;
            }
        }
        Ok(move |listed: &ListedManifest| {
            listed.digest.is_some_and(|digest| used.contains(&digest) || listed.unused_for < ttl)
        })
    }
}
