//! Why a job or a task is in its state, as a phrase for people and a code for programs.
//!
//! `docs/reference/reason-codes.md` lists the codes, and a test keeps it complete.

use std::time::Duration;

use common::cause::EvictionCause;
use common::message::Attempt;
use common::{Exit, JobNo, SiteId, Ticket, WallTime};
use scheduler::{Job, ReservationRefusal, Site, SiteObstacle, Task, TaskEnd, TaskPhase, WaitReason};

use crate::logging::describe_suspension_cause;
use crate::ops::describe::advice::WithAdvice;
use crate::ops::describe::{job_ref, site_name};
use crate::results::ResultsCollector;

/// The most sites that one reason names.
const MAX_SITES_NAMED: usize = 6;

/// A reason, in both of the forms that the API gives.
pub struct Reason {
    pub code: &'static str,
    pub text: String,
}

impl Reason {
    /// The API's fields `reason_code` and `reason`.
    pub fn into_fields(self) -> (String, String) {
        (self.code.into(), self.text)
    }
}

/// Why a task ended, where its state and exit code do not say.
pub fn reason_for_end(site: &Site, job: &Job, index: u32, end: &TaskEnd) -> Option<Reason> {
    let text = describe_end(site, job, index, end)?;
    Some(Reason { code: end_code(end), text })
}

fn end_code(end: &TaskEnd) -> &'static str {
    match &end.exit {
        Exit::Evicted(cause) => cause.code(),
        _ if end.denied.is_some() && end.attempt.is_some() => "sandbox-denied",
        Exit::Signal(_) => "signal",
        Exit::OutOfTime => "out-of-time",
        Exit::OutOfMemory => "out-of-memory",
        Exit::DependencyFailed(_) => "parent-failed",
        Exit::Incomplete => "incomplete",
        Exit::Preempted => "preempted",
        Exit::NotStarted(failure) => failure.code(),
        Exit::Lost(cause) => cause.code(),
        Exit::Code(_) => "exit-code",
        Exit::Cancelled | Exit::Returned => "cancelled",
    }
}

fn describe_end(site: &Site, job: &Job, index: u32, end: &TaskEnd) -> Option<String> {
    Some(match &end.exit {
        Exit::Evicted(cause) => eviction(site, "it was", end.attempt?.1, *cause).text,
        _ if let (Some(line), Some((_, at))) = (&end.denied, end.attempt) => format!(
            "it ran in a sandbox, which may have hidden a path ({line}): {}send the files with --input and name them by relative paths, or ask the owner \
             of {} to start its agent with --share for that path, or with --trust {}",
            if line.contains("/tmp/") { "have the job put temporary files in $TMPDIR, or " } else { "" },
            site_name(site, at),
            site_name(site, site.id()),
        ),
        Exit::Signal(signal) => format!("signal {signal} ended it"),
        Exit::OutOfTime if job.spec.time_limit.is_none() => {
            "it used up the time that Slurm gave it: ask for more with --time".into()
        }
        Exit::OutOfMemory if job.spec.requirements.resources.memory == 0 => {
            "it used up the memory that Slurm gave it: ask for more with --memory".into()
        }
        Exit::OutOfTime => {
            let limit = api::duration::show(job.spec.time_limit.unwrap_or_default().as_secs_f64());
            format!("it reached its time limit of {limit}: raise --time, and submit it again")
        }
        Exit::OutOfMemory => {
            format!(
                "it passed its memory limit of {}: raise --memory, and submit it again",
                bytesize::ByteSize(job.spec.requirements.resources.memory)
            )
        }
        Exit::DependencyFailed(parent) => {
            format!(
                "it was to run after {}, which did not succeed: retry that job, and then this one",
                job_ref(site, *parent)
            )
        }
        Exit::Incomplete => "its command exited with 0, but its result is not whole".into(),
        Exit::Preempted => "it was stopped for its memory or GPUs, which another queue had lent".into(),
        Exit::NotStarted(cause) => format!("it could not start: {}", cause.with_advice()),
        Exit::Lost(cause) => format!("{}; `gridlb retry` runs it again", cause.with_advice()),
        Exit::Code(code)
            if *code != 0
                && let (Some(style), Some((number, at))) = (&job.spec.slurm, end.attempt) =>
        {
            // Only its site knows the host's name for certain, and that is the site's by default.
            let (attempt, node) =
                (Attempt { ticket: Ticket(0), index, number, unstarted: 0 }, site_name(site, at));
            let files =
                runner::slurm::SlurmScriptTask { spec: &job.spec, style, attempt, node: node.as_str() }
                    .redirect();
            format!("its errors are in {}", files.stderr.unwrap_or(files.stdout).display())
        }
        Exit::Code(_) | Exit::Cancelled | Exit::Returned => return None,
    })
}

