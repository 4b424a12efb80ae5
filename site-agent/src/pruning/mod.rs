//! Prunes ended jobs, so that the store stops growing. A job ends only once its results are home.

mod kept_results;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use common::{Channel, WallTime};
use runner::KeeperDirs;
use rustix::time::{ClockId, clock_gettime};
use scheduler::Site;
use tokio::sync::{Mutex, MutexGuard};

use crate::blocking;
use crate::core::AgentCore;
use crate::disk::StateDir;
use crate::inputs::InputStore;
use crate::settings::Settings;
use crate::stdin::StdinSpools;
use crate::store::{Db, RetentionRule, StoreError};
use crate::users::AccountCache;

const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// The latest jobs are kept however old, so that a wall clock which is ahead does not wipe them.
const MIN_KEPT_JOBS: usize = 1_000;
/// After the wall clock jumps by more than this, nothing is pruned unasked for [`PAUSE_AFTER_CLOCK_JUMP`].
const CLOCK_JUMP: Duration = Duration::from_secs(3600);
const PAUSE_AFTER_CLOCK_JUMP: Duration = Duration::from_secs(24 * 3600);

/// What becomes of an expired job whose results are in the state directory, perhaps their only copy.
#[derive(Clone, Copy, PartialEq)]
enum KeptResultsPolicy {
    KeepJob,
    Delete,
}

/// Deletes ended jobs with their output and inputs, by itself and when the owner asks.
pub struct Pruner {
    core: Arc<AgentCore>,
    settings: Arc<Settings>,
    dir: Arc<StateDir>,
    keeper_dirs: KeeperDirs,
    accounts: Arc<AccountCache>,
    inputs: Arc<InputStore>,
    stdin: Arc<StdinSpools>,
    ended_jobs: Mutex<()>,
}

