//! Refuses, at submit, a job that no site could ever run.

use common::{Capacity, Requirements, ResourceKind, SiteId, limits};
use policy::sharing::BadQueue;

use crate::{Job, Site};

/// Why a job is refused at submit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubmitError {
    #[error("{requirement}")]
    Impossible { requirement: UnmetRequirement, scope: SiteScope },
    /// Of the sites that could otherwise run the job, this one allows the most time.
    #[error("{site} allows a time limit of at most {minutes} minutes")]
    TimeLimitTooLong { site: String, minutes: u64 },
    #[error("neither this site nor that one can be dialled, so they cannot connect")]
    NoRoute,
    #[error("the job runs in place, in a directory that this site does not share")]
    CannotMove,
    #[error("this site has {} unfinished jobs, or {} GiB of them", limits::QUEUED_JOBS, limits::QUEUED_BYTES >> 30)]
    QueueFull,
    #[error("the results of job {0}, which has not ended, go to that folder")]
    ResultsTaken(u64),
    #[error("the reservation has ended, or was cancelled")]
    ReservationOver,
    #[error("no site of the reservation could run the job on its {0} cores")]
    ReservationUnfit(u32),
    #[error(transparent)]
    Queue(#[from] BadQueue),
}

/// What a job needs and cannot get at any site where it may run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnmetRequirement {
    #[error(
        "the job needs {}, but the most that it could get is {}, at {site}",
        .kind.describe(*.wanted),
        .kind.describe(*.most)
    )]
    Amount { kind: ResourceKind, wanted: u64, most: u64, site: String },
    #[error("no site where the job may run has the label {key}={value}")]
    Label { key: String, value: String },
    #[error("no one site has all that the job needs, though each part is on offer somewhere")]
    Combination,
}

/// Which sites a job may run at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SiteScope {
    Any,
    /// Its owner has named one site.
    Pinned,
    /// It runs in place, in a directory that is not shared.
    HomeOnly,
}

impl Site {
    pub(crate) fn check_room_for(&self, job: &Job) -> Result<(), SubmitError> {
        if self.job_table.is_full() {
            return Err(SubmitError::QueueFull);
        } else if let Some(other) = job.claimed_dir().and_then(|dir| self.job_with_results_in(dir)) {
            return Err(SubmitError::ResultsTaken(other.spec.number.0));
        }
        let only = job.site.or((!job.spec.can_move()).then_some(self.me));
        match only.filter(|&site| site != self.me) {
            Some(_) if !job.spec.can_move() => return Err(SubmitError::CannotMove),
            Some(site) if !self.can_connect(site) => return Err(SubmitError::NoRoute),
            _ => {}
        }
        self.check_reservation(job, only)?;
        self.check_queue(job, only)?;
        self.check_sites(job, only)
    }

    /// Here and below, `only` is the one site where the job may run, if it is bound to one.
    fn check_reservation(&self, job: &Job, only: Option<SiteId>) -> Result<(), SubmitError> {
        if let Some(number) = job.spec.reservation {
            if !self.job_table.is_reservation_open(number) {
                return Err(SubmitError::ReservationOver);
            }
            let row = self.reservation(number).ok_or(SubmitError::ReservationOver)?;
            let suits = |&site: &SiteId| {
                only.is_none_or(|only| only == site) && self.capacity_at(site).covers(&job.spec.requirements)
            };
            if job.spec.requirements.resources.cores > row.cores || !row.sites.iter().any(suits) {
                return Err(SubmitError::ReservationUnfit(row.cores));
            }
        }
        Ok(())
    }

    fn check_queue(&self, job: &Job, only: Option<SiteId>) -> Result<(), SubmitError> {
        let rules = &self.config.queues;
        if rules.is_configured
            && only.is_none_or(|site| site == self.me)
            && self.config.capacity.covers(&job.spec.requirements)
        {
            let queue = rules.group(job.queue.as_deref(), 0).queue;
            let most = rules.ceiling(queue, self.config.capacity.resources.cores);
            if job.spec.requirements.resources.cores > most {
                return Err(BadQueue::TooWide { queue: rules.name(queue).into(), most }.into());
            }
        }
        Ok(())
    }

    fn check_sites(&self, job: &Job, only: Option<SiteId>) -> Result<(), SubmitError> {
        let others = self.roster.iter().map(|(site, _)| site).filter(|&site| self.can_connect(site));
        let sites = [self.me].into_iter().chain(others).map(|site| (site, self.capacity_at(site)));
        let sites = sites.filter(|&(site, _)| only.is_none_or(|only| only == site));
        let able = sites.clone().filter(|(_, capacity)| capacity.covers(&job.spec.requirements));
        if able.clone().any(|(_, capacity)| capacity.allows(job.spec.time_limit)) {
            return Ok(());
        } else if let Some((longest, site)) =
            able.filter_map(|(site, capacity)| Some((capacity.max_time_limit?, site))).max()
        {
            let (site, minutes) = (self.name_of(site).to_string(), longest.as_secs() / 60);
            return Err(SubmitError::TimeLimitTooLong { site, minutes });
        }
        let scope = match (job.site, only) {
            (None, Some(_)) => SiteScope::HomeOnly,
            (Some(_), _) => SiteScope::Pinned,
            (None, None) => SiteScope::Any,
        };
        let requirement = self.unmet_requirement(&job.spec.requirements, sites.collect());
        Err(SubmitError::Impossible { requirement, scope })
    }

    /// Explains why none of `sites` will do, and names the most that one of them has.
    fn unmet_requirement(&self, need: &Requirements, sites: Vec<(SiteId, &Capacity)>) -> UnmetRequirement {
        for kind in ResourceKind::ALL {
            let wanted = kind.of(need.resources);
            if let Some((most, site)) =
                sites.iter().map(|&(site, capacity)| (kind.of(capacity.largest()), site)).max()
                && most < wanted
            {
                let site = self.name_of(site).to_string();
                return UnmetRequirement::Amount { kind, wanted, most, site };
            }
        }
        match need
            .labels
            .iter()
            .find(|&(key, value)| sites.iter().all(|(_, capacity)| capacity.labels.get(key) != Some(value)))
        {
            Some((key, value)) => UnmetRequirement::Label { key: key.clone(), value: value.clone() },
            None => UnmetRequirement::Combination,
        }
    }
}