/// Says that a task was evicted from the site `at`. `opening` has the words before "evicted".
pub fn eviction(site: &Site, opening: &str, at: SiteId, cause: EvictionCause) -> Reason {
    let text = format!("{opening} evicted from {}, because {}", site_name(site, at), cause.with_advice());
    Reason { code: cause.code(), text }
}

/// What holds up a task that has been given a site.
pub fn delay_at_site(site: &Site, collector: &ResultsCollector, task: &Task) -> Option<Reason> {
    if let TaskPhase::Undecided(_) = *task.phase() {
        let at = site_name(site, task.awaited_sites().next()?);
        let text = format!(
            "its latest attempt did not succeed, but an earlier one at {at} still may; `gridlb cancel` stops the wait"
        );
        return Some(Reason { code: "earlier-attempt-open", text });
    }
    let (at, ticket) = task.placement()?;
    let at = site_name(site, at);
    if site.is_out_of_reach(task) {
        let then = if task.is_cancelling() { "is cancelled" } else { "carries on" };
        let text = format!(
            "{at} is out of reach; the task {then} if it returns, and `gridlb retry` starts another attempt"
        );
        Some(Reason { code: "site-unreachable", text })
    } else if let Some(cause) = collector.last_error(ticket) {
        let text = format!("it has ended, and bringing its files home has failed so far: {cause}");
        Some(Reason { code: "results-delayed", text })
    } else {
        task.is_cancelling().then(|| Reason { code: "cancelling", text: "it is being cancelled".into() })
    }
}

/// Why a job, or its task `only`, waits at the site that has taken it.
pub fn reason_parked(site: &Site, job: JobNo, only: Option<u32>) -> Option<Reason> {
    let (at, delay) = site.why_parked(job, only)?;
    let text = match only {
        Some(_) => delay.with_advice(),
        None => format!("waiting at {}: {}", site_name(site, at), delay.with_advice()),
    };
    Some(Reason { code: delay.code(), text })
}

/// Why a job, or its task `only`, is suspended.
pub fn suspension(site: &Site, job: JobNo, only: Option<u32>) -> Option<Reason> {
    let cause = describe_suspension_cause(site, site.suspensions(job, only).next()?);
    let text = format!("its cores have gone {cause}; it goes on when some are free");
    Some(Reason { code: "suspended", text })
}

/// Why a job has tasks that no site has taken.
pub fn reason_to_wait(site: &Site, job: &Job, wait: &WaitReason) -> Reason {
    Reason { code: wait_code(wait), text: describe_wait(site, job, wait) }
}

fn wait_code(wait: &WaitReason) -> &'static str {
    match wait {
        WaitReason::Quarantined => "held-after-rollback",
        WaitReason::Held => "held",
        WaitReason::Parents(..) => "waiting-for-parents",
        WaitReason::Reserved(..) => "waiting-for-reservation",
        WaitReason::Inputs => "storing-inputs",
        WaitReason::Capped(_) => "at-once-limit",
        WaitReason::Starting => "agent-starting",
        WaitReason::Sites(sites) => {
            // The job can start soonest at the site whose obstacle is most likely to pass.
            let rank = |obstacle: &&SiteObstacle| match obstacle {
                SiteObstacle::Busy => 0,
                SiteObstacle::Lacks(_) | SiteObstacle::Unfit(_) => 2,
                _ => 1,
            };
            sites.iter().map(|(_, obstacle)| obstacle).min_by_key(rank).map_or("no-site", obstacle_code)
        }
    }
}

