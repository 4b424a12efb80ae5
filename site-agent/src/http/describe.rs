//! Stored jobs and tasks as users see them, with what only the running site knows.

use std::time::Duration;

use api::{Counts, JobRef, JobSummary, State};
use common::message::Attempt;
use common::{Exit, JobNo, SiteId, SiteName, Ticket, Wall};
use scheduler::{End, Job, Obstacle, Phase, Site, Stage, Task, Wait};

use crate::collect::Collector;
use crate::slurm;
use crate::store::{self, StoredJob};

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
    JobSummary {
        id: job_ref(site, number),
        state: counts.state(),
        name: job.name.clone(),
        user: job.spec.user.name.clone(),
        queue: job.queue.as_deref().map(Into::into),
        cores: job.spec.kit.resources.cores,
        array: job.is_array.then(|| job.tasks.to_string()),
        counts,
        submitted: timestamp(job.submitted),
        ended: progress.ended.map(timestamp),
        reason: site
            .why_waiting(number)
            .filter(|_| counts.pending > 0)
            .map(|wait| reason_to_wait(site, job, &wait))
            .or_else(|| parked(site, number, None).filter(|_| counts.pending > 0))
            .or_else(|| suspension(site, number, None).filter(|_| counts.suspended > 0)),
    }
}

pub fn task(site: &Site, collector: &Collector, job: &Job, index: u32, task: &Task) -> api::Task {
    let end = if let Phase::Ended(end) = &task.phase { Some(end) } else { None };
    let at = site_of(task);
    let ran = end.filter(|end| end.started.is_some());
    let started = match task.phase {
        Phase::Placed { started, .. } => started,
        _ => end.and_then(|end| end.started),
    };
    api::Task {
        index,
        line: None,
        state: task_state(site, job.spec.number, index, task),
        site: at.map(|at| name(site, at)),
        exit_code: end.and_then(|end| match end.exit {
            Exit::Code(code) => Some(code),
            Exit::Signal(signal) => Some(signal.saturating_add(128)),
            _ => None,
        }),
        attempts: task.attempts.saturating_sub(task.unstarted),
        unstarted: task.unstarted,
        forwarded: at.is_some_and(|at| at != site.id()),
        started: started.map(timestamp),
        elapsed_seconds: ran.map(|end| end.usage.elapsed.as_secs_f64()),
        cpu_seconds: ran.map(|end| end.usage.cpu.as_secs_f64()),
        peak_memory_bytes: ran.map(|end| end.usage.peak_memory),
        results: end.and_then(|end| end.results.clone()),
        reason: end.map_or_else(
            || {
                hitch(site, collector, task)
                    .or_else(|| parked(site, job.spec.number, Some(index)))
                    .or_else(|| suspension(site, job.spec.number, Some(index)))
            },
            |end| reason_for_end(site, job, index, end),
        ),
    }
}

/// Where it is, or where it ended.
pub fn site_of(task: &Task) -> Option<SiteId> {
    match &task.phase {
        Phase::Ended(end) => end.attempt.map(|(_, at)| at),
        _ => task.placing().map(|(at, _)| at),
    }
}