impl Pruner {
    pub fn new(
        core: &Arc<AgentCore>,
        settings: &Arc<Settings>,
        dir: &Arc<StateDir>,
        keeper_dirs: &KeeperDirs,
        accounts: &Arc<AccountCache>,
        inputs: &Arc<InputStore>,
        stdin: &Arc<StdinSpools>,
    ) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            settings: settings.clone(),
            dir: dir.clone(),
            keeper_dirs: keeper_dirs.clone(),
            accounts: accounts.clone(),
            inputs: inputs.clone(),
            stdin: stdin.clone(),
            ended_jobs: Mutex::default(),
        })
    }

    /// Hold this while ended jobs are revived or deleted, as each of those acts on what it has just read from the store.
    pub async fn lock_ended_jobs(&self) -> MutexGuard<'_, ()> {
        self.ended_jobs.lock().await
    }

    /// Prunes by the site's settings, for as long as the agent runs.
    pub async fn run(self: Arc<Self>) {
        let mut booted = boot_time();
        let mut trusted_from = Instant::now();
        let mut can_vacuum = true;
        loop {
            let earlier = std::mem::replace(&mut booted, boot_time());
            if (booted - earlier).max(earlier - booted) > CLOCK_JUMP {
                tracing::warn!("the wall clock has jumped, so ended jobs are not pruned for a day");
                trusted_from = Instant::now() + PAUSE_AFTER_CLOCK_JUMP;
            }
            let rule = self.retention(self.settings.keep_for, MIN_KEPT_JOBS);
            if Instant::now() >= trusted_from
                && let Err(error) = self.delete_expired(rule, KeptResultsPolicy::KeepJob).await
            {
                tracing::warn!(%error, "cannot prune ended jobs");
            }
            // A vacuum holds up the store, so one that fails is not tried every minute.
            if can_vacuum && let Err(error) = self.vacuum().await {
                tracing::warn!(%error, "cannot erase deleted jobs from the store: `gridlb prune` tries again");
                can_vacuum = false;
            }
            tokio::time::sleep(PRUNE_INTERVAL).await;
        }
    }

    /// Carries out `gridlb prune`, which also erases the jobs from the disk. Returns how many it deleted.
    pub async fn prune(&self, age: Duration) -> Result<u64, StoreError> {
        let mut rule = self.retention(age, 0);
        if age.is_zero() {
            // All means all, even if the clock has since been set back.
            rule.now = WallTime::END;
        }
        let count = self.delete_expired(rule, KeptResultsPolicy::Delete).await?;
        match self.core.store.read(Db::request_vacuum).await {
            Err(error) if error.is_out_of_space() => {
                tracing::warn!("no room to erase the pruned jobs: prune again")
            }
            requested => requested?,
        }
        self.vacuum().await?;
        let dirs = self.keeper_dirs.clone();
        blocking(move || runner::await_erasure(&dirs)).await;
        Ok(count)
    }

    fn retention(&self, age: Duration, spared: usize) -> RetentionRule {
        let now = SystemTime::now();
        let settled_by = now.checked_sub(self.settings.keep_at_least).map_or(WallTime(0), WallTime::from);
        RetentionRule { now: now.into(), age, spared, tasks: self.settings.keep_tasks.max(1), settled_by }
    }

    /// Does nothing unless a vacuum has been requested.
    async fn vacuum(&self) -> Result<(), StoreError> {
        let dir = self.dir.root().to_owned();
        let needs_room = match self.core.store.read(move |db| db.vacuum(&dir)).await {
            Err(error) if error.is_out_of_space() => true,
            result => result?,
        };
        let notice = "deleted jobs can still be read in store.db: to erase them, free twice that file's size on its disk";
        if needs_room {
            self.core.notices.set("vacuum", notice.into());
        } else {
            self.core.notices.clear("vacuum");
        }
        Ok(())
    }

    /// Returns how many jobs it deleted.
    async fn delete_expired(&self, rule: RetentionRule, kept: KeptResultsPolicy) -> Result<u64, StoreError> {
        let mut count = 0;
        let turn = self.lock_ended_jobs().await;
        let mut expired = self.core.store.read(move |db| db.expired(rule)).await?;
        let awaited =
            if expired.is_empty() { BTreeSet::new() } else { self.core.view(Site::awaited_producers) };
        if !expired.is_empty() {
            let root = self.dir.root().to_owned();
            blocking(move || KeeperDirs::make_room(&root)).await;
        }
        let mut owners = BTreeSet::new();
        for jobs in &mut expired {
            // A job that has just been retried may not show that in the store yet.
            self.core.view(|site| jobs.retain(|job| !site.is_unfinished(*job) && !awaited.contains(job)));
            let jobs = jobs.clone();
            owners.extend(self.core.store.read(move |db| db.owners(&jobs)).await?);
        }
        if kept == KeptResultsPolicy::Delete {
            // The files go first, so that a crash leaves no files whose job has gone.
            self.delete_kept_results(owners, expired.iter().flatten().copied().collect()).await;
        } else {
            let staying = self.jobs_with_kept_results(owners).await?;
            for jobs in &mut expired {
                jobs.retain(|job| !staying.contains(job));
            }
        }
        for jobs in expired {
            count += jobs.len() as u64;
            self.core.store.read(move |db| db.without_zeroing(|| db.prune(&jobs))).await?;
        }
        drop(turn);
        self.delete_pruned_output().await?;
        self.stdin.sweep().await;
        self.inputs.sweep_unused().await;
        Ok(count)
    }

    async fn delete_pruned_output(&self) -> Result<(), StoreError> {
        loop {
            let dir = self.dir.clone();
            let unlink = move |job, task, attempt| {
                for channel in [Channel::Stdout, Channel::Stderr] {
                    let _ = std::fs::remove_file(dir.log(job, task, attempt, channel));
                }
            };
            if !self.core.store.read(move |db| db.without_zeroing(|| db.clear_pruned(unlink))).await? {
                return Ok(());
            }
        }
    }
}

/// When the machine booted, by the wall clock. It changes only when that clock is set.
fn boot_time() -> WallTime {
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    SystemTime::now().checked_sub(uptime).map_or(WallTime(0), WallTime::from)
}
