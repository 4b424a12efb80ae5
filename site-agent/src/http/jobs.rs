//! Routes about jobs that exist: list, show, wait, cancel and retry.

use std::time::Duration;

use api::{Changed, JobPage, JobQuery, JobRef, JobSummary, JobsQuery, PAGE_LIMIT, WaitQuery};
use axum::Json;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use common::{Place, Program};
use scheduler::Task;
use tokio::time::{Instant, timeout_at};

use super::caller::Caller;
use super::reply::{Failure, Reply};
use super::{Shared, describe};
use crate::agent::Agent;
use crate::store::StoredJob;

const DEFAULT_PAGE: usize = 50;
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

pub type Id = Result<Path<JobRef>, PathRejection>;
pub type Asked<T> = Result<Query<T>, QueryRejection>;

pub async fn list(State(server): Shared, caller: Caller, query: Asked<JobsQuery>) -> Reply<JobPage> {
    let (agent, Query(JobsQuery { before, limit, active })) = (&server.agent, query?);
    let limit = limit.unwrap_or(DEFAULT_PAGE).clamp(1, PAGE_LIMIT);
    let uid = (!caller.is_owner).then_some(caller.uid);
    let mut jobs =
        agent.store.read(move |db| db.jobs(before.unwrap_or(u64::MAX), limit + 1, active, uid)).await?;
    let next = (jobs.len() > limit).then(|| jobs[limit - 1].job.spec.number.0);
    jobs.truncate(limit);
    let jobs = jobs.iter().map(|job| agent.view(|site| describe::summary(site, job, None))).collect();
    Ok(Json(JobPage { jobs, next }))
}

pub async fn show(State(server): Shared, caller: Caller, id: Id, query: Asked<JobQuery>) -> Reply<api::Job> {
    let (agent, Path(id), Query(JobQuery { from, limit })) = (&server.agent, id?, query?);
    let limit = limit.unwrap_or(PAGE_LIMIT).clamp(1, PAGE_LIMIT);
    let (from, wanted) = id.task.map_or((from, limit + 1), |index| (index, 1));
    let (stored, mut tasks) = read_tasks(agent, caller.find(agent, &id).await?, from, wanted).await?;
    let next = tasks.get(limit).map(|&(index, _)| index);
    tasks.truncate(limit);
    let only = id.task.and(tasks.first()).map(|(_, task)| task);
    let spec = &stored.job.spec;
    let program = match &spec.program {
        Program::Path(path) => path.display().to_string(),
        Program::Script { name, .. } => name.clone(),
    };
    let describe =
        |(index, task): &(u32, Task)| agent.view(|site| describe::task(site, &agent.collector, *index, task));
    Ok(Json(api::Job {
        summary: agent.view(|site| describe::summary(site, &stored, only)),
        command: [program].into_iter().chain(spec.args.iter().cloned()).collect(),
        workdir: if let Place::InPlace { dir, .. } = &spec.place { Some(dir.clone()) } else { None },
        results: stored.job.results.clone(),
        estimate_seconds: stored.job.estimate.map(|estimate| estimate.as_secs_f64()),
        retries: stored.job.retries,
        tasks: tasks.iter().map(describe).collect(),
        next,
    }))
}

pub async fn wait(
    State(server): Shared,
    caller: Caller,
    id: Id,
    query: Asked<WaitQuery>,
) -> Reply<JobSummary> {
    let (agent, Path(id), Query(WaitQuery { timeout_ms })) = (&server.agent, id?, query?);
    let deadline = Instant::now() + timeout_ms.map_or(LONGEST_WAIT, Duration::from_millis).min(LONGEST_WAIT);
    let mut changes = agent.watch(id.number);
    loop {
        let mut stored = caller.find(agent, &id).await?;
        let mut tasks = Vec::new();
        if let Some(index) = id.task {
            (stored, tasks) = read_tasks(agent, stored, index, 1).await?;
        }
        let summary =
            agent.view(|site| describe::summary(site, &stored, tasks.first().map(|(_, task)| task)));
        if summary.state.has_ended() || Instant::now() >= deadline {
            return Ok(Json(summary));
        }
        // A busy array changes at every commit, and memory can say more cheaply that it has not ended.
        while timeout_at(deadline, changes.changed()).await.is_ok()
            && id.task.is_none()
            && agent.view(|site| site.is_unfinished(id.number))
        {}
    }
}

pub async fn cancel(State(server): Shared, caller: Caller, id: Id) -> Reply<Changed> {
    let (agent, Path(id)) = (&server.agent, id?);
    caller.find(agent, &id).await?;
    let tasks = agent.change(|site, now| site.cancel(now, id.number, id.task));
    changed(agent, id, tasks).await
}

pub async fn retry(State(server): Shared, caller: Caller, id: Id) -> Reply<Changed> {
    let (agent, Path(id)) = (&server.agent, id?);
    let (number, only) = (id.number, id.task);
    let _turn = server.retrying.lock().await;
    let tasks = loop {
        let unfinished = agent.view(|site| site.is_unfinished(number));
        agent.durable().await?;
        let StoredJob { job, progress } = caller.find(agent, &id).await?;
        let ended = agent.store.read(move |db| db.unsuccessful(number, only)).await?;
        // The token went when the job ended. Without it the job can still run at home.
        let _ = agent.write_proof(&job.spec).await;
        // If the job has ended meanwhile, what was read is out of date.
        let retried = agent.change(|site, now| {
            (site.is_unfinished(number) == unfinished).then(|| site.retry(now, (job, progress), ended, only))
        });
        if let Some(tasks) = retried {
            break tasks;
        }
    };
    changed(agent, id, tasks).await
}

async fn changed(agent: &Agent, id: JobRef, tasks: u64) -> Reply<Changed> {
    agent.durable().await?;
    Ok(Json(Changed {
        id: JobRef { task: id.task, ..agent.view(|site| describe::job_ref(site, id.number)) },
        tasks,
    }))
}

/// Tasks from the index `from`, and the job as of the same commit.
async fn read_tasks(
    agent: &Agent,
    known: StoredJob,
    from: u32,
    limit: usize,
) -> Result<(StoredJob, Vec<(u32, Task)>), Failure> {
    let read = agent.store.read(move |db| {
        let stored = db.job(known.job.spec.number)?.unwrap_or(known);
        db.tasks(&stored, from, limit).map(|tasks| (stored, tasks))
    });
    Ok(read.await?)
}
