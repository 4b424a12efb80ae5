//! Deletes stored inputs: this site's own once their jobs are pruned, and guests' once they are out of use.

use std::collections::HashSet;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use common::SiteId;
use runner::{BlobStore, ListedManifest};

use crate::agent::Agent;
use crate::blocking;

/// How long a guest's inputs are kept after their last use, while the disk has room.
const GUEST_LIFE: Duration = Duration::from_secs(24 * 3600);
/// A sweep waits this long for a submit or a fetch, and then leaves it to the next.
const PATIENCE: Duration = Duration::from_millis(500);

type Failure = Box<dyn Error + Send + Sync>;

impl Agent {
    pub async fn sweep_inputs(self: &Arc<Self>) {
        self.sweep_stdin().await;
        self.sweep_all(GUEST_LIFE).await;
    }

    /// Makes room for a guest's inputs, at the cost of those that no guest is using.
    pub async fn evict_inputs(self: Arc<Self>) {
        self.sweep_all(Duration::ZERO).await;
    }

    async fn sweep_all(&self, guest_life: Duration) {
        let dirs = self.runner.clone();
        for origin in blocking(move || BlobStore::origins(&dirs)).await.unwrap_or_default() {
            if let Err(error) = self.sweep(origin, guest_life).await {
                tracing::warn!(%error, "cannot delete unused inputs");
            }
        }
    }

    async fn sweep(&self, origin: SiteId, guest_life: Duration) -> Result<(), Failure> {
        let blobs = BlobStore::new(&self.runner, origin);
        let (keep, looking) = (self.rule(origin, guest_life).await?, blobs.clone());
        if blocking(move || looking.listed().map(|listed| listed.iter().all(keep))).await? {
            return Ok(());
        }
        let access = self.inputs.shelf(origin).access.clone().write_owned();
        let Ok(access) = tokio::time::timeout(PATIENCE, access).await else { return Ok(()) };
        // Only now can no new use go unseen.
        let keep = self.rule(origin, guest_life).await?;
        let swept = blocking(move || {
            let _access = access;
            blobs.retain(keep)
        });
        Ok(swept.await?)
    }

    /// Which manifests stay.
    async fn rule(
        &self,
        origin: SiteId,
        guest_life: Duration,
    ) -> Result<impl Fn(&ListedManifest) -> bool + Send + use<>, Failure> {
        let mut used: HashSet<_> = self.view(|site| site.inputs_in_use(origin).collect());
        let mut life = Duration::ZERO;
        if origin == self.id {
            self.durable().await?;
            used.extend(self.store.read(|db| db.inputs()).await?);
        } else {
            let blobs = BlobStore::new(&self.runner, origin);
            if !blocking(move || blobs.is_cramped()).await {
                life = guest_life;
            }
        }
        Ok(move |listed: &ListedManifest| {
            listed.digest.is_some_and(|digest| used.contains(&digest) || listed.unused_for < life)
        })
    }
}
