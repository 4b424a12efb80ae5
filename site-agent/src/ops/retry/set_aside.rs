//! Moves the last attempts' files out of the results folder before a retry, and back if the retry does not happen.
//!
//! The moves are on disk as a plan before the first is made, and the plan goes once the retry is in the store. So a
//! plan that is found later is undone if its tasks still stand as ended, and is otherwise only deleted.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, DirEntry, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use common::{JobNo, WallTime};
use runner::Account;
use scheduler::{Job, TaskEnd, TaskPhase};
use serde::{Deserialize, Serialize};

use super::RetrySelection;
use crate::agent::Agent;
use crate::blocking;
use crate::disk::fs_timeout;
use crate::disk::sync_parent;
use crate::ops::{RequestError, invalid};
use crate::results::{make_dir, results_place, superseded_place};

/// The folder of the plans, in the state directory. Each is named by its job's number.
const PLANS_DIR: &str = "retries";

/// The moves that free a job's results folder for a retry. It is stored as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct SetAsidePlan {
    job: JobNo,
    uid: u32,
    moves: Vec<FolderMove>,
}

/// One move: all that is in `from` goes to `to`, which was new or empty.
#[derive(Clone, Serialize, Deserialize)]
struct FolderMove {
    index: u32,
    attempt: u32,
    from: PathBuf,
    to: PathBuf,
    /// Whether `from` is where the next attempt's files go. That folder may be the user's own, so it stays.
    is_place: bool,
}

/// A file that the last attempt did not leave is where the next attempt's files go.
#[derive(Debug, thiserror::Error)]
#[error(
    "{path:?} is not as this job's last attempt left it, and is where the next one's files go: move it out of {dir}, and retry"
)]
struct FileInTheWay {
    path: PathBuf,
    dir: PathBuf,
}

/// Frees the place of each chosen task, or of none. Follow it with [`SetAsidePlan::forget`] or [`SetAsidePlan::put_back`].
pub async fn set_aside(agent: &Agent, selection: &Arc<RetrySelection>) -> Result<SetAsidePlan, RequestError> {
    let (spec, looked_at) = (&selection.job.spec, selection.clone());
    let failed = |error: io::Error| {
        invalid(format!(
            "cannot move the last attempt's files out of the results folder: {error}: move them yourself, and retry"
        ))
    };
    // Moves that were given up on could still happen, so they get no time limit once they have begun.
    fs_timeout::check_mounts(results_root(&selection.job).into_iter().collect()).await.map_err(failed)?;
    let moves = as_user(agent, spec.user.uid, move || Ok(choose_moves(&looked_at))).await.map_err(failed)?;
    let plan = SetAsidePlan { job: spec.number, uid: spec.user.uid, moves: moves.map_err(invalid)? };
    if plan.moves.is_empty() {
        return Ok(plan);
    }
    let (path, saved, moves) = (plan_path(agent, plan.job), plan.clone(), plan.moves.clone());
    let mut done = blocking(move || saved.save(&path)).await;
    if done.is_ok() {
        done = as_user(agent, plan.uid, move || moves.iter().try_for_each(FolderMove::make)).await;
    }
    match done {
        Ok(()) => Ok(plan),
        Err(error) => plan.put_back(agent).await.and(Err(failed(error))),
    }
}

/// Deals with the plans that an earlier agent left.
pub async fn settle_interrupted_retries(agent: Arc<Agent>) {
    let _turn = agent.pruner.lock_ended_jobs().await;
    let dir = agent.dir.root().join(PLANS_DIR);
    for entry in blocking(move || entries(&dir)).await.unwrap_or_default() {
        if let Some(job) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Err(RequestError(problem)) = settle(&agent, JobNo(job)).await
        {
            tracing::warn!(job, "{problem}");
        }
    }
}

