//! Predicts what a waiting task would take at another site, and whether that beats waiting here.

use std::time::Duration;

use common::{JobNo, SiteForecast, SiteId, TaskSize, limits};
use policy::sharing::GUEST_GRACE;
use policy::{AllowedSites, MoveEstimate, QueueEntry, QueueProjection, StartForecast};

use super::transfer::{MIN_BYTES_TO_PROBE, PROBE_TIMEOUT, RETRY_INTERVAL};
use crate::jobs::{JobHistoryAtSite, LiveJob, ParkedTask};
use crate::outbox::When;
use crate::{Effect, Job, Site};

/// The least and the most time after which a move that was not worth making is weighed again.
const RECONSIDER_BOUNDS: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(3_600));

/// A cluster that starts a job within this time has idle cores.
const PROMPT_START_TIME: Duration = Duration::from_secs(10);
/// A shorter task is not worth a job in a cluster's scheduler.
const MIN_CLUSTER_RUN_TIME: Duration = Duration::from_millis(250);

/// Whether a job's waiting tasks should move to one site.
#[derive(Clone, Copy, Debug)]
pub(crate) enum MoveVerdict {
    /// This many of its tasks should end sooner there.
    Go(u64, MoveEstimate),
    Stay(MoveEstimate),
    /// It would reach its time limit there, and not here.
    TooSlow(MoveEstimate),
    /// It is too short to send to a cluster.
    TooBrief,
    /// The link is being measured.
    Unmeasured,
}

/// Weighs any number of moves against one forecast of the queue at home.
pub(crate) struct MoveEstimator<'a> {
    site: &'a Site,
    home: Option<QueueProjection<'a>>,
    follow_up: EstimateFollowUp,
}

/// What is left to do after estimating, which itself changes nothing: probes to send, and timers to set.
#[derive(Default)]
pub(crate) struct EstimateFollowUp {
    probes: Vec<SiteId>,
    declined: Vec<(JobNo, SiteId, MoveEstimate)>,
    again: Option<Duration>,
}

impl<'a> MoveEstimator<'a> {
    pub fn new(site: &'a Site) -> Self {
        Self { site, home: None, follow_up: EstimateFollowUp::default() }
    }

    /// The entry as it would be offered to `at`, unless it should not be.
    pub(crate) fn offer_for(
        &mut self,
        mut entry: QueueEntry,
        at: SiteId,
    ) -> Option<(QueueEntry, MoveEstimate)> {
        if !self.site.is_allowed_at(&entry, at) {
            return None;
        }
        let live = self.site.job_table.get(entry.job)?;
        if let Some(pause) = self.site.shortages.pause_left(self.site.now.time, at, entry.job) {
            self.look_again(pause);
            return None;
        }
        // The tasks that are about to get guests' cores stay at home.
        if entry.allowed_sites == AllowedSites::Anywhere
            && let Some(&promised) = self.site.runs.promised.get(&entry.job)
        {
            self.look_again(GUEST_GRACE);
            entry.tasks = entry.tasks.checked_sub(promised).filter(|&rest| rest > 0)?;
        }
        let verdict = if entry.allowed_sites == AllowedSites::OutsideCluster {
            self.verdict_on_parked(entry, at)
        } else {
            self.verdict(entry, at)
        };
        let again = match verdict? {
            MoveVerdict::Go(tasks, estimate) => {
                let (tasks, task_size) =
                    (tasks.min(limits::BATCH as u64), self.site.task_size_at(at, live, entry.task_size));
                return Some((QueueEntry { tasks, task_size, ..entry }, estimate));
            }
            verdict @ (MoveVerdict::Stay(estimate) | MoveVerdict::TooSlow(estimate)) => {
                self.follow_up.declined.push((entry.job, at, estimate));
                // A site that is too slow stays so, until a shorter run time is learned.
                if let MoveVerdict::Stay(_) = verdict { estimate.break_even() / 2 } else { RETRY_INTERVAL }
            }
            MoveVerdict::TooBrief => RETRY_INTERVAL,
            MoveVerdict::Unmeasured => PROBE_TIMEOUT,
        };
        self.look_again(again);
        None
    }

