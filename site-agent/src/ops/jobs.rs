//! Reading jobs that exist: list, show and wait.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use api::{CHANGES_LIMIT, JobPage, JobQuery, JobRef, JobSummary, JobsQuery, PAGE_LIMIT, SummaryResult};
use common::{JobNo, Program, WorkingDirectory};
use scheduler::Task;
use tokio::time::{Instant, timeout_at};

use crate::agent::Agent;
use crate::ops::{Caller, RequestError, describe, invalid};
use crate::store::{JobFilter, StoreError, StoredJob};

const DEFAULT_PAGE: usize = 50;
const ROWS_PER_READ: usize = 1_000;
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// A page of the jobs that were submitted here and that the caller may see, newest first.
pub async fn list(agent: &Arc<Agent>, caller: Caller, query: JobsQuery) -> Result<JobPage, RequestError> {
    let JobsQuery { before, limit, active, state, name, user } = query;
    let limit = limit.unwrap_or(DEFAULT_PAGE).clamp(1, PAGE_LIMIT);
    if state == Some(api::State::Unreachable) && agent.core.view(|site| site.silent_hosts().next().is_none())
    {
        return Ok(JobPage { jobs: Vec::new(), next: None });
    }
    let filter = JobFilter { uid: caller.sees_only(), active, state, name, user };
    let (mut jobs, mut rest) = (Vec::new(), Some(before.unwrap_or(u64::MAX)));
    while jobs.len() <= limit
        && let Some(before) = rest
    {
        let (filter, step) = (filter.clone(), (limit + 1).min(ROWS_PER_READ));
        let found;
        (found, rest) = agent.core.store.read(move |db| db.jobs(&filter, before, step)).await?;
        let found = found.iter().map(|job| agent.core.view(|site| describe::summary(site, job, None)));
        jobs.extend(found.filter(|job| state.is_none_or(|state| job.state == state)));
    }
    let next = (jobs.len() > limit).then(|| jobs[limit - 1].id.number.0);
    jobs.truncate(limit);
    Ok(JobPage { jobs, next })
}

/// A job, with a page of its tasks.
pub async fn show(
    agent: &Arc<Agent>,
    caller: Caller,
    id: JobRef,
    JobQuery { from, limit }: JobQuery,
) -> Result<api::Job, RequestError> {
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
        agent.core.store.read(move |db| db.lines(&job, from, wanted)).await?
    } else {
        Vec::new()
    };
    let mut lines = lines.into_iter();
    let describe = |(index, task): &(u32, Task)| api::Task {
        line: lines.next(),
        ..agent.core.view(|site| describe::task(site, &agent.collector, &stored.job, *index, task))
    };
    let size = spec.requirements.resources;
    Ok(api::Job {
        summary: agent.core.view(|site| describe::summary(site, &stored, only)),
        command: [program].into_iter().chain(spec.args.iter().cloned()).collect(),
        workdir: if let WorkingDirectory::InPlace { dir, .. } = &spec.place {
            Some(dir.clone())
        } else {
            None
        },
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
        reservation: spec.reservation.map(|number| agent.core.view(|site| describe::job_ref(site, number))),
        at_once: stored.job.at_once,
        slurm: stored.job.spec.slurm.clone(),
        after: agent
            .core
            .view(|site| stored.job.after.iter().map(|&parent| describe::job_ref(site, parent)).collect()),
        tasks: tasks.iter().map(describe).collect(),
        next,
    })
}

/// Returns once the job or task has ended, or the time is up.
pub async fn wait(
    agent: &Arc<Agent>,
    caller: Caller,
    id: JobRef,
    timeout_ms: Option<u64>,
) -> Result<JobSummary, RequestError> {
    let deadline = Instant::now() + timeout_ms.map_or(LONGEST_WAIT, Duration::from_millis).min(LONGEST_WAIT);
    let mut changes = agent.core.job_changes.watch(id.number);
    loop {
        let summary = summary(agent, caller, &id).await?;
        if summary.state.has_ended() || Instant::now() >= deadline {
            return Ok(summary);
        }
        // A busy array changes at every commit, and memory can say more cheaply that it has not ended.
        while timeout_at(deadline, changes.changed()).await.is_ok()
            && id.task.is_none()
            && agent.core.view(|site| site.is_unfinished(id.number))
        {}
    }
}

/// The state of many jobs or tasks, in the order of `ids`.
pub async fn summaries(
    agent: &Arc<Agent>,
    caller: Caller,
    ids: &[JobRef],
) -> Result<Vec<SummaryResult>, RequestError> {
    if ids.len() > CHANGES_LIMIT {
        return Err(invalid(format!("one call takes at most {CHANGES_LIMIT} ids: make several")));
    }
    // All at once, so that the reads share one gap between commits.
    let found = futures_util::future::join_all(ids.iter().map(|id| summary(agent, caller, id))).await;
    let result = |found| match found {
        Ok(summary) => SummaryResult::Found(Box::new(summary)),
        Err(RequestError(problem)) => SummaryResult::Refused(problem),
    };
    Ok(found.into_iter().map(result).collect())
}

async fn summary(agent: &Arc<Agent>, caller: Caller, id: &JobRef) -> Result<JobSummary, RequestError> {
    let (mut stored, mut tasks) = (caller.find(agent, id).await?, Vec::new());
    if let Some(index) = id.task {
        (stored, tasks) = read_tasks(agent, stored, index, 1).await?;
    }
    Ok(agent.core.view(|site| describe::summary(site, &stored, tasks.first())))
}

/// Reads up to `limit` tasks from the index `from`, and the job as of the same commit.
pub async fn read_tasks(
    agent: &Agent,
    known: StoredJob,
    from: u32,
    limit: usize,
) -> Result<(StoredJob, Vec<(u32, Task)>), RequestError> {
    let read = agent.core.store.read(move |db| {
        let stored = db.job(known.job.spec.number)?.unwrap_or(known);
        db.tasks(&stored, from, limit).map(|tasks| (stored, tasks))
    });
    Ok(read.await?)
}

/// The summaries of those of `jobs` that still exist and that the caller may see.
pub async fn visible_summaries(
    agent: &Agent,
    caller: Caller,
    jobs: BTreeSet<JobNo>,
) -> Result<Vec<JobSummary>, StoreError> {
    let uid = caller.sees_only();
    let read = agent.core.store.read(move |db| jobs.into_iter().map(|job| db.job_of(uid, job)).collect());
    let stored: Vec<_> = read.await?;
    Ok(stored
        .iter()
        .flatten()
        .map(|stored| agent.core.view(|site| describe::summary(site, stored, None)))
        .collect())
}
