//! Routes that change jobs which exist: cancel, retry, hold, reorder and prune.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use api::{Adjustment, Changed, JobRef, Prune, Pruned};
use axum::Json;
use axum::extract::rejection::JsonRejection;
use axum::extract::{Path, State};
use runner::Account;
use scheduler::{End, Phase, Task};

use super::caller::Caller;
use super::jobs::Id;
use super::parents::Parents;
use super::reply::{Reply, invalid};
use super::{Shared, describe};
use crate::agent::Agent;
use crate::blocking;
use crate::collect::superseded_name;
use crate::store::StoredJob;

pub async fn cancel(State(server): Shared, caller: Caller, id: Id) -> Reply<Changed> {
    let (agent, Path(id)) = (&server.agent, id?);
    caller.find(agent, &id).await?;
    let tasks = agent.change(|site, now| site.cancel(now, id.number, id.task));
    changed(agent, id, tasks).await
}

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
        // The token went when the job ended. Without it the job can still run at home.
        let _ = agent.write_proof(&job.spec).await;
        set_results_aside(agent.trust.account(job.spec.user.uid).await, &ended).await;
        parents.catch_up(agent, &job.after).await?;
        // If the job or a parent has ended meanwhile, what was read is out of date.
        let retried = agent.change(|site, now| {
            let failed = parents
                .first_failed(site, &job.after)
                .filter(|_| site.is_unfinished(number) == unfinished)?;
            Some(site.retry(now, (job, progress), ended, only, failed))
        });
        if let Some(tasks) = retried {
            break tasks;
        }
    };
    changed(agent, id, tasks).await
}

pub async fn adjust(
    State(server): Shared,
    caller: Caller,
    id: Id,
    body: Result<Json<Adjustment>, JsonRejection>,
) -> Reply<Changed> {
    let (agent, Path(id), Json(Adjustment { held, priority })) = (&server.agent, id?, body?);
    if id.task.is_some() {
        return Err(invalid(format!(
            "holds and priorities are for whole jobs: name {}",
            JobRef { task: None, ..id }
        )));
    }
    caller.find(agent, &id).await?;
    caller.check_priority(priority.unwrap_or_default())?;
    let tasks = agent.change(|site, now| {
        let reordered = priority.map(|priority| site.set_priority(now, id.number, priority));
        held.map(|held| site.set_paused(now, id.number, held)).or(reordered).unwrap_or(0)
    });
    changed(agent, id, tasks).await
}

pub async fn prune(
    State(server): Shared,
    caller: Caller,
    body: Result<Json<Prune>, JsonRejection>,
) -> Reply<Pruned> {
    let Json(Prune { older_than_seconds }) = body?;
    caller.require_owner()?;
    Ok(Json(Pruned { jobs: server.agent.prune(Duration::from_secs(older_than_seconds), 0).await? }))
}

/// Frees each task's place for the files of its next attempt. Whatever stays in the way is not overwritten.
async fn set_results_aside(account: Option<Account>, tasks: &[(u32, Task)]) {
    let left = tasks.iter().filter_map(|(_, task)| match &task.phase {
        Phase::Ended(End { results: Some(dir), attempt: Some((attempt, _)), .. }) => {
            Some((dir.clone(), *attempt))
        }
        _ => None,
    });
    let left: Vec<_> = left.collect();
    let set_aside = |(dir, attempt): (PathBuf, u32)| {
        let entries = dir.read_dir()?.collect::<io::Result<Vec<_>>>()?;
        let aside = superseded_name(dir.clone(), attempt);
        // The folder itself may be the user's own, so it stays, and the new one is no more open than it.
        fs::DirBuilder::new().mode(dir.metadata()?.mode() & 0o777).create(&aside)?;
        entries.iter().try_for_each(|entry| fs::rename(entry.path(), aside.join(entry.file_name())))
    };
    let all = move || left.into_iter().for_each(|task| _ = set_aside(task));
    let _ = blocking(move || Account::act(account.as_ref(), all)).await;
}

async fn changed(agent: &Agent, id: JobRef, tasks: u64) -> Reply<Changed> {
    agent.durable().await?;
    Ok(Json(Changed {
        id: JobRef { task: id.task, ..agent.view(|site| describe::job_ref(site, id.number)) },
        tasks,
    }))
}
