//! Routes about jobs that exist, which change nothing: list, show and wait.

use std::sync::Arc;
use std::time::Duration;

use api::{
    CHANGES_LIMIT, JobPage, JobQuery, JobRef, JobSummary, JobsQuery, PAGE_LIMIT, SummariesQuery,
    SummaryResult, WaitQuery,
};
use axum::Json;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use common::{Place, Program};
use scheduler::Task;
use tokio::time::{Instant, timeout_at};

use super::caller::Caller;
use super::reply::{JsonReply, RequestError, invalid};
use super::{ServerState, describe};
use crate::agent::Agent;
use crate::store::{Filter, StoredJob};

const DEFAULT_PAGE: usize = 50;
const ROWS_PER_READ: usize = 1_000;
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

pub type JobIdParam = Result<Path<JobRef>, PathRejection>;
pub type QueryParams<T> = Result<Query<T>, QueryRejection>;

/// List the jobs submitted at this site, newest first
#[utoipa::path(get, path = "/jobs", params(JobsQuery), responses((status = OK, body = JobPage)))]
pub async fn list_jobs(
    State(server): ServerState,
    caller: Caller,
    query: QueryParams<JobsQuery>,
) -> JsonReply<JobPage> {
    let (agent, Query(JobsQuery { before, limit, active, state, name, user })) = (&server.agent, query?);
    let limit = limit.unwrap_or(DEFAULT_PAGE).clamp(1, PAGE_LIMIT);
    if state == Some(api::State::Unreachable) && agent.view(|site| site.silent_hosts().next().is_none()) {
        return Ok(Json(JobPage { jobs: Vec::new(), next: None }));
    }
    let filter = Filter { uid: caller.sees_only(), active, state, name, user };
    let (mut jobs, mut rest) = (Vec::new(), Some(before.unwrap_or(u64::MAX)));
    while let Some(before) = rest.filter(|_| jobs.len() <= limit) {
        let (filter, step) = (filter.clone(), (limit + 1).min(ROWS_PER_READ));
        let found;
        (found, rest) = agent.store.read(move |db| db.jobs(&filter, before, step)).await?;
        let found = found.iter().map(|job| agent.view(|site| describe::summary(site, job, None)));
        jobs.extend(found.filter(|job| state.is_none_or(|state| job.state == state)));
    }
    let next = (jobs.len() > limit).then(|| jobs[limit - 1].id.number.0);
    jobs.truncate(limit);
    Ok(Json(JobPage { jobs, next }))
}

/// A job, with a page of its tasks
#[utoipa::path(
    get,
    path = "/jobs/{id}",
    params(("id" = api::JobRef, Path), JobQuery),
    responses((status = OK, body = api::Job)),
)]
pub async fn show_job(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<JobQuery>,
) -> JsonReply<api::Job> {
    let (agent, Path(id), Query(JobQuery { from, limit })) = (&server.agent, id?, query?);
    let limit = limit.unwrap_or(PAGE_LIMIT).clamp(1, PAGE_LIMIT);
    let (from, wanted) = id.task.map_or((from, limit + 1), |index| (index, 1));
    let (stored, mut tasks) = read_tasks(agent, caller.find(agent, &id).await?, from, wanted).await?;
    let next = tasks.get(limit).map(|&(index, _)| index);
    tasks.truncate(limit);
    let only = id.task.and(tasks.first());
    let spec = &stored.job.spec;
    let program = match &spec.program {
        Program::Path(path) => path.display().to_string(),
        Program::Script { name, .. } => name.clone(),
    };
    let job = stored.job.clone();
    let lines = if job.has_lines {
        agent.store.read(move |db| db.lines(&job, from, wanted)).await?
    } else {
        Vec::new()
    };
    let mut lines = lines.into_iter();
    let describe = |(index, task): &(u32, Task)| api::Task {
        line: lines.next(),
        ..agent.view(|site| describe::task(site, &agent.collector, &stored.job, *index, task))
    };
    let size = spec.requirements.resources;
    Ok(Json(api::Job {
        summary: agent.view(|site| describe::summary(site, &stored, only)),
        command: [program].into_iter().chain(spec.args.iter().cloned()).collect(),
        workdir: if let Place::InPlace { dir, .. } = &spec.place { Some(dir.clone()) } else { None },
        results: stored.job.results.clone(),
        estimate_seconds: stored.job.estimate.map(|estimate| estimate.as_secs_f64()),
        retries: stored.job.retries,
        memory_bytes: (size.memory > 0).then_some(size.memory),
        gpus: size.gpus,
        require: spec.requirements.labels.clone(),
        time_limit_seconds: spec.time_limit.map(|limit| limit.as_secs_f64()),
        priority: stored.progress.priority,
        deadline: stored.job.deadline.map(describe::timestamp),
        budget: stored.job.budget.map(common::Credits::amount),
        class: stored.progress.class,
        reservation: spec.reservation.map(|number| agent.view(|site| describe::job_ref(site, number))),
        at_once: stored.job.at_once,
        slurm: stored.job.spec.slurm.clone(),
        after: agent
            .view(|site| stored.job.after.iter().map(|&parent| describe::job_ref(site, parent)).collect()),
        tasks: tasks.iter().map(describe).collect(),
        next,
    }))
}

