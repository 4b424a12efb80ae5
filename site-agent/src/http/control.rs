//! Routes that change jobs which exist: cancel, hold, reorder and prune.

use std::sync::Arc;
use std::time::Duration;

use api::{Adjustment, Change, ChangeResult, Changed, Changes, JobRef, Prune, Pruned};
use axum::Json;
use axum::extract::State;
use scheduler::Site;

use super::body::JsonBody;
use super::caller::Caller;
use super::jobs::JobIdParam;
use super::reply::{JsonReply, RequestError, invalid};
use super::{ServerState, describe};
use crate::agent::Agent;

/// Stop a job or a task, whether it waits or runs
#[utoipa::path(
    post,
    path = "/jobs/{id}/cancel",
    params(("id" = api::JobRef, Path)),
    responses((status = OK, body = Changed)),
)]
pub async fn cancel(State(server): ServerState, caller: Caller, id: JobIdParam) -> JsonReply<Changed> {
    change_one(&server.agent, caller, id?.0, Change::Cancel).await
}

/// Hold or release a job, or change its priority
#[utoipa::path(
    patch,
    path = "/jobs/{id}",
    params(("id" = api::JobRef, Path)),
    request_body = Adjustment,
    responses((status = OK, body = Changed)),
)]
pub async fn adjust(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    JsonBody(adjustment): JsonBody<Adjustment>,
) -> JsonReply<Changed> {
    change_one(&server.agent, caller, id?.0, Change::Adjust(adjustment)).await
}

/// Cancel or adjust many jobs, with one write to disk
#[utoipa::path(
    post,
    path = "/changes",
    request_body = Changes,
    responses((status = OK, body = Vec<ChangeResult>)),
)]
pub async fn change_many(
    State(server): ServerState,
    caller: Caller,
    JsonBody(Changes { ids, change }): JsonBody<Changes>,
) -> JsonReply<Vec<ChangeResult>> {
    let agent = &server.agent;
    let mut checked = Vec::new();
    for id in ids {
        checked.push(check(agent, caller, &id, change).await.map(|()| id));
    }
    let result = |checked| match checked {
        Ok(id) => ChangeResult::Changed(apply(agent, id, change)),
        Err(RequestError(problem)) => ChangeResult::Refused(problem),
    };
    let results = checked.into_iter().map(result).collect();
    agent.durable().await?;
    Ok(Json(results))
}

/// Delete ended jobs from the site's history
#[utoipa::path(post, path = "/prune", request_body = Prune, responses((status = OK, body = Pruned)))]
pub async fn prune(
    State(server): ServerState,
    caller: Caller,
    JsonBody(Prune { older_than_seconds }): JsonBody<Prune>,
) -> JsonReply<Pruned> {
    caller.require_owner()?;
    Ok(Json(Pruned { jobs: server.agent.prune(Duration::from_secs(older_than_seconds)).await? }))
}

async fn change_one(agent: &Arc<Agent>, caller: Caller, id: JobRef, change: Change) -> JsonReply<Changed> {
    check(agent, caller, &id, change).await?;
    let changed = apply(agent, id, change);
    agent.durable().await?;
    Ok(Json(changed))
}

async fn check(agent: &Arc<Agent>, caller: Caller, id: &JobRef, change: Change) -> Result<(), RequestError> {
    if matches!(change, Change::Adjust(_)) && id.task.is_some() {
        let job = JobRef { task: None, ..id.clone() };
        return Err(invalid(format!("holds and priorities are for whole jobs: name {job}")));
    }
    caller.find(agent, id).await?;
    match change {
        Change::Adjust(Adjustment { priority: Some(priority), .. }) => caller.check_priority(priority),
        _ => Ok(()),
    }
}

fn apply(agent: &Arc<Agent>, id: JobRef, change: Change) -> Changed {
    agent.change(|site, now| {
        let tasks = match change {
            Change::Cancel => site.cancel(now, id.number, id.task),
            Change::Adjust(Adjustment { held, priority }) => {
                let reordered = priority.map(|priority| site.set_priority(now, id.number, priority));
                held.map(|held| site.set_held(now, id.number, held)).or(reordered).unwrap_or(0)
            }
        };
        changed(site, id, tasks)
    })
}

pub fn changed(site: &Site, id: JobRef, tasks: u64) -> Changed {
    Changed { id: JobRef { task: id.task, ..describe::job_ref(site, id.number) }, tasks }
}
