//! Stored jobs and tasks as users see them, with what only the running site knows.

use api::{Counts, JobRef, JobSummary, State};
use common::{Exit, JobNo, SiteId, SiteName, Wall};
use scheduler::{Obstacle, Phase, Site, Stage, Task, Wait};

use crate::collect::Collector;
use crate::store::StoredJob;

/// Sites named in one reason.
const NAMED: usize = 6;

pub fn timestamp(wall: Wall) -> jiff::Timestamp {
    i64::try_from(wall.0)
        .ok()
        .and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok())
        .unwrap_or(jiff::Timestamp::MAX)
}

/// The roster remembers every site that a job has been to, unless the store has gone back in time.
pub fn name(site: &Site, id: SiteId) -> SiteName {
    site.roster().name(id).cloned().unwrap_or_else(|| id.to_string().parse().expect("hex digits make a name"))
}

pub fn job_ref(site: &Site, number: JobNo) -> JobRef {
    JobRef { site: Some(name(site, site.id())), number, task: None }
}

/// With `only`, as if the job had that task alone.
pub fn summary(site: &Site, StoredJob { job, progress }: &StoredJob, only: Option<&Task>) -> JobSummary {
    let number = job.spec.number;
    let mut counts = Counts::default();
    if let Some(task) = only {
        *tally(&mut counts, task_state(site, task)) = 1;
    } else {
        for stage in
            [Stage::Pending, Stage::Running, Stage::Succeeded, Stage::Failed, Stage::Cancelled, Stage::Lost]
        {
            *tally(&mut counts, state(stage)) = progress.count(stage);
        }
        // Memory can be a commit ahead of the store, so the two may not add up.
        for stage in site.out_of_reach(number) {
            let count = tally(&mut counts, state(stage));
            if let Some(rest) = count.checked_sub(1) {
                *count = rest;
                counts.unreachable += 1;
            }
        }
    }
    JobSummary {
        id: job_ref(site, number),
        state: counts.state(),
        name: job.name.clone(),
        user: job.spec.user.name.clone(),
        cores: job.spec.cores,
        array: job.is_array.then(|| job.tasks.to_string()),
        counts,
        submitted: timestamp(job.submitted),
        ended: progress.ended.map(timestamp),
        reason: site
            .why_waiting(number)
            .filter(|_| counts.pending > 0)
            .map(|wait| explain(site, number, job.spec.cores, wait)),
    }
}

pub fn task(site: &Site, collector: &Collector, index: u32, task: &Task) -> api::Task {
    let end = if let Phase::Ended(end) = &task.phase { Some(end) } else { None };
    let at = task.placing().map(|(at, _)| at).or_else(|| Some(end?.attempt?.1));
    let ran = end.filter(|end| end.started.is_some());
    let started = match task.phase {
        Phase::Placed { started, .. } => started,
        _ => end.and_then(|end| end.started),
    };
    api::Task {
        index,
        state: task_state(site, task),
        site: at.map(|at| name(site, at)),
        exit_code: end.and_then(|end| match end.exit {
            Exit::Code(code) => Some(code),
            Exit::Signal(signal) => Some(signal.saturating_add(128)),
            _ => None,
        }),
        attempts: task.attempts,
        forwarded: at.is_some_and(|at| at != site.id()),
        started: started.map(timestamp),
        elapsed_seconds: ran.map(|end| end.usage.elapsed.as_secs_f64()),
        cpu_seconds: ran.map(|end| end.usage.cpu.as_secs_f64()),
        peak_memory_bytes: ran.map(|end| end.usage.peak_memory),
        results: end.and_then(|end| end.results.clone()),
        reason: match end.map(|end| &end.exit) {
            Some(Exit::Signal(signal)) => Some(format!("signal {signal} ended it")),
            Some(Exit::NotStarted(cause)) => Some(format!("it could not start: {cause}")),
            Some(Exit::Lost(cause)) => Some(format!("{cause}; `gridlb retry` runs it again")),
            Some(Exit::Code(_) | Exit::Cancelled) => None,
            None => hitch(site, collector, task),
        },
    }
}

/// What holds up a task that has been given a site.
fn hitch(site: &Site, collector: &Collector, task: &Task) -> Option<String> {
    let (at, ticket) = task.placing()?;
    let at = name(site, at);
    if site.is_out_of_reach(task) {
        let then = if task.is_cancelling() { "is cancelled" } else { "carries on" };
        Some(format!(
            "{at} is out of reach; the task {then} if it returns, and `gridlb retry` starts another attempt"
        ))
    } else if let Some(cause) = collector.trouble(ticket) {
        Some(format!("it has ended, and bringing its files home has failed so far: {cause}"))
    } else {
        task.is_cancelling().then(|| "it is being cancelled".into())
    }
}

fn explain(site: &Site, number: JobNo, cores: u32, wait: Wait) -> String {
    let mut sites = match wait {
        Wait::Held => {
            return format!(
                "held: this site's store went back in time, so it may have run already; \
                 `gridlb retry {0}` runs it and `gridlb cancel {0}` drops it",
                job_ref(site, number)
            );
        }
        Wait::Starting => return "the agent is starting up: see `gridlb status` if this lasts".into(),
        Wait::Sites(sites) => sites,
    };
    // What the user can act on comes first.
    sites.sort_by_key(|(_, obstacle)| matches!(obstacle, Obstacle::Busy | Obstacle::TooSmall));
    let busy = sites.iter().any(|(_, obstacle)| *obstacle == Obstacle::Busy);
    let said = sites.into_iter().filter_map(|(at, obstacle)| {
        let what = match obstacle {
            Obstacle::Unfit(cause) => format!("cannot run it ({cause})"),
            Obstacle::Draining => "is draining".into(),
            Obstacle::Unreachable => "is out of reach".into(),
            Obstacle::TooSmall if !busy => format!("has fewer than {cores} cores"),
            Obstacle::TooSmall | Obstacle::Busy => return None,
        };
        Some(format!("{} {what}", name(site, at)))
    });
    let waiting = busy.then(|| format!("waiting for {cores} free core{}", if cores == 1 { "" } else { "s" }));
    waiting.into_iter().chain(said.take(NAMED)).collect::<Vec<_>>().join("; ")
}

fn task_state(site: &Site, task: &Task) -> State {
    if site.is_out_of_reach(task) { State::Unreachable } else { state(task.stage()) }
}

fn state(stage: Stage) -> State {
    match stage {
        Stage::Pending => State::Pending,
        Stage::Running => State::Running,
        Stage::Succeeded => State::Succeeded,
        Stage::Failed => State::Failed,
        Stage::Cancelled => State::Cancelled,
        Stage::Lost => State::Lost,
    }
}

fn tally(counts: &mut Counts, state: State) -> &mut u64 {
    match state {
        State::Pending => &mut counts.pending,
        State::Running => &mut counts.running,
        State::Succeeded => &mut counts.succeeded,
        State::Failed => &mut counts.failed,
        State::Cancelled => &mut counts.cancelled,
        State::Unreachable => &mut counts.unreachable,
        State::Lost => &mut counts.lost,
    }
}