    pub fn verdict(&mut self, entry: QueueEntry, at: SiteId) -> Option<MoveVerdict> {
        let site = self.site;
        let live = site.job_table.get(entry.job)?;
        let mut estimate = site.estimate_move(at, &live.job, entry.task_size.expected);
        if !site.config.rule.strategy().must_gain_by_moving(site, &entry, &live.job) {
            return Some(MoveVerdict::Go(entry.tasks, estimate));
        }
        if self.awaits_probe(at, &live.job) {
            return Some(MoveVerdict::Unmeasured);
        }
        let home = self.home.get_or_insert_with(|| site.timeline()).of(entry.job);
        // The forecast knows nothing of quotas, which may keep the job from idle cores for any time.
        let home = home.map(|forecast| StartForecast {
            is_guess: forecast.is_guess || site.uses_sharing_policy(),
            ..forecast
        });
        let tasks = estimate.weigh(home, entry.tasks);
        Some(site.judge_move(entry, at, &live.job, tasks, estimate))
    }

    /// The verdict on tasks in a cluster's own queue. One that has waited long there is likely to wait as long
    /// again.
    fn verdict_on_parked(&mut self, entry: QueueEntry, at: SiteId) -> Option<MoveVerdict> {
        let (site, length) = (self.site, entry.task_size.expected);
        let job = &site.job_table.get(entry.job)?.job;
        let mut parked = site.recallable(entry.job, at).map(|(_, parked)| parked).peekable();
        let first = match parked.peek() {
            Some(&first) if !site.job_table.parked_tasks.is_bound_for(at) => first,
            _ => {
                self.look_again(PROMPT_START_TIME);
                return None;
            }
        };
        if at != site.me && self.awaits_probe(at, job) {
            return Some(MoveVerdict::Unmeasured);
        }
        let (cluster, mut estimate) = (site.forecast_at(first.site), site.estimate_move(at, job, length));
        estimate.runs = estimate
            .runs
            .zip(length)
            .map(|((_, there), length)| (cluster.run_time(length, site.config.speed), there));
        let wait = cluster.wait.max(site.now.time - first.since);
        let stay = StartForecast { ahead: 0, first: wait, last: wait, is_guess: true, is_partial: false };
        let tasks = estimate.weigh(Some(stay), parked.count() as u64);
        Some(site.judge_move(entry, at, job, tasks, estimate))
    }

    pub(crate) fn look_again(&mut self, after: Duration) {
        let after = after.clamp(RECONSIDER_BOUNDS.0, RECONSIDER_BOUNDS.1);
        self.follow_up.again = Some(self.follow_up.again.map_or(after, |sooner| sooner.min(after)));
    }

    pub(crate) fn follow_up(self) -> EstimateFollowUp {
        self.follow_up
    }

    /// Asks for a probe if one is due, and returns whether the job should wait for it. An old measurement serves
    /// meanwhile.
    fn awaits_probe(&mut self, at: SiteId, job: &Job) -> bool {
        let site = self.site;
        if !site.config.probe || site.bytes_for(at, job) < MIN_BYTES_TO_PROBE {
            return false;
        }
        let (now, route) = (site.now.time, site.peers.peek(at).map(|peer| &peer.route));
        let is_due = route.is_none_or(|route| route.is_probe_due(now));
        if is_due && !self.follow_up.probes.contains(&at) {
            self.follow_up.probes.push(at);
        }
        route.is_none_or(|route| route.bandwidth.is_none() && (is_due || route.is_probing(now)))
    }
}

