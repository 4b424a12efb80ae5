//! Predicts what a waiting task would take at another site, and whether that beats waiting here.

use std::collections::VecDeque;
use std::time::Duration;

use common::{Digest, JobNo, SiteForecast, SiteId, TaskSize, Time, limits};
use policy::{AllowedSites, MoveEstimate, QueueEntry, QueueProjection, StartForecast};

use crate::handoff::PROMPT;
use crate::jobs::{LiveJob, Repute};
use crate::{Effect, Job, Site};

/// Bytes a second, for a link that has not been measured: 100 Mbit/s.
const ASSUMED: u64 = 12_500_000;
/// Smaller inputs cost less to send than a probe does.
const WORTH_A_PROBE: u64 = 128 << 10;
/// How long a task waits for a probe's result, and how long that then counts as fresh.
const PROBING: Duration = Duration::from_secs(10);
const FRESH: Duration = Duration::from_secs(3_600);
/// After a probe that came to nothing.
const RETRY: Duration = Duration::from_secs(90);
/// How many sets of inputs a site is taken to keep, and for how long after a task has started on one.
const STOCKED: usize = 8;
const KEPT: Duration = Duration::from_secs(600);
/// Bounds on the time after which a move that did not pay is weighed again.
const AGAIN: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(3_600));

/// A shorter task is not worth a job of a cluster's scheduler.
const BRIEF: Duration = Duration::from_millis(250);

/// What is known of the way to another site, and of how a task would fare there.
#[derive(Debug, Default)]
pub(crate) struct Route {
    /// From its last word of room.
    pub site_forecast: Option<SiteForecast>,
    /// Bytes a second, and when that was measured.
    pub bandwidth: Option<(u64, Time)>,
    probed: Option<Time>,
    stocked: VecDeque<(Digest, Time)>,
}