/// Deals with the job's plan, if it has one. The store must be up to date, and the caller hold `Agent::history`.
pub async fn settle(agent: &Agent, job: JobNo) -> Result<(), RequestError> {
    let path = plan_path(agent, job);
    let found = blocking(move || serde_json::from_slice::<SetAsidePlan>(&fs::read(path).ok()?).ok()).await;
    let Some(plan) = found else { return Ok(()) };
    // A retry is one write, so any of its tasks shows whether it happened.
    if let Some(&FolderMove { index, attempt, .. }) = plan.moves.first()
        && let Some((_, task)) =
            agent.core.store.read(move |db| db.unsuccessful(job, Some(index))).await?.pop()
        && matches!(*task.phase(), TaskPhase::Ended(TaskEnd { attempt: Some((last, _)), .. }) if last == attempt)
    {
        return plan.put_back(agent).await;
    }
    plan.forget(agent).await;
    Ok(())
}

impl SetAsidePlan {
    /// Undoes the moves, and deletes the plan.
    pub async fn put_back(self, agent: &Agent) -> Result<(), RequestError> {
        let moves = self.moves.clone();
        let mut undone =
            fs_timeout::check_mounts(moves.iter().take(1).map(|first| first.from.clone()).collect()).await;
        if undone.is_ok() {
            let undo = move || {
                // One that fails must not keep the rest from going back.
                let results: Vec<_> = moves.iter().map(FolderMove::undo).collect();
                results.into_iter().collect()
            };
            undone = as_user(agent, self.uid, undo).await;
        }
        undone.map_err(|error| {
            invalid(format!("a retry did not happen, and the files that it moved cannot be put back: {error}: mend that, and retry"))
        })?;
        self.forget(agent).await;
        Ok(())
    }

    /// Deletes the plan, and leaves the files where they are.
    pub async fn forget(self, agent: &Agent) {
        if !self.moves.is_empty() {
            let _ = tokio::fs::remove_file(plan_path(agent, self.job)).await;
        }
    }

    fn save(&self, path: &Path) -> io::Result<()> {
        let dir = path.parent().unwrap_or(path);
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        sync_parent(dir)?;
        files::write_atomically(path, &serde_json::to_vec(self)?)
    }
}

impl FolderMove {
    fn make(&self) -> io::Result<()> {
        move_entries(&self.from, &self.to)?;
        if !self.is_place {
            let _ = fs::remove_dir(&self.from);
        }
        Ok(())
    }

    fn undo(&self) -> io::Result<()> {
        if self.to.is_dir() {
            move_entries(&self.to, &self.from)?;
        }
        let _ = fs::remove_dir(&self.to);
        // An array's tasks share one folder for each attempt, which goes with the last of them.
        if let Some(shared) = self.to.parent().filter(|&parent| !self.from.starts_with(parent)) {
            let _ = fs::remove_dir(shared);
        }
        Ok(())
    }
}

/// Refuses if anything but the last attempts' own files is in the way of the next.
fn choose_moves(selection: &RetrySelection) -> Result<Vec<FolderMove>, FileInTheWay> {
    let job = &selection.job;
    let Some(root) = &results_root(job) else { return Ok(Vec::new()) };
    let in_the_way = |path: &Path, dir: &Path| FileInTheWay { path: path.into(), dir: dir.into() };
    let mut left = Vec::new();
    for (index, task) in &selection.ended {
        // Files that had to go outside the results folder are in nobody's way.
        if let TaskPhase::Ended(end @ TaskEnd { results: Some(dir), attempt: Some((attempt, _)), .. }) =
            task.phase()
            && dir.starts_with(root)
            && first_entry(dir).is_some()
        {
            if let Some(path) = first_foreign_file(dir, end, selection.progress.ended) {
                return Err(in_the_way(&path, root));
            }
            left.push((*index, *attempt, attempt.saturating_sub(task.unstarted), dir));
        }
    }
    let freed: HashSet<_> = left.iter().map(|&(.., dir)| dir).collect();
    let mut indices = vec![1];
    if job.is_array {
        // The tasks may be millions, and those with a folder few.
        let names = entries(root).unwrap_or_default().into_iter().map(|entry| entry.file_name());
        indices = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    }
    for place in indices
        .into_iter()
        .filter(|&index| selection.includes(index))
        .filter_map(|index| results_place(job, index))
    {
        if !freed.contains(&place)
            && let Some(path) = first_entry(&place)
        {
            return Err(in_the_way(&path, root));
        }
    }

    let is_free = |path: &PathBuf| {
        path.symlink_metadata().is_err() || path.read_dir().is_ok_and(|mut all| all.next().is_none())
    };
    let mut moves = Vec::new();
    for (index, attempt, ordinal, from) in left {
        let to = superseded_place(job, index, ordinal).and_then(|best| files::places(&best).find(is_free));
        let is_place = results_place(job, index).as_ref() == Some(from);
        moves.extend(to.map(|to| FolderMove { index, attempt, from: from.clone(), to, is_place }));
    }
    Ok(moves)
}

