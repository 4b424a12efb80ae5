//! Prunes ended jobs, so that the store stops growing. A job ends only once its results are home.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use common::{Channel, Wall};

use crate::agent::Agent;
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
        for mut jobs in self.store.read(move |db| db.expired(rule)).await? {
            // One that has just been retried may not show that in the store yet.
            self.view(|site| jobs.retain(|&job| !site.is_unfinished(job)));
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
}
