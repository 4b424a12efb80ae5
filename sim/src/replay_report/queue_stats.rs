//! Sums up what each queue of a site got in a replay.

use std::collections::BTreeMap;
use std::time::Duration;

use policy::sharing::GUESTS;
use serde::Serialize;

use super::policy_stats::percent;
use super::{WaitStats, finished};
use crate::replay::{FinishedRun, GridModel, ReplaySchedule, SiteModel, TraceJob};

/// The statistics of one queue at one site.
#[derive(Debug, Serialize)]
pub struct QueueStats {
    pub name: String,
    pub quota_pct: u32,
    /// The waits of the queue's jobs, wherever they ran. For the guests' queue, only jobs that ran here count.
    #[serde(flatten)]
    pub waits: WaitStats,
    /// The queue's share of the core time that was used at this site.
    pub share_pct: f64,
    /// Its share while several of the site's own queues had jobs waiting, which is when quotas apply.
    pub contended_share_pct: Option<f64>,
    pub suspensions: u64,
}

/// The site where a job was submitted, the job, and its run.
type FinishedJob<'a> = (usize, &'a TraceJob, &'a FinishedRun);

/// A change in the number of one queue's waiting jobs, or of its cores in use.
struct QueueChange {
    at: Duration,
    queue: usize,
    waiting: i64,
    cores: i64,
}

/// What one queue has at the moment, and the core time that it has had so far.
#[derive(Clone, Copy, Default)]
struct QueueUsage {
    waiting: i64,
    cores: i64,
    core_seconds: f64,
    contended_core_seconds: f64,
}

impl QueueStats {
    /// Returns, for each site, the queues that had jobs, in order of name.
    pub(super) fn by_site(grid: &GridModel, schedule: &ReplaySchedule) -> Vec<Vec<Self>> {
        let mut jobs = vec![BTreeMap::<&str, Vec<FinishedJob>>::new(); grid.sites.len()];
        let has_queues = |site: usize| grid.sites[site].queues.is_configured;
        for ran @ (home, job, run) in finished(grid, schedule) {
            if has_queues(home)
                && let Some(queue) = grid.sites[home].queue_of(job.user)
            {
                jobs[home].entry(queue).or_default().push(ran);
            }
            if run.site != home && has_queues(run.site) {
                jobs[run.site].entry(GUESTS).or_default().push(ran);
            }
        }
        grid.sites.iter().zip(jobs).enumerate().map(|(at, (site, jobs))| Self::of(site, at, &jobs)).collect()
    }

    fn of(site: &SiteModel, at: usize, queues: &BTreeMap<&str, Vec<FinishedJob>>) -> Vec<Self> {
        let usages = usage_by_queue(at, queues);
        let all: f64 = usages.iter().map(|usage| usage.core_seconds).sum();
        let contended: f64 = usages.iter().map(|usage| usage.contended_core_seconds).sum();
        let stats = |((&name, jobs), usage): ((&&str, &Vec<FinishedJob>), QueueUsage)| {
            let here = jobs.iter().filter(|(.., run)| run.site == at);
            Some(Self {
                name: name.into(),
                quota_pct: site.queues.get(site.queues.group(Some(name), 0).queue).quota,
                waits: WaitStats::of(jobs.iter().copied())?,
                share_pct: percent(usage.core_seconds, all),
                contended_share_pct: (contended > 0.0)
                    .then(|| percent(usage.contended_core_seconds, contended)),
                suspensions: here.map(|(.., run)| run.pauses.len() as u64).sum(),
            })
        };
        queues.iter().zip(usages).filter_map(stats).collect()
    }
}

/// Goes through the site's time, adding up each queue's cores.
fn usage_by_queue(site: usize, queues: &BTreeMap<&str, Vec<FinishedJob>>) -> Vec<QueueUsage> {
    let mut steps = Vec::new();
    for (queue, jobs) in queues.values().enumerate() {
        let mut span = |from, to, waiting: i64, cores: i64| {
            steps.push(QueueChange { at: from, queue, waiting, cores });
            steps.push(QueueChange { at: to, queue, waiting: -waiting, cores: -cores });
        };
        for &(home, job, run) in jobs {
            if home == site {
                span(job.submit, run.start, 1, 0);
            }
            if home == site && run.site == site {
                for pause in &run.pauses {
                    span(pause.start, pause.end, 1, 0);
                }
            }
            if run.site == site {
                for stretch in run.stretches() {
                    span(stretch.start, stretch.end, 0, job.cores.into());
                }
            }
        }
    }
    steps.sort_unstable_by_key(|step| step.at);
    let (mut usages, mut since) = (vec![QueueUsage::default(); queues.len()], Duration::ZERO);
    for QueueChange { at, queue, waiting, cores } in steps {
        let is_contended = usages.iter().filter(|usage| usage.waiting > 0).count() > 1;
        for usage in &mut usages {
            let used = usage.cores as f64 * (at - since).as_secs_f64();
            usage.core_seconds += used;
            usage.contended_core_seconds += if is_contended { used } else { 0.0 };
        }
        usages[queue].waiting += waiting;
        usages[queue].cores += cores;
        since = at;
    }
    usages
}