/// The folder that holds all of the job's results. One that runs in place has such a folder too.
fn results_root(job: &Job) -> Option<PathBuf> {
    let mut dir = results_place(job, 1)?;
    if job.is_array {
        dir.pop();
    }
    Some(dir)
}

/// A file under `dir` that the attempt did not leave there: it has changed since the attempt's files came home, and
/// was not written while the attempt ran. Either sign alone could come of a `chmod` or of another machine's clock.
fn first_foreign_file(dir: &Path, end: &TaskEnd, job_ended: Option<WallTime>) -> Option<PathBuf> {
    // Release 0.1.0 recorded only when the whole job ended.
    let landed = end.landed.or(job_ended)?;
    let ran = end.started.unwrap_or(WallTime(0))..=landed;
    let wall = |seconds: i64, nanos: i64| {
        WallTime(seconds.saturating_mul(1_000).saturating_add(nanos / 1_000_000).max(0) as u64)
    };
    let mut open = vec![dir.to_owned()];
    while let Some(dir) = open.pop() {
        for entry in entries(&dir).unwrap_or_default() {
            let Ok(found) = entry.metadata() else { continue };
            if found.is_dir() {
                open.push(entry.path());
            } else if wall(found.ctime(), found.ctime_nsec()) > landed
                && !ran.contains(&wall(found.mtime(), found.mtime_nsec()))
            {
                return Some(entry.path());
            }
        }
    }
    None
}

/// Replaces nothing, and returns once the moves are on disk.
fn move_entries(from: &Path, to: &Path) -> io::Result<()> {
    let all = entries(from)?;
    if all.is_empty() {
        return Ok(());
    }
    let named = |path: &Path, error: io::Error| io::Error::new(error.kind(), format!("{path:?}: {error}"));
    let mode = from.metadata()?.mode() & 0o777;
    let missing: Vec<_> = to.ancestors().take_while(|dir| !dir.exists()).collect();
    for dir in missing.into_iter().rev() {
        make_dir(dir, mode).map_err(|error| named(dir, error))?;
    }
    for entry in all {
        let target = to.join(entry.file_name());
        if target.symlink_metadata().is_ok() {
            return Err(named(&target, ErrorKind::AlreadyExists.into()));
        }
        fs::rename(entry.path(), target).map_err(|error| named(&entry.path(), error))?;
    }
    // A directory that cannot be read cannot be synced, and the files are there all the same.
    for dir in [from].into_iter().chain(to.ancestors().take(2)).filter_map(|dir| File::open(dir).ok()) {
        dir.sync_all()?;
    }
    Ok(())
}

/// Leaves out the hidden folders in which files are still arriving.
fn entries(dir: &Path) -> io::Result<Vec<DirEntry>> {
    let mut all = dir.read_dir()?.collect::<io::Result<Vec<_>>>()?;
    all.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(files::STAGING.as_bytes()));
    Ok(all)
}

fn first_entry(dir: &Path) -> Option<PathBuf> {
    entries(dir).ok()?.first().map(DirEntry::path)
}

fn plan_path(agent: &Agent, job: JobNo) -> PathBuf {
    agent.dir.root().join(PLANS_DIR).join(job.0.to_string())
}

async fn as_user<T: Send + 'static>(
    agent: &Agent,
    uid: u32,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let account = agent.accounts.account(uid).await;
    blocking(move || Account::act(account.as_ref(), work)).await.flatten()
}
