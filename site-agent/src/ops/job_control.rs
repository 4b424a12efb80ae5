//! Changes to jobs that exist: cancel, hold, reorder and prune.

use std::sync::Arc;
use std::time::Duration;

use api::{Adjustment, Change, ChangeResult, JobChangeResult, JobRef, Pruned};
use scheduler::Site;

use crate::agent::Agent;
use crate::ops::{Caller, RequestError, describe, invalid};

/// Makes one change to many jobs, with one write to disk. A refusal of one job does not stop the others.
pub async fn change_many(
    agent: &Arc<Agent>,
    caller: Caller,
    ids: Vec<JobRef>,
    change: Change,
) -> Result<Vec<ChangeResult>, RequestError> {
    let mut checked = Vec::new();
    for id in ids {
        checked.push(check(agent, caller, &id, change).await.map(|()| id));
    }
    let result = |checked| match checked {
        Ok(id) => ChangeResult::Changed(apply(agent, id, change)),
        Err(RequestError(problem)) => ChangeResult::Refused(problem),
    };
    let results = checked.into_iter().map(result).collect();
    agent.core.durable().await?;
    Ok(results)
}

/// Deletes ended jobs from the site's history.
pub async fn prune(
    agent: &Arc<Agent>,
    caller: Caller,
    older_than_seconds: u64,
) -> Result<Pruned, RequestError> {
    caller.require_owner()?;
    Ok(Pruned { jobs: agent.pruner.prune(Duration::from_secs(older_than_seconds)).await? })
}

/// Cancels or adjusts one job or task, and returns once that is on disk.
pub async fn change_one(
    agent: &Arc<Agent>,
    caller: Caller,
    id: JobRef,
    change: Change,
) -> Result<JobChangeResult, RequestError> {
    check(agent, caller, &id, change).await?;
    let changed = apply(agent, id, change);
    agent.core.durable().await?;
    Ok(changed)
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

fn apply(agent: &Arc<Agent>, id: JobRef, change: Change) -> JobChangeResult {
    agent.core.change(|site, now| {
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

/// The answer for a change that reached `tasks` tasks of `id`.
pub fn changed(site: &Site, id: JobRef, tasks: u64) -> JobChangeResult {
    JobChangeResult { id: JobRef { task: id.task, ..describe::job_ref(site, id.number) }, tasks }
}
