//! Tells whoever listens which jobs the commits have changed. With no listener it costs one look at an empty list.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Weak};

use common::JobNo;

use crate::lock;

/// Jobs that one listener may have waiting.
const BEHIND: usize = 1_000;

#[derive(Default)]
pub struct Feed(Mutex<Vec<Weak<Subscription>>>);

/// Listens for as long as it lives.
pub struct Subscription(Mutex<News>);

#[derive(Debug, PartialEq, Eq)]
pub enum News {
    Changed(BTreeSet<JobNo>),
    /// Too many have changed to list.
    Overflow,
}

impl Feed {
    pub fn subscribe(&self) -> Arc<Subscription> {
        let mut all = lock(&self.0);
        all.retain(|listener| listener.strong_count() > 0);
        let new = Arc::new(Subscription(News::Changed(BTreeSet::new()).into()));
        all.push(Arc::downgrade(&new));
        new
    }

    pub fn publish(&self, jobs: impl Iterator<Item = JobNo> + Clone) {
        lock(&self.0)
            .retain(|listener| listener.upgrade().map(|listener| listener.add(jobs.clone())).is_some());
    }
}

impl Subscription {
    /// What has changed since the last call.
    pub fn take(&self) -> News {
        std::mem::replace(&mut lock(&self.0), News::Changed(BTreeSet::new()))
    }

    fn add(&self, jobs: impl Iterator<Item = JobNo>) {
        let news = &mut *lock(&self.0);
        if let News::Changed(changed) = news {
            changed.extend(jobs.take(BEHIND + 1));
            if changed.len() > BEHIND {
                *news = News::Overflow;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_merge_and_a_listener_that_falls_behind_starts_afresh() {
        let feed = Feed::default();
        let listener = feed.subscribe();
        (0..5_000).for_each(|_| feed.publish([JobNo(7)].into_iter()));
        assert_eq!(listener.take(), News::Changed([JobNo(7)].into()));
        feed.publish((0..5_000).map(JobNo));
        assert_eq!(listener.take(), News::Overflow);
        assert_eq!(listener.take(), News::Changed([].into()));
    }
}