/// Wait until a job has ended
#[utoipa::path(
    get,
    path = "/jobs/{id}/wait",
    params(("id" = api::JobRef, Path), WaitQuery),
    responses((status = OK, body = JobSummary)),
)]
pub async fn wait(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
    query: QueryParams<WaitQuery>,
) -> JsonReply<JobSummary> {
    let (agent, Path(id), Query(WaitQuery { timeout_ms })) = (&server.agent, id?, query?);
    let deadline = Instant::now() + timeout_ms.map_or(LONGEST_WAIT, Duration::from_millis).min(LONGEST_WAIT);
    let mut changes = agent.watch(id.number);
    loop {
        let summary = summary(agent, caller, &id).await?;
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

/// The state of many jobs or tasks, in the order of their ids
#[utoipa::path(
    get,
    path = "/summaries",
    params(SummariesQuery),
    responses((status = OK, body = Vec<SummaryResult>)),
)]
pub async fn summaries(
    State(server): ServerState,
    caller: Caller,
    query: QueryParams<SummariesQuery>,
) -> JsonReply<Vec<SummaryResult>> {
    let ids = query?.ids.split(',').map(str::parse).collect::<Result<Vec<JobRef>, _>>().map_err(invalid)?;
    if ids.len() > CHANGES_LIMIT {
        return Err(invalid(format!("one call takes at most {CHANGES_LIMIT} ids: make several")));
    }
    // All at once, so that the reads share one gap between commits.
    let found = futures_util::future::join_all(ids.iter().map(|id| summary(&server.agent, caller, id))).await;
    let result = |found| match found {
        Ok(summary) => SummaryResult::Found(Box::new(summary)),
        Err(RequestError(problem)) => SummaryResult::Refused(problem),
    };
    Ok(Json(found.into_iter().map(result).collect()))
}

async fn summary(agent: &Arc<Agent>, caller: Caller, id: &JobRef) -> Result<JobSummary, RequestError> {
    let (mut stored, mut tasks) = (caller.find(agent, id).await?, Vec::new());
    if let Some(index) = id.task {
        (stored, tasks) = read_tasks(agent, stored, index, 1).await?;
    }
    Ok(agent.view(|site| describe::summary(site, &stored, tasks.first())))
}

/// Tasks from the index `from`, and the job as of the same commit.
pub async fn read_tasks(
    agent: &Agent,
    known: StoredJob,
    from: u32,
    limit: usize,
) -> Result<(StoredJob, Vec<(u32, Task)>), RequestError> {
    let read = agent.store.read(move |db| {
        let stored = db.job(known.job.spec.number)?.unwrap_or(known);
        db.tasks(&stored, from, limit).map(|tasks| (stored, tasks))
    });
    Ok(read.await?)
}