impl Route {
    pub fn stock(&mut self, now: Time, inputs: Digest) {
        self.stocked.retain(|&(held, _)| held != inputs);
        self.stocked.truncate(STOCKED - 1);
        self.stocked.push_front((inputs, now));
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Verdict {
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
pub(crate) struct Scales<'a> {
    site: &'a Site,
    home: Option<QueueProjection<'a>>,
    notes: Notes,
}

/// What is left to do after weighing, which itself changes nothing.
#[derive(Default)]
pub(crate) struct Notes {
    probes: Vec<SiteId>,
    declined: Vec<(JobNo, SiteId, MoveEstimate)>,
    again: Option<Duration>,
}

impl<'a> Scales<'a> {
    pub fn new(site: &'a Site) -> Self {
        Self { site, home: None, notes: Notes::default() }
    }

    /// The entry as it would be offered to `at`, unless it should not be.
    pub(crate) fn terms(&mut self, entry: QueueEntry, at: SiteId) -> Option<(QueueEntry, MoveEstimate)> {
        let live = self.site.ledger.get(entry.job).filter(|_| self.site.is_welcome(&entry, at))?;
        if let Some(pause) = self.site.asking.shortages.pause_left(self.site.now.time, at, entry.job) {
            self.look_again(pause);
            return None;
        }
        let verdict = if entry.allowed_sites == AllowedSites::Away {
            self.verdict_on_parked(entry, at)
        } else {
            self.verdict(entry, at)
        };
        let again = match verdict? {
            Verdict::Go(tasks, figures) => {
                let (tasks, task_size) =
                    (tasks.min(limits::BATCH as u64), self.site.shape_at(at, live, entry.task_size));
                return Some((QueueEntry { tasks, task_size, ..entry }, figures));
            }
            verdict @ (Verdict::Stay(figures) | Verdict::TooSlow(figures)) => {
                self.notes.declined.push((entry.job, at, figures));
                // Only a lesson can make a site fast enough.
                if let Verdict::Stay(_) = verdict { figures.break_even() / 2 } else { RETRY }
            }
            Verdict::TooBrief => RETRY,
            Verdict::Unmeasured => PROBING,
        };
        self.look_again(again);
        None
    }

    pub fn verdict(&mut self, entry: QueueEntry, at: SiteId) -> Option<Verdict> {
        let site = self.site;
        let live = site.ledger.get(entry.job)?;
        let mut figures = site.figures(at, &live.job, entry.task_size.expected);
        let has_choice = entry.allowed_sites == AllowedSites::Anywhere
            && site.open_capacity().covers(&live.job.spec.requirements);
        if !site.config.rule.weighs_moves() || !has_choice {
            return Some(Verdict::Go(entry.tasks, figures));
        }
        if self.awaits_probe(at, &live.job) {
            return Some(Verdict::Unmeasured);
        }
        let home = self.home.get_or_insert_with(|| site.timeline()).of(entry.job);
        // The forecast knows nothing of quotas, which may keep the job from idle cores for any time.
        let home = home
            .map(|forecast| StartForecast { is_guess: forecast.is_guess || site.is_shared(), ..forecast });
        let tasks = figures.weigh(home, entry.tasks);
        Some(site.judge_move(entry, at, &live.job, tasks, figures))
    }

    /// For tasks in a cluster's own queue. One that has waited long there is likely to wait as long again.
    fn verdict_on_parked(&mut self, entry: QueueEntry, at: SiteId) -> Option<Verdict> {
        let (site, length) = (self.site, entry.task_size.expected);
        let job = &site.ledger.get(entry.job)?.job;
        let mut parked = site.recallable(entry.job, at).map(|(_, parked)| parked).peekable();
        let Some(&first) = parked.peek().filter(|_| !site.ledger.parking.is_bound_for(at)) else {
            self.look_again(PROMPT);
            return None;
        };
        if at != site.me && self.awaits_probe(at, job) {
            return Some(Verdict::Unmeasured);
        }
        let (cluster, mut figures) = (site.outlook_at(first.site), site.figures(at, job, length));
        figures.runs = figures
            .runs
            .zip(length)
            .map(|((_, there), length)| (cluster.run_time(length, site.config.speed), there));
        let wait = cluster.wait.max(site.now.time - first.since);
        let stay = StartForecast { ahead: 0, first: wait, last: wait, is_guess: true, is_partial: false };
        let tasks = figures.weigh(Some(stay), parked.count() as u64);
        Some(site.judge_move(entry, at, job, tasks, figures))
    }

    pub(super) fn look_again(&mut self, after: Duration) {
        let after = after.clamp(AGAIN.0, AGAIN.1);
        self.notes.again = Some(self.notes.again.map_or(after, |sooner| sooner.min(after)));
    }

    pub(crate) fn notes(self) -> Notes {
        self.notes
    }

    /// A stale figure serves while its successor is measured.
    fn awaits_probe(&mut self, at: SiteId, job: &Job) -> bool {
        let site = self.site;
        if !site.config.probe || site.bytes_for(at, job) < WORTH_A_PROBE {
            return false;
        }
        let (now, route) = (site.now.time, site.peers.peek(at).map(|peer| &peer.route));
        let (measured, probed) =
            route.map_or((None, None), |route| (route.bandwidth.map(|it| it.1), route.probed));
        let is_due =
            measured.is_none_or(|last| now - last > FRESH) && probed.is_none_or(|last| now - last > RETRY);
        if is_due && !self.notes.probes.contains(&at) {
            self.notes.probes.push(at);
        }
        measured.is_none() && (is_due || probed.is_some_and(|probed| now - probed < PROBING))
    }
}

impl Site {
    pub(crate) fn act_on(&mut self, notes: Notes) {
        let now = self.now.time;
        for site in notes.probes {
            self.peers.get(site).route.probed = Some(now);
            self.out.at_once(Effect::Probe(site));
        }
        notes
            .declined
            .into_iter()
            .for_each(|(job, site, figures)| self.ledger.set_declined(job, site, figures));
        notes.again.into_iter().for_each(|after| self.asking.reconsider_at(now + after));
    }

    /// Given that `tasks` of the entry's would end sooner at `at`.
    fn judge_move(
        &self,
        entry: QueueEntry,
        at: SiteId,
        job: &Job,
        tasks: u64,
        figures: MoveEstimate,
    ) -> Verdict {
        let there = entry
            .task_size
            .expected
            .map(|length| self.config.speed.convert(length, self.outlook_at(at).speed));
        match job.spec.time_limit {
            Some(limit) if there > Some(limit) => Verdict::TooSlow(figures),
            _ if tasks == 0 => Verdict::Stay(figures),
            _ if there.is_some_and(|run| run < BRIEF) && !self.backend_at(at).can_claim_ahead => {
                Verdict::TooBrief
            }
            _ => Verdict::Go(tasks, figures),
        }
    }

    pub(crate) fn on_bandwidth(&mut self, site: SiteId, rate: u64) {
        if self.is_peer(site) {
            let (now, known) = (self.now.time, &mut self.peers.get(site).route.bandwidth);
            let recent = known.filter(|&(_, measured)| now - measured < FRESH).map_or(rate, |(old, _)| old);
            *known = Some((recent.midpoint(rate).max(1), now));
            self.asking.reconsider_at(now);
        }
    }

    pub(crate) fn outlook_at(&self, site: SiteId) -> SiteForecast {
        if site == self.me {
            return self.site_forecast(u32::MAX);
        }
        self.peers.peek(site).and_then(|peer| peer.route.site_forecast).unwrap_or_else(|| SiteForecast {
            speed: self.role.table().get(site).unwrap_or_default().load.speed,
            ..SiteForecast::default()
        })
    }

    /// All but the wait at home, for a task that takes `length` here.
    pub(super) fn figures(&self, at: SiteId, job: &Job, length: Option<Duration>) -> MoveEstimate {
        let run = |site, length| self.outlook_at(site).run_time(length, self.config.speed);
        // Less than a millisecond is within what starting a task here takes.
        let trip = Duration::from_millis(self.peers.rtt(at).mean().as_millis() as u64);
        MoveEstimate {
            transfer: trip.saturating_add(self.fetching(at, job)),
            queue: self.outlook_at(at).wait,
            runs: length.map(|length| (run(self.me, length), run(at, length))),
            ..MoveEstimate::default()
        }
    }

    /// A shape in the time of another site, where the task holds its cores while its inputs come.
    pub(crate) fn shape_at(&self, at: SiteId, live: &LiveJob, task_size: TaskSize) -> TaskSize {
        let (speed, fetching) = (self.outlook_at(at).speed, self.fetching(at, &live.job));
        let there = |span| self.config.speed.convert(span, speed);
        TaskSize {
            // It may be a time limit, which a faster site does not shorten.
            estimate: task_size
                .estimate
                .map(|estimate| there(estimate).max(estimate).saturating_add(fetching)),
            // A site that fails every task is quick too, and must not be given batches.
            typical: task_size.typical.filter(|_| live.repute.get(&at) == Some(&Repute::Proven)).map(there),
            expected: task_size.expected.map(|length| there(length).saturating_add(fetching)),
            ..task_size
        }
    }

    fn fetching(&self, at: SiteId, job: &Job) -> Duration {
        let rate =
            || self.peers.peek(at).and_then(|peer| peer.route.bandwidth).map_or(ASSUMED, |(rate, _)| rate);
        match self.bytes_for(at, job) {
            0 => Duration::ZERO,
            bytes => common::scale(Duration::from_secs(1), bytes as f64 / rate() as f64),
        }
    }

    fn bytes_for(&self, at: SiteId, job: &Job) -> u64 {
        let has = |inputs| {
            let mut stocked = self.peers.peek(at).into_iter().flat_map(|peer| &peer.route.stocked);
            stocked.any(|&(held, used)| held == inputs && self.now.time - used < KEPT)
        };
        if at == self.me || job.spec.inputs.is_none_or(has) { 0 } else { job.input_bytes }
    }
}