fn describe_wait(site: &Site, job: &Job, wait: &WaitReason) -> String {
    let id = job_ref(site, job.spec.number);
    match wait {
        WaitReason::Quarantined => format!(
            "held: this site's store went back in time, so it may have run already; \
             `gridlb retry {id}` runs it and `gridlb cancel {id}` drops it"
        ),
        WaitReason::Held => format!("held: `gridlb release {id}` lets it start"),
        WaitReason::Parents(some, all) => {
            let names: Vec<_> = some.iter().map(|&parent| job_ref(site, parent).to_string()).collect();
            let more =
                if *all > some.len() { format!(" and {} more", all - some.len()) } else { String::new() };
            format!("waiting for {}{more} to succeed", names.join(", "))
        }
        WaitReason::Reserved(number, period) => {
            match period.start - WallTime::from(std::time::SystemTime::now()) {
                Duration::ZERO
                    if site
                        .reservation(*number)
                        .is_some_and(|row| row.sites.iter().any(|&at| at != site.id())) =>
                {
                    format!(
                        "waiting for the cores of reservation {}, or for its memory to be free there; at another site, \
                 that site's own tasks may have to end first",
                        job_ref(site, *number)
                    )
                }
                Duration::ZERO => format!(
                    "waiting for the cores of reservation {}, or for its memory to be free there",
                    job_ref(site, *number)
                ),
                wait => format!(
                    "waiting for reservation {}, which begins in {}",
                    job_ref(site, *number),
                    api::duration::show(wait.as_secs_f64())
                ),
            }
        }
        WaitReason::Inputs => {
            "storing the inputs that its parents made: see `gridlb status` if this lasts".into()
        }
        WaitReason::Capped(most) => format!("it may run only {most} at once"),
        WaitReason::Starting => "the agent is starting up: see `gridlb status` if this lasts".into(),
        WaitReason::Sites(sites) => {
            let busy = sites.iter().any(|(_, obstacle)| *obstacle == SiteObstacle::Busy);
            // While some site is only busy, the ones that are too small for the job are no news.
            let telling = sites.iter().filter(|(_, obstacle)| {
                !(busy && matches!(obstacle, SiteObstacle::Busy | SiteObstacle::Lacks(_)))
            });
            let said = telling
                .take(MAX_SITES_NAMED)
                .map(|(at, obstacle)| format!("{} {}", site_name(site, *at), describe_obstacle(obstacle)));
            let waiting = busy.then(|| format!("waiting for {} to be free", job.spec.requirements.resources));
            waiting.into_iter().chain(said).collect::<Vec<_>>().join("; ")
        }
    }
}

/// Why a site does not take a job, worded to follow the site's name.
pub fn describe_obstacle(obstacle: &SiteObstacle) -> String {
    match obstacle {
        SiteObstacle::Busy => "has no room for it now".into(),
        SiteObstacle::NoSooner(_) => "would not finish it sooner".into(),
        SiteObstacle::TooSlow(_) => "would not finish it within its --time".into(),
        SiteObstacle::TooBrief => {
            "is a cluster, and the tasks are too short to be worth a Slurm job each".into()
        }
        SiteObstacle::Unmeasured => "may get it once the speed of the link is known".into(),
        SiteObstacle::Draining => "is draining".into(),
        SiteObstacle::Unreachable => "is out of reach".into(),
        SiteObstacle::Lacks(shortfall) => shortfall.to_string(),
        SiteObstacle::Short(cause) => format!("cannot start it now ({})", cause.with_advice()),
        SiteObstacle::Unfit(cause) => format!("cannot run it ({})", cause.with_advice()),
    }
}

/// The name by which programs know what keeps a job from a site.
pub fn obstacle_code(obstacle: &SiteObstacle) -> &'static str {
    match obstacle {
        SiteObstacle::Busy => "site-busy",
        SiteObstacle::NoSooner(_) => "no-sooner-there",
        SiteObstacle::TooSlow(_) => "too-slow-there",
        SiteObstacle::TooBrief => "too-short-for-cluster",
        SiteObstacle::Unmeasured => "link-unmeasured",
        SiteObstacle::Draining => "site-draining",
        SiteObstacle::Unreachable => "site-unreachable",
        SiteObstacle::Lacks(shortfall) => shortfall.code(),
        SiteObstacle::Short(delay) => delay.code(),
        SiteObstacle::Unfit(failure) => failure.code(),
    }
}

/// The name by which programs know why a reservation was withdrawn.
pub fn refusal_code(refusal: &ReservationRefusal) -> &'static str {
    match refusal {
        ReservationRefusal::NoRoom(_) => "cores-taken",
        ReservationRefusal::Unable(_, cause) | ReservationRefusal::Unheld(_, cause) => cause.code(),
        ReservationRefusal::Silent(_) => "site-unreachable",
        ReservationRefusal::Interrupted => "agent-stopped",
        ReservationRefusal::Cancelled => "cancelled",
    }
}
