//! Retrying a job: another attempt, with the right files, once the last one's are out of its way.

mod changed_files;
mod set_aside;

use std::sync::Arc;

use api::{JobRef, ProblemKind, Retried, RetryFiles};
use common::Exit;
use scheduler::{Job, JobProgress, Site, Task, TaskEnd, TaskPhase};

pub use self::set_aside::settle_interrupted_retries;
use crate::agent::Agent;
use crate::inputs::has_default_results;
use crate::ops::job_control::changed;
use crate::ops::parent_outcomes::ParentOutcomes;
use crate::ops::{Caller, RequestError, describe, invalid};
use crate::store::StoredJob;

/// The tasks that a retry is for, as the store has them.
struct RetrySelection {
    job: Arc<Job>,
    progress: JobProgress,
    /// The tasks that have a row and ended without success, in order.
    ended: Vec<(u32, Task)>,
    /// The one task that was named, if any was.
    only: Option<u32>,
    is_unfinished: bool,
}

/// Gives a new attempt to the tasks of `id` that did not succeed. A refusal changes nothing.
pub async fn retry(
    agent: &Arc<Agent>,
    caller: Caller,
    id: JobRef,
    files: Option<RetryFiles>,
) -> Result<Retried, RequestError> {
    let agent = agent.clone();
    // It runs in a task of its own, so that a caller who hangs up cannot leave it half done.
    let retrying = tokio::spawn(async move {
        let job = caller.find(&agent, &id).await?.job;
        if job.results.is_some() && !has_default_results(&job) {
            // Any job may have claimed that folder.
            agent.core.until_backlog_read().await;
        }
        let _turn = agent.pruner.lock_ended_jobs().await;
        loop {
            if let Some(retried) = try_once(&agent, caller, &id, files).await? {
                return Ok(retried);
            }
        }
    });
    retrying.await.map_err(|error| ProblemKind::Unavailable.because(error))?
}

/// Makes one try at the retry. It gives `None` if the job or a parent has ended meanwhile, so that what was read is
/// out of date.
async fn try_once(
    agent: &Arc<Agent>,
    caller: Caller,
    id: &JobRef,
    files: Option<RetryFiles>,
) -> Result<Option<Retried>, RequestError> {
    let selection = Arc::new(RetrySelection::read(agent, caller, id).await?);
    let mut parents = ParentOutcomes::default();
    parents.catch_up(agent, &selection.job.after, !selection.has_orphan()).await?;
    if let Some(cause) = agent.core.view(|site| obstacle(site, &selection, &parents)) {
        return Err(invalid(format!("{id} cannot run: {cause}")));
    }
    let mut notices = Vec::new();
    let mut revision = None;
    if agent.core.view(|site| selection.starts_anything(site)) {
        revision = changed_files::choose(agent, id, &selection, files, &mut notices).await?;
    }
    let moved = set_aside::set_aside(agent, &selection).await?;
    // The proof of a shared directory was removed when the job ended. Without it the job can still run at home.
    let _ = agent.proofs.write(&selection.job.spec).await;

    let (progress, ended) = (selection.progress.clone(), selection.ended.clone());
    let retried = agent.core.change(|site, now| {
        let is_current = site.is_unfinished(id.number) == selection.is_unfinished
            && parents.first_failed(site, &selection.job.after) == Some(None)
            && obstacle(site, &selection, &parents).is_none();
        if !is_current {
            return None;
        }
        let mut job = selection.job.clone();
        if let Some(revision) = &revision {
            job = revision.job.clone();
            site.replace_ended_job(job.clone());
        }
        let tasks = site.retry(now, (job, progress), ended, id.task);
        Some(changed(site, id.clone(), tasks))
    });
    let Some(api::JobChangeResult { id, tasks }) = retried else {
        if !agent.core.view(|site| site.is_unfinished(id.number)) {
            agent.proofs.clone().remove(selection.job.spec.clone()).await;
        }
        moved.put_back(agent).await?;
        return Ok(None);
    };
    let late = |full| format!("{full}. The retry will then take effect, unless the agent stops first");
    agent.core.durable().await.map_err(|full| ProblemKind::Unavailable.because(late(full)))?;
    moved.forget(agent).await;
    Ok(Some(Retried { id, tasks, notices }))
}

impl RetrySelection {
    async fn read(agent: &Arc<Agent>, caller: Caller, id: &JobRef) -> Result<Self, RequestError> {
        let (number, only) = (id.number, id.task);
        let is_unfinished = agent.core.view(|site| site.is_unfinished(number));
        agent.core.durable().await?;
        set_aside::settle(agent, number).await?;
        let StoredJob { job, progress } = caller.find(agent, id).await?;
        let read = agent.core.store.read(move |db| Ok((db.with_lines(job)?, db.unsuccessful(number, only)?)));
        let (job, mut ended) = read.await?;
        ended.sort_by_key(|&(index, _)| index);
        Ok(Self { job, progress, ended, only, is_unfinished })
    }

    /// Whether this task has ended, and is to run again.
    fn includes(&self, index: u32) -> bool {
        let has_ended_untouched =
            self.progress.rest.is_some() && self.progress.is_untouched(&self.job, index);
        self.ended.binary_search_by_key(&index, |&(index, _)| index).is_ok()
            || has_ended_untouched && self.only.is_none_or(|only| only == index)
    }

    fn starts_anything(&self, site: &Site) -> bool {
        let JobProgress { rest, untouched, quarantined, .. } = &self.progress;
        let revives = match self.only {
            Some(index) => self.includes(index),
            None => *quarantined || !self.ended.is_empty() || rest.is_some() && *untouched > 0,
        };
        revives || site.out_of_reach(self.job.spec.number).next().is_some()
    }

    fn has_orphan(&self) -> bool {
        let is_orphan = |task: &Task| {
            matches!(*task.phase(), TaskPhase::Ended(TaskEnd { exit: Exit::DependencyFailed(_), .. }))
        };
        is_orphan(&self.progress.untouched_task()) || self.ended.iter().any(|(_, task)| is_orphan(task))
    }
}

/// Why a retry would only end the job again, or mix its files with another's.
fn obstacle(site: &Site, selection: &RetrySelection, parents: &ParentOutcomes) -> Option<String> {
    let job = &selection.job;
    if let Some(parent) = parents.first_failed(site, &job.after).flatten() {
        let parent = describe::job_ref(site, parent);
        return Some(format!(
            "it follows {parent}, which did not succeed: retry that first, or submit both again"
        ));
    }
    if let Some(gone) = job.site.filter(|&at| at != site.id() && site.roster().get(at).is_none()) {
        return Some(format!(
            "its --site {} has been removed: submit it again",
            describe::site_name(site, gone)
        ));
    }
    let dir = job.claimed_dir()?;
    if selection.is_unfinished || !selection.starts_anything(site) {
        return None;
    }
    let other = site.job_with_results_in(dir).or_else(|| site.jobs_with_results_below(dir).next())?;
    Some(format!(
        "{}, which has not ended, now puts its results in {}: submit this job again, with another --results",
        describe::job_ref(site, other.spec.number),
        dir.display()
    ))
}
