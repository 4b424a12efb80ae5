//! Prunes ended jobs, so that the store stops growing. A job ends only once its results are home.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use common::{Channel, JobNo, WallTime};
use runner::Account;
use rustix::time::{ClockId, clock_gettime};
use scheduler::Site;

use crate::agent::Agent;
use crate::blocking;
use crate::store::{Db, Retention, StoreError};

const PERIOD: Duration = Duration::from_secs(60);
/// The latest jobs are kept however old, so that a wall clock which is ahead does not wipe them.
const SPARED: usize = 1_000;
/// After the wall clock jumps by more than this, nothing is pruned unasked for [`DISTRUST`].
const JUMP: Duration = Duration::from_secs(3600);
const DISTRUST: Duration = Duration::from_secs(24 * 3600);

/// What becomes of an expired job whose results are in the state directory, perhaps their only copy.
#[derive(Clone, Copy, PartialEq)]
enum KeptResults {
    KeepJob,
    Delete,
}

impl Agent {
    pub async fn keep_history_bounded(self: Arc<Self>) {
        let (mut booted, mut trusted_from) = (boot_time(), Instant::now());
        let mut can_vacuum = true;
        loop {
            let earlier = std::mem::replace(&mut booted, boot_time());
            if (booted - earlier).max(earlier - booted) > JUMP {
                tracing::warn!("the wall clock has jumped, so ended jobs are not pruned for a day");
                trusted_from = Instant::now() + DISTRUST;
            }
            let rule = self.retention(self.settings.keep_for, SPARED);
            if Instant::now() >= trusted_from
                && let Err(error) = self.delete_expired(rule, KeptResults::KeepJob).await
            {
                tracing::warn!(%error, "cannot prune ended jobs");
            }
            // A vacuum holds up the store, so one that fails is not tried every minute.
            if can_vacuum && let Err(error) = self.vacuum().await {
                tracing::warn!(%error, "cannot erase deleted jobs from the store: `gridlb prune` tries again");
                can_vacuum = false;
            }
            tokio::time::sleep(PERIOD).await;
        }
    }

    /// The owner's prune, which also erases the jobs from the disk. Returns how many it deleted.
    pub async fn prune(self: &Arc<Self>, age: Duration) -> Result<u64, StoreError> {
        let mut rule = self.retention(age, 0);
        if age.is_zero() {
            // All means all, even if the clock has since been set back.
            rule.now = WallTime::END;
        }
        let count = self.delete_expired(rule, KeptResults::Delete).await?;
        match self.store.read(Db::request_vacuum).await {
            Err(error) if error.is_out_of_space() => {
                tracing::warn!("no room to erase the pruned jobs: prune again")
            }
            requested => requested?,
        }
        self.vacuum().await?;
        let dirs = self.runner.clone();
        blocking(move || runner::await_erasure(&dirs)).await;
        Ok(count)
    }

    fn retention(&self, age: Duration, spared: usize) -> Retention {
        let now = SystemTime::now();
        let settled_by = now.checked_sub(self.settings.keep_at_least).map_or(WallTime(0), WallTime::from);
        Retention { now: now.into(), age, spared, tasks: self.settings.keep_tasks.max(1), settled_by }
    }

    /// Does nothing unless a vacuum has been requested.
    async fn vacuum(&self) -> Result<(), StoreError> {
        let dir = self.dir.root().to_owned();
        let needs_room = match self.store.read(move |db| db.vacuum(&dir)).await {
            Err(error) if error.is_out_of_space() => true,
            result => result?,
        };
        let notice = "deleted jobs can still be read in store.db: to erase them, free twice that file's size on its disk";
        self.notice("vacuum", needs_room.then(|| notice.into()));
        Ok(())
    }

    /// Returns how many jobs it deleted.
    async fn delete_expired(self: &Arc<Self>, rule: Retention, kept: KeptResults) -> Result<u64, StoreError> {
        let mut count = 0;
        let turn = self.history.lock().await;
        let mut expired = self.store.read(move |db| db.expired(rule)).await?;
        let awaited = if expired.is_empty() { BTreeSet::new() } else { self.view(Site::awaited_makers) };
        if !expired.is_empty() {
            let root = self.dir.root().to_owned();
            blocking(move || runner::KeeperDirs::make_room(&root)).await;
        }
        let mut owners = BTreeSet::new();
        for jobs in &mut expired {
            // One that has just been retried may not show that in the store yet.
            self.view(|site| jobs.retain(|job| !site.is_unfinished(*job) && !awaited.contains(job)));
            let jobs = jobs.clone();
            owners.extend(self.store.read(move |db| db.owners(&jobs)).await?);
        }
        if kept == KeptResults::Delete {
            // First, so that a crash leaves no files whose job has gone.
            self.delete_kept_results(owners, expired.iter().flatten().copied().collect()).await;
        } else {
            let staying = self.jobs_with_kept_results(owners).await?;
            for jobs in &mut expired {
                jobs.retain(|job| !staying.contains(job));
            }
        }
        for jobs in expired {
            count += jobs.len() as u64;
            self.store.read(move |db| db.without_zeroing(|| db.prune(&jobs))).await?;
        }
        drop(turn);
        loop {
            let agent = self.clone();
            let unlink = move |job, task, attempt| {
                for channel in [Channel::Stdout, Channel::Stderr] {
                    let _ = std::fs::remove_file(agent.dir.log(job, task, attempt, channel));
                }
            };
            if !self.store.read(move |db| db.without_zeroing(|| db.clear_pruned(unlink))).await? {
                break;
            }
        }
        self.sweep_inputs().await;
        Ok(count)
    }

    /// Those that named no place for their results, and those whose results could not be written there.
    async fn jobs_with_kept_results(&self, owners: BTreeSet<u32>) -> io::Result<HashSet<JobNo>> {
        let dirs: Vec<_> = owners.into_iter().map(|uid| self.dir.results_of(uid)).collect();
        blocking(move || {
            let mut jobs = HashSet::new();
            for dir in dirs {
                let entries = match dir.read_dir() {
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    entries => entries?,
                };
                for entry in entries {
                    let name = entry?.file_name().to_string_lossy().into_owned();
                    jobs.extend(job_of(&name).or_else(|| displaced_job_of(&name)));
                }
            }
            Ok(jobs)
        })
        .await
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

/// From `NUMBER.TASK.ATTEMPT`, the name of results that could not be written where they belong.
fn displaced_job_of(folder: &str) -> Option<JobNo> {
    folder.split('.').next()?.parse().ok().map(JobNo)
}

/// When the machine booted, by the wall clock. It changes only when that clock is set.
fn boot_time() -> WallTime {
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    SystemTime::now().checked_sub(uptime).map_or(WallTime(0), WallTime::from)
}