impl Site {
    /// The job's parked tasks that could be had back now for `to`.
    pub(crate) fn recallable(&self, job: JobNo, to: SiteId) -> impl Iterator<Item = (u32, &ParkedTask)> {
        let is_queue = self.backend_at(to).has_own_queue;
        // A task changes clusters only once, or it could go from the back of one queue to the next for ever.
        let may_go = move |&ParkedTask { site, since, was_returned, .. }: &ParkedTask| {
            site != to
                && (site == self.me || self.out.is_greeted(site))
                && (!is_queue
                    || !was_returned
                        && self.now.time - since > PROMPT_START_TIME
                        && self.forecast_at(to).wait <= PROMPT_START_TIME)
        };
        self.job_table.parked_tasks.staying(job).filter(move |(_, parked)| may_go(parked)).take(limits::BATCH)
    }

    pub(crate) fn follow_up_on(&mut self, follow_up: EstimateFollowUp) {
        let now = self.now.time;
        for site in follow_up.probes {
            self.peers.get(site).route.note_probe(now);
            self.out.emit(Effect::Probe(site), When::Now);
        }
        for (job, site, estimate) in follow_up.declined {
            self.job_table.set_declined(job, site, estimate);
        }
        if let Some(after) = follow_up.again {
            self.room_requests.reconsider_at(now + after);
        }
    }

    /// The verdict on a move, given that `tasks` of the entry's would end sooner at `at`.
    fn judge_move(
        &self,
        entry: QueueEntry,
        at: SiteId,
        job: &Job,
        tasks: u64,
        estimate: MoveEstimate,
    ) -> MoveVerdict {
        let there = entry
            .task_size
            .expected
            .map(|length| self.config.speed.convert(length, self.forecast_at(at).speed));
        match job.spec.time_limit {
            Some(limit) if there > Some(limit) => MoveVerdict::TooSlow(estimate),
            _ if tasks == 0 => MoveVerdict::Stay(estimate),
            _ if there.is_some_and(|run| run < MIN_CLUSTER_RUN_TIME)
                && !self.backend_at(at).can_claim_ahead =>
            {
                MoveVerdict::TooBrief
            }
            _ => MoveVerdict::Go(tasks, estimate),
        }
    }

    pub(crate) fn forecast_at(&self, site: SiteId) -> SiteForecast {
        if site == self.me {
            return self.site_forecast(u32::MAX);
        }
        self.peers.peek(site).and_then(|peer| peer.route.site_forecast).unwrap_or_else(|| SiteForecast {
            speed: self.role.table().get(site).unwrap_or_default().load.speed,
            ..SiteForecast::default()
        })
    }

    /// Estimates a move, except for the wait at home, for a task that takes `length` here.
    pub(crate) fn estimate_move(&self, at: SiteId, job: &Job, length: Option<Duration>) -> MoveEstimate {
        let run = |site, length| self.forecast_at(site).run_time(length, self.config.speed);
        // Less than a millisecond is within what starting a task here takes.
        let trip = Duration::from_millis(self.peers.rtt(at).mean().as_millis() as u64);
        MoveEstimate {
            transfer: trip.saturating_add(self.transfer_time(at, job)),
            queue: self.forecast_at(at).wait,
            runs: length.map(|length| (run(self.me, length), run(at, length))),
            ..MoveEstimate::default()
        }
    }

    /// A task's size with its times converted to another site, where it also holds its cores while its inputs come.
    pub(crate) fn task_size_at(&self, at: SiteId, live: &LiveJob, task_size: TaskSize) -> TaskSize {
        let (speed, transfer_time) = (self.forecast_at(at).speed, self.transfer_time(at, &live.job));
        let there = |span| self.config.speed.convert(span, speed);
        TaskSize {
            // It may be a time limit, which a faster site does not shorten.
            estimate: task_size
                .estimate
                .map(|estimate| there(estimate).max(estimate).saturating_add(transfer_time)),
            // A site that fails every task is quick too, and must not be given batches.
            typical: match task_size.typical {
                Some(typical) if live.site_records.get(&at) == Some(&JobHistoryAtSite::Proven) => {
                    Some(there(typical))
                }
                _ => None,
            },
            expected: task_size.expected.map(|length| there(length).saturating_add(transfer_time)),
            ..task_size
        }
    }
}
