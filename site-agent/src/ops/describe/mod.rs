//! Stored jobs and tasks as users see them, with what only the running site knows.

pub mod advice;
pub mod predictions;
pub mod reasons;

use api::{Counts, JobSummary, State};
use common::{Exit, JobNo, SiteId, WallTime};
use scheduler::{Job, Site, Task, TaskPhase, TaskStage};

use self::advice::WithAdvice;
use self::reasons::{Reason, delay_at_site, reason_for_end, reason_parked, reason_to_wait, suspension};
pub use crate::logging::{job_ref, site_name};
use crate::results::ResultsCollector;
use crate::store::{self, StoredJob};

/// A wall-clock time as the API shows it.
pub fn timestamp(wall: WallTime) -> jiff::Timestamp {
    i64::try_from(wall.0)
        .ok()
        .and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok())
        .unwrap_or(jiff::Timestamp::MAX)
}

/// Sums a job up. With `only`, it is as if the job had that task alone.
pub fn summary(
    site: &Site,
    StoredJob { job, progress }: &StoredJob,
    only: Option<&(u32, Task)>,
) -> JobSummary {
    let number = job.spec.number;
    let mut counts = Counts::default();
    if let Some((index, task)) = only {
        *tally(&mut counts, task_state(site, number, *index, task)) = 1;
    } else {
        counts = store::counts(progress);
        // Memory can be a commit ahead of the store, so the two may not add up.
        for stage in site.out_of_reach(number) {
            let count = tally(&mut counts, state(stage));
            if let Some(rest) = count.checked_sub(1) {
                *count = rest;
                counts.unreachable += 1;
            }
        }
        counts.suspended = site.suspended(number, None).min(counts.running);
        counts.running -= counts.suspended;
    }
    let (has_notes, displaced) = match only.map(|(_, task)| task.phase()) {
        None => (progress.has_notes, progress.displaced),
        Some(TaskPhase::Ended(end)) => (!end.notes.is_empty(), end.is_displaced().into()),
        Some(_) => (false, 0),
    };
    let reason = match progress.eviction.as_deref() {
        Some(&(at, cause)) if progress.ended.is_some() && only.is_none() => {
            Some(reasons::eviction(site, if job.is_array { "a task was" } else { "it was" }, at, cause))
        }
        _ => reason_for_job(site, job, &counts),
    };
    let (reason_code, reason) = reason.map(Reason::into_fields).unzip();
    JobSummary {
        id: job_ref(site, number),
        state: counts.state(),
        name: job.name.clone(),
        user: job.spec.user.name.clone(),
        queue: job.queue.as_deref().map(Into::into),
        cores: job.spec.requirements.resources.cores,
        array: job.is_array.then(|| job.tasks.to_string()),
        counts,
        submitted: timestamp(job.submitted),
        ended: progress.ended.map(timestamp),
        reason,
        reason_code,
        has_notes,
        displaced,
    }
}

/// Why some of a job's tasks wait or are suspended.
fn reason_for_job(site: &Site, job: &Job, counts: &Counts) -> Option<Reason> {
    let number = job.spec.number;
    if counts.pending > 0 {
        let reason = site
            .why_waiting(number)
            .map(|wait| reason_to_wait(site, job, &wait))
            .or_else(|| reason_parked(site, number, None));
        if reason.is_some() {
            return reason;
        }
    }
    if counts.suspended > 0 { suspension(site, number, None) } else { None }
}

/// Describes the task with this index.
pub fn task(site: &Site, collector: &ResultsCollector, job: &Job, index: u32, task: &Task) -> api::Task {
    let end = if let TaskPhase::Ended(end) = task.phase() { Some(end) } else { None };
    let at = site_of(task);
    let ran = end.filter(|end| end.started.is_some());
    let started = match *task.phase() {
        TaskPhase::Placed { started, .. } => started,
        TaskPhase::Undecided(ref failure) => failure.started,
        TaskPhase::Landing(ref landing) => landing.end.started,
        _ => end.and_then(|end| end.started),
    };
    let reason = match end {
        Some(end) => reason_for_end(site, job, index, end),
        None => delay_at_site(site, collector, task)
            .or_else(|| reason_parked(site, job.spec.number, Some(index)))
            .or_else(|| suspension(site, job.spec.number, Some(index))),
    };
    let (reason_code, reason) = reason.map(Reason::into_fields).unzip();
    api::Task {
        index,
        line: None,
        state: task_state(site, job.spec.number, index, task),
        site: at.map(|at| site_name(site, at)),
        exit_code: end.and_then(|end| match end.exit {
            Exit::Code(code) => Some(code),
            Exit::Signal(signal) => Some(signal.saturating_add(128)),
            _ => None,
        }),
        attempts: task.attempts.saturating_sub(task.unstarted),
        unstarted: task.unstarted,
        attempt: task.standing_attempt(),
        forwarded: at.is_some_and(|at| at != site.id()),
        started: started.map(timestamp),
        elapsed_seconds: ran.map(|end| end.usage.elapsed.as_secs_f64()),
        cpu_seconds: ran.map(|end| end.usage.cpu.as_secs_f64()),
        peak_memory_bytes: ran.map(|end| end.usage.peak_memory),
        results: end.and_then(|end| end.results.clone()),
        reason,
        reason_code,
        notes: match end {
            Some(end) => end.notes.iter().map(note).collect(),
            None => site.eviction_note(task).iter().map(note).collect(),
        },
    }
}

pub fn note(note: &common::Note) -> api::Note {
    api::Note { code: note.code().into(), message: note.with_advice(), loss: note.is_loss() }
}

/// The site that has the task, or at which it ended.
pub fn site_of(task: &Task) -> Option<SiteId> {
    match task.phase() {
        TaskPhase::Ended(end) => end.attempt.map(|(_, at)| at),
        TaskPhase::Landing(landing) => landing.end.attempt.map(|(_, at)| at),
        _ => task.awaited_sites().next(),
    }
}

/// A task's state, with what only the running site knows: whether it is suspended or out of reach.
pub fn task_state(site: &Site, job: JobNo, index: u32, task: &Task) -> State {
    match task.stage() {
        _ if site.is_out_of_reach(task) => State::Unreachable,
        TaskStage::Running if site.suspended(job, Some(index)) > 0 => State::Suspended,
        stage => state(stage),
    }
}

pub fn state(stage: TaskStage) -> State {
    match stage {
        TaskStage::Pending => State::Pending,
        TaskStage::Running => State::Running,
        TaskStage::Succeeded => State::Succeeded,
        TaskStage::Failed => State::Failed,
        TaskStage::Cancelled => State::Cancelled,
        TaskStage::Lost => State::Lost,
    }
}

fn tally(counts: &mut Counts, state: State) -> &mut u64 {
    match state {
        State::Pending => &mut counts.pending,
        State::Running => &mut counts.running,
        State::Succeeded => &mut counts.succeeded,
        State::Failed => &mut counts.failed,
        State::Cancelled => &mut counts.cancelled,
        State::Suspended => &mut counts.suspended,
        State::Unreachable => &mut counts.unreachable,
        State::Lost => &mut counts.lost,
    }
}
