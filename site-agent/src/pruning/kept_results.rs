//! Finds and deletes the results that are kept in the state directory, for want of another place.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;

use common::JobNo;
use runner::Account;

use super::Pruner;
use crate::blocking;

impl Pruner {
    /// Returns the jobs that named no place for their results, and those whose results could not be written
    /// there.
    pub(super) async fn jobs_with_kept_results(&self, owners: BTreeSet<u32>) -> io::Result<HashSet<JobNo>> {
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

    /// Deletes the results of jobs that named no place for them. Nobody else would ever delete those.
    pub(super) async fn delete_kept_results(&self, owners: BTreeSet<u32>, jobs: HashSet<JobNo>) {
        let jobs = Arc::new(jobs);
        for uid in owners {
            let (account, jobs, dir) =
                (self.accounts.account(uid).await, jobs.clone(), self.dir.results_of(uid));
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

/// Reads the job's number from `gridlb-SITE-NUMBER`, which may have an ending such as `.attempt-1`.
fn job_of(folder: &str) -> Option<JobNo> {
    Some(folder.strip_prefix("gridlb-")?.split('.').next()?.parse::<api::JobRef>().ok()?.number)
}

/// Reads the job's number from `NUMBER.TASK.ATTEMPT`, the name of results that could not be written where
/// they belong.
fn displaced_job_of(folder: &str) -> Option<JobNo> {
    folder.split('.').next()?.parse().ok().map(JobNo)
}
