//! Reads the waiting jobs that the start left in the store, in pages too short to disturb heartbeats.

use std::sync::Arc;
use std::time::Duration;

use scheduler::Site;

use super::AgentCore;
use crate::store::{StoreError, StoredJob};

/// Tests set this, to have the site start with this many plain jobs and read as many more each second.
const SLOW_START_VARIABLE: &str = "GRIDLB_SLOW_START";
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How fast the waiting jobs are read from the store at a start.
#[derive(Clone, Copy)]
pub struct QueueLoadPace {
    /// How many jobs are read before the site serves.
    pub first: usize,
    page: usize,
    pause: Option<Duration>,
}

impl QueueLoadPace {
    pub fn from_env() -> Self {
        match std::env::var(SLOW_START_VARIABLE).ok().and_then(|jobs| jobs.parse().ok()) {
            Some(jobs @ 1..) => Self { first: jobs, page: jobs, pause: Some(Duration::from_secs(1)) },
            _ => Self { first: 4_096, page: 128, pause: None },
        }
    }
}

impl AgentCore {
    /// Gives the scheduler each stored job that it has yet to see.
    pub async fn read_backlog(self: Arc<Self>, pace: QueueLoadPace) -> Result<(), StoreError> {
        while let Some(from) = self.view(Site::next_unread) {
            if let Some(pause) = pace.pause {
                tokio::time::sleep(pause).await;
            }
            let page = self.store.read(move |db| db.page(from, pace.page)).await?;
            self.change(|site, now| site.read_page(now, page.jobs, page.next));
        }
        Ok(())
    }

    /// Makes sure that the scheduler has a job that was just read from the store, unless it has ended.
    pub async fn load_job(&self, stored: &StoredJob) -> Result<(), StoreError> {
        if stored.progress.ended.is_none() && self.view(|site| site.is_unread(stored.job.spec.number)) {
            let StoredJob { job, progress } = stored.clone();
            let job = self.store.read(move |db| db.with_lines(job)).await?;
            self.change(|site, _| site.read_job(job, progress));
        }
        Ok(())
    }

    pub async fn until_backlog_read(&self) {
        while self.view(Site::next_unread).is_some() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
