//! Tells listeners which jobs each commit has changed. With no listener, that costs next to nothing.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, Weak};

use common::JobNo;
use tokio::sync::watch;

use crate::lock;

/// The most changed jobs that are remembered for one subscriber.
const MAX_PENDING_JOBS: usize = 1_000;

/// All who listen for changes, to one job or to any.
#[derive(Default)]
pub struct JobChanges {
    subscribers: Mutex<Vec<Weak<JobSubscription>>>,
    watchers: Mutex<HashMap<JobNo, watch::Sender<()>>>,
}

/// Gathers the numbers of the jobs that change, for as long as it lives.
pub struct JobSubscription(Mutex<ChangedJobs>);

/// The jobs that have changed since a subscriber last asked.
#[derive(Debug, PartialEq, Eq)]
pub enum ChangedJobs {
    Listed(BTreeSet<JobNo>),
    /// Too many have changed to list.
    Overflow,
}

impl JobChanges {
    /// Listens for changes to any job.
    pub fn subscribe(&self) -> Arc<JobSubscription> {
        let mut subscribers = lock(&self.subscribers);
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        let new = Arc::new(JobSubscription(ChangedJobs::Listed(BTreeSet::new()).into()));
        subscribers.push(Arc::downgrade(&new));
        new
    }

    /// Returns a receiver that is woken after each commit that changes this job.
    pub fn watch(&self, job: JobNo) -> watch::Receiver<()> {
        let mut watchers = lock(&self.watchers);
        // Sweeping only when the map is about to grow keeps the cost constant for each call.
        if watchers.len() == watchers.capacity() {
            watchers.retain(|_, watcher| !watcher.is_closed());
        }
        watchers.entry(job).or_default().subscribe()
    }

    pub(super) fn publish(&self, jobs: impl Iterator<Item = JobNo> + Clone) {
        lock(&self.subscribers).retain(|subscriber| {
            let Some(subscriber) = subscriber.upgrade() else { return false };
            subscriber.add(jobs.clone());
            true
        });
        let watchers = lock(&self.watchers);
        for watcher in jobs.filter_map(|job| watchers.get(&job)) {
            watcher.send_replace(());
        }
    }
}

impl JobSubscription {
    /// Returns what has changed since the last call.
    pub fn take(&self) -> ChangedJobs {
        std::mem::replace(&mut lock(&self.0), ChangedJobs::Listed(BTreeSet::new()))
    }

    fn add(&self, jobs: impl Iterator<Item = JobNo>) {
        let pending = &mut *lock(&self.0);
        if let ChangedJobs::Listed(listed) = pending {
            listed.extend(jobs.take(MAX_PENDING_JOBS + 1));
            if listed.len() > MAX_PENDING_JOBS {
                *pending = ChangedJobs::Overflow;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_merge_and_a_listener_that_falls_behind_starts_afresh() {
        let changes = JobChanges::default();
        let listener = changes.subscribe();
        for _ in 0..5_000 {
            changes.publish([JobNo(7)].into_iter());
        }
        assert_eq!(listener.take(), ChangedJobs::Listed([JobNo(7)].into()));
        changes.publish((0..5_000).map(JobNo));
        assert_eq!(listener.take(), ChangedJobs::Overflow);
        assert_eq!(listener.take(), ChangedJobs::Listed([].into()));
    }
}
