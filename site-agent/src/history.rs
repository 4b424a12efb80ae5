//! Prunes ended jobs, so that the store stops growing. A job ends only once its results are home.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use common::{Channel, JobNo, Wall};
use runner::Account;
use scheduler::Site;

use crate::agent::Agent;
use crate::blocking;
use crate::store::{Retention, StoreError};

const PERIOD: Duration = Duration::from_secs(60);
/// The latest jobs are kept however old, so that a wall clock which jumps ahead does not wipe them.
const SPARED: usize = 1_000;

impl Agent {
    pub async fn keep_history_bounded(self: Arc<Self>) {
        loop {
            if let Err(error) = self.prune(self.settings.keep_for, SPARED).await {
                tracing::warn!(%error, "cannot prune ended jobs");
            }
            tokio::time::sleep(PERIOD).await;
        }
    }

    /// Returns how many jobs it deleted.
    pub async fn prune(self: &Arc<Self>, age: Duration, spared: usize) -> Result<u64, StoreError> {
        let ago = |span| SystemTime::now().checked_sub(span).map_or(Wall(0), Wall::from);
        let (tasks, settled_by) = (self.settings.keep_tasks.max(1), ago(self.settings.keep_at_least));
        let rule = Retention { ended_by: ago(age), spared, tasks, settled_by };
        let mut count = 0;
        let turn = self.history.lock().await;
        let mut expired = self.store.read(move |db| db.expired(rule)).await?;
        let awaited = if expired.is_empty() { BTreeSet::new() } else { self.view(Site::awaited_makers) };
        let mut owners = BTreeSet::new();
        for jobs in &mut expired {
            // One that has just been retried may not show that in the store yet.
            self.view(|site| jobs.retain(|job| !site.is_unfinished(*job) && !awaited.contains(job)));
            let jobs = jobs.clone();
            owners.extend(self.store.read(move |db| db.owners(&jobs)).await?);
        }
        // First, so that a crash leaves no files whose job has gone.
        self.delete_kept_results(owners, expired.iter().flatten().copied().collect()).await;
        for jobs in expired {
            count += jobs.len() as u64;
            self.store.read(move |db| db.prune(&jobs)).await?;
        }
        drop(turn);
        loop {
            let agent = self.clone();
            let unlink = move |job, task, attempt| {
                for channel in [Channel::Stdout, Channel::Stderr] {
                    let _ = std::fs::remove_file(agent.dir.log(job, task, attempt, channel));
                }
            };
            if !self.store.read(move |db| db.clear_pruned(unlink)).await? {
                break;
            }
        }
        self.sweep_inputs().await;
        Ok(count)
    }

    /// The results of jobs that named no place for them. Nobody else would ever delete those.
    async fn delete_kept_results(&self, owners: BTreeSet<u32>, jobs: HashSet<JobNo>) {
        let jobs = Arc::new(jobs);
        for uid in owners {
            let (account, jobs, dir) =
                (self.trust.account(uid).await, jobs.clone(), self.dir.results_of(uid));
            let delete = move || {
                let is_pruned = |name: &str| job_of(name).is_some_and(|job| jobs.contains(&job));
                let all = dir.read_dir().into_iter().flatten().flatten();
                let folders = all.filter(|entry| entry.file_name().to_str().is_some_and(is_pruned));
                folders.map(|folder| std::fs::remove_dir_all(folder.path())).fold(Ok(()), Result::and)
            };
            if let Err(error) = blocking(move || Account::act(account.as_ref(), delete)).await.flatten() {
                tracing::warn!(%error, uid, "cannot delete the results of a pruned job");
            }
        }
    }
}

/// From `gridlb-SITE-NUMBER`, or that with an ending such as `.attempt-1`.
fn job_of(folder: &str) -> Option<JobNo> {
    Some(folder.strip_prefix("gridlb-")?.split('.').next()?.parse::<api::JobRef>().ok()?.number)
}
