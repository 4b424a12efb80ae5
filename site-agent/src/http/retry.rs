//! `POST /jobs/{id}/retry`: another attempt, once the last one's files are out of its way.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use api::Changed;
use axum::Json;
use axum::extract::{Path, State};
use common::Exit;
use runner::Account;
use scheduler::{End, Job, Phase, Site, Task};

use super::caller::Caller;
use super::control::changed;
use super::jobs::Id;
use super::parents::Parents;
use super::reply::{Failure, Reply, invalid};
use super::{Shared, describe};
use crate::agent::Agent;
use crate::blocking;
use crate::collect::{results_place, superseded_place};
use crate::store::StoredJob;

/// Give a new attempt to the tasks that did not succeed
#[utoipa::path(
    post,
    path = "/jobs/{id}/retry",
    params(("id" = api::JobRef, Path)),
    responses((status = OK, body = Changed)),
)]
pub async fn retry(State(server): Shared, caller: Caller, id: Id) -> Reply<Changed> {
    let (agent, Path(id)) = (&server.agent, id?);
    let (number, only) = (id.number, id.task);
    let _turn = agent.history.lock().await;
    let mut parents = Parents::default();
    let tasks = loop {
        let unfinished = agent.view(|site| site.is_unfinished(number));
        agent.durable().await?;
        let StoredJob { job, progress } = caller.find(agent, &id).await?;
        let (job, ended) =
            agent.store.read(move |db| Ok((db.with_lines(job)?, db.unsuccessful(number, only)?))).await?;
        let is_orphan = |task: &Task| matches!(task.phase, Phase::Ended(End { exit: Exit::Orphaned(_), .. }));
        let orphaned = is_orphan(&progress.untouched_task()) || ended.iter().any(|(_, task)| is_orphan(task));
        parents.catch_up(agent, &job.after, !orphaned).await?;
        if let Some(cause) = agent.view(|site| obstacle(site, &job, &parents)) {
            return Err(invalid(format!("{id} cannot run: {cause}")));
        }
        // The token went when the job ended. Without it the job can still run at home.
        let _ = agent.write_proof(&job.spec).await;
        set_results_aside(agent, job.clone(), &ended).await?;
        // If the job or a parent has ended meanwhile, what was read is out of date.
        let retried = agent.change(|site, now| {
            let current = site.is_unfinished(number) == unfinished
                && parents.first_failed(site, &job.after) == Some(None);
            current.then(|| site.retry(now, (job, progress), ended, only))
        });
        if let Some(tasks) = retried {
            break tasks;
        }
    };
    agent.durable().await?;
    Ok(Json(agent.view(|site| changed(site, id, tasks))))
}

/// Why a retry would only end the job again.
fn obstacle(site: &Site, job: &Job, parents: &Parents) -> Option<String> {
    if let Some(parent) = parents.first_failed(site, &job.after).flatten() {
        let parent = describe::job_ref(site, parent);
        return Some(format!(
            "it follows {parent}, which did not succeed: retry that first, or submit both again"
        ));
    }
    let gone = job.site.filter(|&at| at != site.id() && site.roster().get(at).is_none())?;
    Some(format!("its --site {} has been removed: submit it again", describe::name(site, gone)))
}

/// Frees each task's place for the files of its next attempt. The folder may be the user's own, so it stays.
async fn set_results_aside(agent: &Agent, job: Arc<Job>, tasks: &[(u32, Task)]) -> Result<(), Failure> {
    let left = tasks.iter().filter_map(|(index, task)| match &task.phase {
        // Files that had to go elsewhere are in nobody's way.
        Phase::Ended(End { results: Some(dir), attempt: Some((attempt, _)), .. }) => {
            results_place(&job, *index).filter(|place| place == dir).map(|dir| (dir, *index, *attempt))
        }
        _ => None,
    });
    let (mut left, account) =
        (left.collect::<Vec<_>>().into_iter(), agent.trust.account(job.spec.user.uid).await);
    let all = move || {
        left.try_for_each(|(dir, index, attempt)| {
            move_entries(&dir, || superseded_place(&job, index, attempt))
        })
    };
    blocking(move || Account::act(account.as_ref(), all)).await.flatten().map_err(|error| {
        invalid(format!("cannot move the last attempt's files out of the results folder: {error}: move them yourself, and retry"))
    })
}

/// Moves what is in `dir` to `place`, or to `place.2` and so on if that holds something.
fn move_entries(dir: &std::path::Path, place: impl FnOnce() -> Option<PathBuf>) -> io::Result<()> {
    let entries: Vec<_> = dir.read_dir().into_iter().flatten().collect::<io::Result<_>>()?;
    let Some(place) = (!entries.is_empty()).then(place).flatten() else { return Ok(()) };
    let is_free = |path: &PathBuf| {
        path.symlink_metadata().is_err() || path.read_dir().is_ok_and(|mut all| all.next().is_none())
    };
    let aside = runner::places(&place).find(is_free).ok_or(io::ErrorKind::AlreadyExists)?;
    fs::DirBuilder::new().recursive(true).mode(dir.metadata()?.mode() & 0o777).create(&aside)?;
    entries.iter().try_for_each(|entry| fs::rename(entry.path(), aside.join(entry.file_name())))
}