/// What the state and the exit code do not say.
fn reason_for_end(site: &Site, job: &Job, index: u32, end: &End) -> Option<String> {
    Some(match &end.exit {
        _ if let (Some(line), Some((_, at))) = (&end.denied, end.attempt) => format!(
            "it ran in a sandbox, which may have hidden a path ({line}): send the files with --input and name them by relative paths, or ask the owner \
             of {} to start its agent with --share for that path, or with --trust {}",
            name(site, at),
            name(site, site.id()),
        ),
        Exit::Signal(signal) => format!("signal {signal} ended it"),
        Exit::OutOfTime if job.spec.time_limit.is_none() => {
            "it used up the time that Slurm gave it: ask for more with --time".into()
        }
        Exit::OutOfMemory if job.spec.kit.resources.memory == 0 => {
            "it used up the memory that Slurm gave it: ask for more with --memory".into()
        }
        Exit::OutOfTime => {
            let limit = api::duration::show(job.spec.time_limit.unwrap_or_default().as_secs_f64());
            format!("it reached its time limit of {limit}: raise --time")
        }
        Exit::OutOfMemory => {
            format!(
                "it passed its memory limit of {}: raise --memory",
                bytesize::ByteSize(job.spec.kit.resources.memory)
            )
        }
        Exit::Orphaned(parent) => {
            format!(
                "it was to run after {}, which did not succeed: retry that job, and then this one",
                job_ref(site, *parent)
            )
        }
        Exit::Preempted => "it was stopped for its memory or GPUs, which another queue had lent".into(),
        Exit::NotStarted(cause) => format!("it could not start: {cause}"),
        Exit::Lost(cause) => format!("{cause}; `gridlb retry` runs it again"),
        Exit::Code(code)
            if *code != 0
                && let (Some(style), Some((number, at))) = (&job.spec.slurm, end.attempt) =>
        {
            // Only its site knows the host's name for certain, and that is the site's by default.
            let (attempt, node) =
                (Attempt { ticket: Ticket(0), index, number, unstarted: 0 }, name(site, at));
            let files = slurm::Task { spec: &job.spec, style, attempt, node: node.as_str() }.redirect();
            format!("its errors are in {}", files.stderr.unwrap_or(files.stdout).display())
        }
        Exit::Code(_) | Exit::Cancelled | Exit::Returned => return None,
    })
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

fn parked(site: &Site, job: JobNo, only: Option<u32>) -> Option<String> {
    site.why_parked(job, only).map(|(at, why)| match only {
        Some(_) => why.into(),
        None => format!("waiting at {}: {why}", name(site, at)),
    })
}

fn suspension(site: &Site, job: JobNo, only: Option<u32>) -> Option<String> {
    let why = "its cores have gone to a reservation, or back to the queue that lent them; it goes on when some are free";
    (site.suspended(job, only) > 0).then(|| why.into())
}

pub fn reason_to_wait(site: &Site, job: &Job, wait: &Wait) -> String {
    let id = job_ref(site, job.spec.number);
    match wait {
        Wait::Held => format!(
            "held: this site's store went back in time, so it may have run already; \
             `gridlb retry {id}` runs it and `gridlb cancel {id}` drops it"
        ),
        Wait::Paused => format!("held: `gridlb release {id}` lets it start"),
        Wait::Parents(some, all) => {
            let names: Vec<_> = some.iter().map(|&parent| job_ref(site, parent).to_string()).collect();
            let more =
                if *all > some.len() { format!(" and {} more", all - some.len()) } else { String::new() };
            format!("waiting for {}{more} to succeed", names.join(", "))
        }
        Wait::Reserved(number, period) => match period.start - Wall::from(std::time::SystemTime::now()) {
            Duration::ZERO => format!(
                "waiting for the cores of reservation {}, or for its memory to be free there",
                job_ref(site, *number)
            ),
            wait => format!(
                "waiting for reservation {}, which begins in {}",
                job_ref(site, *number),
                api::duration::show(wait.as_secs_f64())
            ),
        },
        Wait::Inputs => "storing the inputs that its parents made".into(),
        Wait::Capped(most) => format!("it may run only {most} at once"),
        Wait::Starting => "the agent is starting up: see `gridlb status` if this lasts".into(),
        Wait::Sites(sites) => {
            let busy = sites.iter().any(|(_, obstacle)| *obstacle == Obstacle::Busy);
            // While some site is only busy, the ones that are too small for the job are no news.
            let telling = sites
                .iter()
                .filter(|(_, obstacle)| !(busy && matches!(obstacle, Obstacle::Busy | Obstacle::Lacks(_))));
            let said = telling
                .take(NAMED)
                .map(|(at, obstacle)| format!("{} {}", name(site, *at), in_the_way(obstacle)));
            let waiting = busy.then(|| format!("waiting for {} to be free", job.spec.kit.resources));
            waiting.into_iter().chain(said).collect::<Vec<_>>().join("; ")
        }
    }
}

/// What follows a site's name in a sentence.
pub fn in_the_way(obstacle: &Obstacle) -> String {
    match obstacle {
        Obstacle::Busy => "has no room for it now".into(),
        Obstacle::NoSooner(_) => "would not finish it sooner".into(),
        Obstacle::TooSlow(_) => "would not finish it within its --time".into(),
        Obstacle::TooBrief => "is a cluster, and the tasks are too short to be worth a Slurm job each".into(),
        Obstacle::Unmeasured => "may get it once the speed of the link is known".into(),
        Obstacle::Draining => "is draining".into(),
        Obstacle::Unreachable => "is out of reach".into(),
        Obstacle::Lacks(shortfall) => shortfall.clone(),
        Obstacle::Unfit(cause) => format!("cannot run it ({cause})"),
    }
}

pub fn task_state(site: &Site, job: JobNo, index: u32, task: &Task) -> State {
    match task.stage() {
        _ if site.is_out_of_reach(task) => State::Unreachable,
        Stage::Running if site.suspended(job, Some(index)) > 0 => State::Suspended,
        stage => state(stage),
    }
}

pub fn state(stage: Stage) -> State {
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
        State::Suspended => &mut counts.suspended,
        State::Unreachable => &mut counts.unreachable,
        State::Lost => &mut counts.lost,
    }
}
