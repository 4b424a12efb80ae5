//! Sums up one policy's schedule: waits, moves, messages and the use of each site.

use common::SiteName;
use serde::Serialize;

use super::{QueueStats, finished, policy_name};
use crate::replay::{FinishedRun, GridModel, ReplayPolicy, ReplaySchedule, TraceJob};

/// Shorter runs count as this many seconds, so that they do not swamp the mean slowdown.
const SLOWDOWN_BOUND: f64 = 10.0;

/// The statistics of a replay under one policy.
#[derive(Debug, Serialize)]
pub struct PolicyStats {
    pub policy: &'static str,
    /// The waits of all jobs, or `None` if no job ran.
    #[serde(flatten)]
    pub all: Option<WaitStats>,
    /// The waits of the jobs that need several cores, and at least a quarter of their home site.
    pub wide: Option<WaitStats>,
    pub moved: u64,
    pub moved_pct: f64,
    /// How many jobs were too large for every site open to them. They count in no other statistic.
    pub could_not_run: u64,
    pub reruns: u64,
    pub reports: u64,
    pub messages: u64,
    /// The time from the first submit to the last end.
    pub makespan_s: f64,
    pub sites: Vec<SiteStats>,
}

/// How long a set of jobs waited.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct WaitStats {
    pub jobs: u64,
    pub mean_wait_s: f64,
    pub p99_wait_s: f64,
    pub max_wait_s: f64,
    pub bounded_slowdown: f64,
}

/// The statistics of one site in a replay.
#[derive(Debug, Serialize)]
pub struct SiteStats {
    pub name: SiteName,
    /// The share of its core time over the makespan that went to runs that finished.
    pub use_pct: f64,
    /// The mean wait of the jobs that were submitted here, wherever they ran.
    pub mean_wait_s: Option<f64>,
    pub ran_here: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub queues: Vec<QueueStats>,
}

#[derive(Clone, Copy, Default)]
struct SiteTotals {
    core_seconds: f64,
    ran_here: u64,
    waited: f64,
    submitted: u64,
}

impl PolicyStats {
    pub fn new(grid: &GridModel, policy: ReplayPolicy, schedule: &ReplaySchedule) -> Self {
        let ran = || finished(grid, schedule);
        let mut sums = vec![SiteTotals::default(); grid.sites.len()];
        for (home, job, run) in ran() {
            sums[run.site].core_seconds += length(run) * f64::from(job.cores);
            sums[run.site].ran_here += 1;
            sums[home].waited += wait(job, run);
            sums[home].submitted += 1;
        }
        let first = ran().map(|(_, job, _)| job.submit).min().unwrap_or_default();
        let last = ran().map(|(.., run)| run.end).max().unwrap_or_default();
        let makespan_s = last.saturating_sub(first).as_secs_f64();
        let sites = grid.sites.iter().zip(sums).zip(QueueStats::by_site(grid, schedule)).map(
            |((site, sums), queues)| SiteStats {
                name: site.name.clone(),
                use_pct: percent(sums.core_seconds, f64::from(site.cores) * makespan_s),
                mean_wait_s: (sums.submitted > 0).then(|| sums.waited / sums.submitted as f64),
                ran_here: sums.ran_here,
                queues,
            },
        );
        let moved = ran().filter(|&(home, _, run)| run.site != home).count() as u64;
        Self {
            policy: policy_name(policy),
            all: WaitStats::of(ran()),
            wide: WaitStats::of(ran().filter(|&(home, job, _)| is_wide(job, grid.sites[home].cores))),
            moved,
            moved_pct: percent(moved as f64, ran().count() as f64),
            could_not_run: schedule.runs.iter().flatten().filter(|run| run.is_none()).count() as u64,
            reruns: schedule.reruns,
            reports: schedule.reports,
            messages: schedule.messages,
            makespan_s,
            sites: sites.collect(),
        }
    }
}

impl WaitStats {
    pub(super) fn of<'a>(ran: impl Iterator<Item = (usize, &'a TraceJob, &'a FinishedRun)>) -> Option<Self> {
        let (mut waits, mut slowdown) = (Vec::new(), 0.0);
        for (_, job, run) in ran {
            let (wait, length) = (wait(job, run), length(run));
            waits.push(wait);
            slowdown += ((wait + length) / length.max(SLOWDOWN_BOUND)).max(1.0);
        }
        waits.sort_unstable_by(f64::total_cmp);
        let (count, &longest) = (waits.len(), waits.last()?);
        Some(Self {
            jobs: count as u64,
            mean_wait_s: waits.iter().sum::<f64>() / count as f64,
            p99_wait_s: waits[(count * 99).div_ceil(100) - 1],
            max_wait_s: longest,
            bounded_slowdown: slowdown / count as f64,
        })
    }
}

/// How many seconds a job waited, including the time that it spent suspended.
pub(super) fn wait(job: &TraceJob, run: &FinishedRun) -> f64 {
    (run.start.saturating_sub(job.submit) + run.paused()).as_secs_f64()
}

fn length(run: &FinishedRun) -> f64 {
    run.length().as_secs_f64()
}

fn is_wide(job: &TraceJob, home_cores: u32) -> bool {
    job.cores > 1 && job.cores >= home_cores.div_ceil(4)
}

pub(super) fn percent(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { 100.0 * part / whole } else { 0.0 }
}
