//! Decides when the scheduler's rows are written, and lets callers wait until they are on disk.

use std::time::Duration;

use common::{JobNo, SiteId, Time};
use scheduler::{Event, RowKey, WriteBatch};

use super::{AgentCore, LockedSite};
use crate::lock;
use crate::store::BatchSource;

/// How long a write that nothing waits for is put off, in the hope that it can share the next commit.
const WRITE_DELAY: Duration = Duration::from_millis(30);

/// A change cannot be written, because the state directory's disk has no room.
#[derive(Debug, thiserror::Error)]
#[error("the disk that holds this site's state is full: free some space, and the site will carry on")]
pub struct DiskFull;

/// How far the store's writer has come.
#[derive(Clone, Copy, Default)]
pub(super) struct CommitStatus {
    commits: u64,
    is_disk_full: bool,
}

/// When the store is next asked to commit.
#[derive(Default)]
pub(super) struct FlushSchedule {
    /// The store has been asked for a commit that it has not finished.
    is_flushing: bool,
    /// When a batch that is not urgent must be written after all.
    due_at: Option<Time>,
}

impl FlushSchedule {
    /// When the timer must start a commit. The end of one that is under way starts the next by itself.
    pub(super) fn deadline(&self) -> Option<Time> {
        if self.is_flushing { None } else { self.due_at }
    }
}

impl AgentCore {
    /// Waits until all that has been decided so far is on disk.
    pub async fn durable(&self) -> Result<(), DiskFull> {
        let barrier = {
            let locked = &mut *lock(&self.locked);
            locked.flush.due_at = locked.site.has_batch().then_some(Time(0));
            self.flush_if_due(locked, Time(0));
            locked.site.barrier()
        };
        let mut status = self.commit_status.subscribe();
        match status.wait_for(|status| status.commits >= barrier || status.is_disk_full).await {
            Ok(status) if status.commits >= barrier => Ok(()),
            _ => Err(DiskFull),
        }
    }

    /// Whether the store's writer is waiting for room on the disk.
    pub fn is_disk_full(&self) -> bool {
        self.commit_status.borrow().is_disk_full
    }

    /// The number of the latest commit that this agent has made.
    pub fn commits(&self) -> u64 {
        self.commit_status.borrow().commits
    }

    pub(super) fn flush_if_due(&self, LockedSite { site, flush, .. }: &mut LockedSite, now: Time) {
        if !site.has_batch() {
            return;
        }
        let is_due = *flush.due_at.get_or_insert(now + WRITE_DELAY) <= now || site.is_batch_urgent();
        if is_due && !flush.is_flushing {
            flush.is_flushing = true;
            self.store.flush();
        }
    }
}

impl BatchSource for AgentCore {
    fn site_id(&self) -> SiteId {
        self.id
    }

    fn take_batch(&self) -> Option<WriteBatch> {
        let mut locked = lock(&self.locked);
        let batch = locked.site.take_batch();
        locked.flush = FlushSchedule { is_flushing: batch.is_some(), due_at: None };
        batch
    }

    fn on_committed(&self, batch: &WriteBatch) {
        self.step(|locked, now| {
            locked.flush.is_flushing = false;
            locked.site.handle(now, Event::Synced(batch.site.position));
        });
        let status = CommitStatus { commits: batch.site.position.commits, is_disk_full: false };
        if self.commit_status.send_replace(status).is_disk_full {
            self.notices.clear("disk");
        }
        let rows = batch.changes.range(RowKey::Progress(JobNo(0))..=RowKey::Progress(JobNo(u64::MAX)));
        self.job_changes.publish(rows.filter_map(|(key, _)| match key {
            RowKey::Progress(job) => Some(*job),
            _ => None,
        }));
    }

    fn on_disk_full(&self) {
        self.commit_status.send_modify(|status| status.is_disk_full = true);
        self.notices.set("disk", DiskFull.to_string());
    }
}
