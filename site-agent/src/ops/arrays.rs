//! Reads over all of a job's tasks. They cost only as much as the tasks that something has happened to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use api::{JobRef, NoteCount, OUTPUTS_LIMIT, Outputs, OutputsQuery, SAMPLE_LIMIT, TaskOutput, TasksSummary};
use common::{JobNo, SiteId};
use scheduler::{Site, Task, TaskPhase};

use crate::agent::Agent;
use crate::ops::{Caller, RequestError, describe, invalid};
use crate::store::{Db, StoreError};

/// How many tasks are read from the store, and then visited under the scheduler's lock, at a time.
const ROWS_PER_READ: usize = 1_000;
/// A page ends early once it has this much output, since commits wait while it is read.
const PAGE_BYTES: usize = 1 << 20;

/// Sums up all of a job's tasks, with a sample of those in each state.
pub async fn overview(agent: &Arc<Agent>, caller: Caller, id: JobRef) -> Result<TasksSummary, RequestError> {
    if id.task.is_some() {
        return Err(invalid("an overview is of a whole job: leave out the task"));
    }
    let stored = caller.find(agent, &id).await?;
    let untouched = stored.progress.untouched_indices(&stored.job).take(SAMPLE_LIMIT);
    let mut sample: BTreeMap<_, _> =
        untouched.map(|index| (index, stored.progress.untouched_task())).collect();
    let (mut overview, mut sampled, mut sites) =
        (TasksSummary::default(), BTreeMap::new(), BTreeMap::<SiteId, u64>::new());
    for_each_touched_task(agent, id.number, |site, index, task| {
        if let Some(at) = describe::site_of(task) {
            *sites.entry(at).or_default() += 1;
        }
        if let TaskPhase::Ended(end) = task.phase() {
            let mut codes = BTreeSet::new();
            for note in end.notes.iter().filter(|note| codes.insert(note.code())) {
                match overview.notes.iter_mut().find(|known| known.note.code == note.code()) {
                    Some(known) => known.tasks += 1,
                    None => {
                        overview.notes.push(NoteCount { note: describe::note(note), first: index, tasks: 1 })
                    }
                }
            }
            overview.has_results |= end.results.is_some();
            overview.cpu_seconds += end.usage.cpu.as_secs_f64();
            let peak = end.started.map(|_| end.usage.peak_memory);
            overview.peak_memory_bytes = overview.peak_memory_bytes.max(peak);
        }
        let count = sampled.entry(describe::task_state(site, id.number, index, task)).or_insert(0);
        *count += 1;
        if *count <= SAMPLE_LIMIT {
            sample.insert(index, task.clone());
        }
    })
    .await?;
    Ok(agent.core.view(|site| {
        let shown = |(index, task)| describe::task(site, &agent.collector, &stored.job, index, &task);
        let sites = sites.into_iter().map(|(at, tasks)| (describe::site_name(site, at), tasks)).collect();
        TasksSummary { sample: sample.into_iter().map(shown).collect(), sites, ..overview }
    }))
}

/// A page of a job's tasks, with what they printed.
pub async fn outputs(
    agent: &Arc<Agent>,
    caller: Caller,
    id: JobRef,
    OutputsQuery { from, limit, touched }: OutputsQuery,
) -> Result<Outputs, RequestError> {
    let limit = limit.unwrap_or(OUTPUTS_LIMIT).clamp(1, OUTPUTS_LIMIT);
    let known = caller.find(agent, &id).await?;
    let (job, number, only) = (known.job.clone(), id.number, id.task);
    let read = agent.core.store.read(move |db| {
        let stored = db.job(number)?.unwrap_or(known);
        let mut tasks = match only {
            Some(index) => db.tasks(&stored, index, 1)?,
            None if touched => db.touched(number, from, limit + 1)?,
            None => db.tasks(&stored, from, limit + 1)?,
        };
        let (mut all, mut bytes) = (Vec::new(), 0);
        for (index, task) in tasks.iter().take(limit) {
            let both = printed(db, number, *index, task)?;
            bytes += both.as_ref().map_or(0, |both| both.stdout.len() + both.stderr.len());
            all.push(both);
            if bytes > PAGE_BYTES {
                break;
            }
        }
        let next = tasks.get(all.len()).map(|&(index, _)| index);
        tasks.truncate(all.len());
        Ok((all, tasks, next))
    });
    let (printed, tasks, next) = read.await?;
    Ok(agent.core.view(|site| {
        let shown =
            tasks.iter().map(|(index, task)| describe::task(site, &agent.collector, &job, *index, task));
        let tasks = shown.zip(printed).map(|(task, printed)| TaskOutput { task, printed }).collect();
        Outputs { id: describe::job_ref(site, number), is_array: job.is_array, tasks, next }
    }))
}

/// Calls `visit`, in order, for each task that has a row in the store.
pub async fn for_each_touched_task(
    agent: &Agent,
    job: JobNo,
    mut visit: impl FnMut(&Site, u32, &Task),
) -> Result<(), RequestError> {
    let mut next = Some(0);
    while let Some(from) = next {
        let tasks = agent.core.store.read(move |db| db.touched(job, from, ROWS_PER_READ)).await?;
        next = tasks.get(ROWS_PER_READ - 1).and_then(|(last, _)| last.checked_add(1));
        agent.core.view(|site| {
            for (index, task) in &tasks {
                visit(site, *index, task);
            }
        });
    }
    Ok(())
}

/// What an ended task printed, if it is text and short enough to be in the store.
fn printed(db: &Db, job: JobNo, index: u32, task: &Task) -> Result<Option<api::PrintedText>, StoreError> {
    if task.end().is_none() {
        return Ok(None);
    }
    let both = db.printed_inline(job, index, task.standing_attempt())?;
    Ok(both.and_then(|(stdout, stderr)| {
        Some(api::PrintedText {
            stdout: String::from_utf8(stdout).ok()?,
            stderr: String::from_utf8(stderr).ok()?,
        })
    }))
}
