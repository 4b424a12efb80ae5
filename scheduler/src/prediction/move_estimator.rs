//! Predicts what a waiting task would take at another site, and whether that beats waiting here.

use std::time::Duration;

use common::{JobNo, SiteForecast, SiteId, TaskSize, limits};
use policy::{AllowedSites, MoveEstimate, QueueEntry, QueueProjection, StartForecast};

use super::transfer::{PROBING, RETRY, WORTH_A_PROBE};
use crate::jobs::{LiveJob, Parked, Repute};
use crate::outbox::When;
use crate::{Effect, Job, Site};

/// The least and the most time after which a move that was not worth making is weighed again.
const AGAIN: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(3_600));

/// A cluster that starts a job within this time has idle cores.
const PROMPT: Duration = Duration::from_secs(10);
/// A shorter task is not worth a job in a cluster's scheduler.
const BRIEF: Duration = Duration::from_millis(250);

/// Whether a job's waiting tasks should move to one site.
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

/// What is left to do after estimating, which itself changes nothing: probes to send, and timers to set.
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
        if !self.site.is_welcome(&entry, at) {
            return None;
        }
        let live = self.site.ledger.get(entry.job)?;
        if let Some(pause) = self.site.shortages.pause_left(self.site.now.time, at, entry.job) {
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
                // A site that is too slow stays so, until a shorter run time is learned.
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
        if !site.config.rule.strategy().must_gain_by_moving(site, &entry, &live.job) {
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

    /// The verdict on tasks in a cluster's own queue. One that has waited long there is likely to wait as long
    /// again.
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

    pub(crate) fn look_again(&mut self, after: Duration) {
        let after = after.clamp(AGAIN.0, AGAIN.1);
        self.notes.again = Some(self.notes.again.map_or(after, |sooner| sooner.min(after)));
    }

    pub(crate) fn notes(self) -> Notes {
        self.notes
    }

    /// Asks for a probe if one is due, and returns whether the job should wait for it. An old measurement serves
    /// meanwhile.
    fn awaits_probe(&mut self, at: SiteId, job: &Job) -> bool {
        let site = self.site;
        if !site.config.probe || site.bytes_for(at, job) < WORTH_A_PROBE {
            return false;
        }
        let (now, route) = (site.now.time, site.peers.peek(at).map(|peer| &peer.route));
        let is_due = route.is_none_or(|route| route.is_probe_due(now));
        if is_due && !self.notes.probes.contains(&at) {
            self.notes.probes.push(at);
        }
        route.is_none_or(|route| route.bandwidth.is_none() && (is_due || route.is_probing(now)))
    }
}

impl Site {
    /// The job's parked tasks that could be had back now for `to`.
    pub(crate) fn recallable(&self, job: JobNo, to: SiteId) -> impl Iterator<Item = (u32, &Parked)> {
        let is_queue = self.backend_at(to).has_own_queue;
        // A task changes clusters only once, or it could go from the back of one queue to the next for ever.
        let may_go = move |&Parked { site, since, was_returned, .. }: &Parked| {
            site != to
                && (site == self.me || self.out.is_greeted(site))
                && (!is_queue
                    || !was_returned && self.now.time - since > PROMPT && self.outlook_at(to).wait <= PROMPT)
        };
        self.ledger.parking.staying(job).filter(move |(_, parked)| may_go(parked)).take(limits::BATCH)
    }

    pub(crate) fn act_on(&mut self, notes: Notes) {
        let now = self.now.time;
        for site in notes.probes {
            self.peers.get(site).route.note_probe(now);
            self.out.emit(Effect::Probe(site), When::Now);
        }
        for (job, site, figures) in notes.declined {
            self.ledger.set_declined(job, site, figures);
        }
        if let Some(after) = notes.again {
            self.asking.reconsider_at(now + after);
        }
    }

    /// The verdict on a move, given that `tasks` of the entry's would end sooner at `at`.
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

    pub(crate) fn outlook_at(&self, site: SiteId) -> SiteForecast {
        if site == self.me {
            return self.site_forecast(u32::MAX);
        }
        self.peers.peek(site).and_then(|peer| peer.route.site_forecast).unwrap_or_else(|| SiteForecast {
            speed: self.role.table().get(site).unwrap_or_default().load.speed,
            ..SiteForecast::default()
        })
    }

    /// Estimates a move, except for the wait at home, for a task that takes `length` here.
    pub(crate) fn figures(&self, at: SiteId, job: &Job, length: Option<Duration>) -> MoveEstimate {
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

    /// A task's size with its times converted to another site, where it also holds its cores while its inputs come.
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
}
