//! Why a job waits, and for how long it should.

use std::time::Duration;

use common::cause::{Shortfall, StartDelay, StartFailure};
use common::{JobNo, Period, SiteId};
use policy::{AllowedSites, MoveEstimate, StartForecast};

use crate::jobs::JobHistoryAtSite;
use crate::prediction::{MoveEstimator, MoveVerdict};
use crate::{Member, Site};

/// Why a job's waiting tasks have not been given a site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WaitReason {
    /// The store went back in time, and the owner must decide.
    Quarantined,
    Held,
    /// It follows unfinished jobs. These are the first few, and their number in all.
    Parents(Vec<JobNo>, usize),
    /// It waits for this reservation to begin, or for its cores.
    Reserved(JobNo, Period),
    /// What its parents made is being stored as its input.
    Inputs,
    /// As many of its tasks have a site as its owner allows.
    Capped(u32),
    /// The agent has no keeper yet, or is checking or reading its store.
    Starting,
    /// Each site that it may go to, and what is in the way there.
    Sites(Vec<(SiteId, SiteObstacle)>),
}

/// What keeps a waiting job from one site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SiteObstacle {
    Busy,
    Draining,
    Unreachable,
    Lacks(Shortfall),
    /// The site has refused the job, or has failed to start it.
    Unfit(Box<StartFailure>),
    /// The site is short of something that a start needs, as this says.
    Short(StartDelay),
    /// The job should end no sooner there than here.
    NoSooner(MoveEstimate),
    /// The job would reach its time limit there.
    TooSlow(MoveEstimate),
    /// The site is a cluster, and the tasks are too short for one.
    TooBrief,
    /// The site has room, and the link to it is being probed.
    Unmeasured,
}

impl Site {
    pub fn why_waiting(&self, job: JobNo) -> Option<WaitReason> {
        if self.is_unread(job) {
            return Some(WaitReason::Starting);
        }
        let live = self.job_table.get(job).filter(|live| live.has_waiting())?;
        let hold = match live.job.at_once {
            _ if live.progress.quarantined => Some(WaitReason::Quarantined),
            _ if live.progress.held => Some(WaitReason::Held),
            _ if !live.parents.is_empty() => {
                Some(WaitReason::Parents(live.parents.iter().copied().take(5).collect(), live.parents.len()))
            }
            _ if !live.job.late_inputs.is_empty() => Some(WaitReason::Inputs),
            _ if live.is_reserved
                && let Some(number) = live.job.spec.reservation =>
            {
                self.reservation(number).map(|row| WaitReason::Reserved(number, row.period))
            }
            Some(most) if live.allowance() == 0 => Some(WaitReason::Capped(most)),
            _ => (!self.may_place() || self.job_table.is_deferred(job)).then_some(WaitReason::Starting),
        };
        if hold.is_some() {
            return hold;
        }
        let class = live.class();
        let allowed = |&(site, _): &(SiteId, &Member)| {
            if site == self.me {
                matches!(class.allowed_sites, AllowedSites::Home | AllowedSites::Anywhere)
            } else {
                class.allows(site)
            }
        };
        let obstacle = |(site, member): (SiteId, &Member)| match live.site_records.get(&site) {
            _ if let Some(lack) = self.capacity_at(site).shortfall(&class.requirements) => {
                (site, SiteObstacle::Lacks(lack))
            }
            Some(JobHistoryAtSite::Barred(cause)) => (site, SiteObstacle::Unfit(cause.clone())),
            _ if member.draining => (site, SiteObstacle::Draining),
            _ if site != self.me && !(self.is_up(site) && self.can_connect(site)) => {
                (site, SiteObstacle::Unreachable)
            }
            _ if let Some(cause) = self.shortage_at(site, job) => (site, SiteObstacle::Short(cause.clone())),
            _ => (site, SiteObstacle::Busy),
        };
        Some(WaitReason::Sites(self.roster.iter().filter(allowed).map(obstacle).collect()))
    }

    fn shortage_at(&self, site: SiteId, job: JobNo) -> Option<&StartDelay> {
        if site != self.me {
            self.shortages.cause(self.now.time, site, job)
        } else if self.config.capacity.backend.has_own_queue {
            None
        } else {
            self.runs.parked_cause()
        }
    }

    /// Turns the obstacle of a site that only seems busy into the prediction that keeps the job from it, if one does.
    pub fn weigh_obstacles(&self, job: JobNo, sites: &mut [(SiteId, SiteObstacle)]) {
        let Some(entry) = self.job_table.movable_entry(job) else { return };
        let mut estimator = MoveEstimator::new(self);
        for (site, obstacle) in
            sites.iter_mut().filter(|(site, it)| *site != self.me && *it == SiteObstacle::Busy)
        {
            match estimator.verdict(entry, *site) {
                Some(MoveVerdict::Stay(estimate)) => *obstacle = SiteObstacle::NoSooner(estimate),
                Some(MoveVerdict::TooSlow(estimate)) => *obstacle = SiteObstacle::TooSlow(estimate),
                Some(MoveVerdict::TooBrief) => *obstacle = SiteObstacle::TooBrief,
                Some(MoveVerdict::Unmeasured)
                    if self.peers.peek(*site).is_some_and(|peer| peer.route.site_forecast.is_some()) =>
                {
                    *obstacle = SiteObstacle::Unmeasured
                }
                _ => {}
            }
        }
    }

    /// When a waiting job should start here, if it can run here.
    pub fn forecast(&self, job: JobNo) -> Option<StartForecast> {
        let live = self.job_table.get(job).filter(|live| live.class().suits_home(self.open_capacity()))?;
        if !live.has_waiting() || live.allowance() == 0 {
            return None;
        }
        let forecast = self.timeline().of(job)?;
        Some(StartForecast { is_guess: forecast.is_guess || self.uses_sharing_policy(), ..forecast })
    }

    /// What one of the job's tasks should take on an idle core here.
    pub fn expected_length(&self, job: JobNo) -> Option<Duration> {
        self.job_table.task_size(self.job_table.get(job)?).expected
    }

    /// The site that holds up this task of a job, or else any, and its reason.
    pub fn why_parked(&self, job: JobNo, only: Option<u32>) -> Option<(SiteId, &StartDelay)> {
        let (_, parked) = self.job_table.parked_tasks.of(job, only).next()?;
        Some((parked.site, &parked.why))
    }
}
