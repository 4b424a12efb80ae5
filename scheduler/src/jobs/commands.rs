//! What users do to jobs: submit, cancel and retry.

use std::sync::Arc;

use common::message::Handoff;
use common::{Exit, JobNo, Now, SiteId, SiteName, limits};

use super::{End, Ending, Job, Phase, Progress, Stage, Task};
use crate::{Row, Site};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubmitError {
    #[error("the job needs {cores} cores, but the most that it could get is {most}, at {site}: {advice}")]
    TooWide { cores: u32, most: u32, site: SiteName, advice: &'static str },
    #[error(
        "neither this site nor that one can be dialled, so they cannot connect: open a UDP port at either"
    )]
    NoRoute,
    #[error(
        "the job runs in place, in a directory that this site does not share: start both agents with --share"
    )]
    CannotMove,
    #[error("this site has {} unfinished jobs: wait for some, or use an array", limits::QUEUED_JOBS)]
    QueueFull,
}

impl Site {
    /// `make` is given the job's number. Tell the user only once the [barrier](Self::barrier) is durable.
    pub fn submit(&mut self, now: Now, make: impl FnOnce(JobNo) -> Job) -> Result<JobNo, SubmitError> {
        let number = self.own.mark.next_job;
        let job = Arc::new(make(number));
        self.check_room_for(&job)?;
        self.advance(now);
        self.own.mark.next_job.0 += 1;
        self.out.put(Row::Job(job.clone()));
        self.ledger.load_job(job);
        self.ledger.edit(&mut self.out, number, |_| ());
        self.settle();
        Ok(number)
    }

    /// Cancels a job, or `only` one of its tasks. Returns how many tasks had not ended.
    pub fn cancel(&mut self, now: Now, number: JobNo, only: Option<u32>) -> u64 {
        self.advance(now);
        let mut count = 0;
        if only.is_none() && self.ledger.get(number).is_some() {
            count += self.ledger.end_waiting(&mut self.out, number, End::new(Exit::Cancelled));
        }
        for (index, mut task) in self.unfinished(number, only) {
            match &mut task.phase {
                Phase::Offered { cancelling, .. } | Phase::Placed { cancelling, .. } => *cancelling = true,
                phase => *phase = Phase::Ended(End::new(Exit::Cancelled)),
            }
            self.ledger.set(&mut self.out, number, index, task.clone());
            match task.phase {
                Phase::Offered { site, offer, .. } => self.repeat_offer(site, offer),
                Phase::Placed { site, ticket, .. } => self.out.promise(site, Handoff::Cancel(ticket)),
                Phase::Waiting { .. } | Phase::Ended(_) => {}
            }
            count += 1;
        }
        self.settle();
        count
    }

    /// Gives a new attempt to each task that ended badly or is out of reach, and releases a held job.
    /// Returns how many tasks that affects.
    ///
    /// Ended tasks are not in memory, so the caller reads `ended` from the store, with the job and
    /// its progress. It must let no other retry of the job, nor the job's end, come in between.
    pub fn retry(
        &mut self,
        now: Now,
        (job, progress): (Arc<Job>, Progress),
        ended: Vec<(u32, Task)>,
        only: Option<u32>,
    ) -> u64 {
        self.advance(now);
        let number = job.spec.number;
        let ended_at = progress.ended;
        if self.ledger.get(number).is_none() {
            self.ledger.load_job(job);
            self.ledger.load_progress(number, Progress { ended: None, ..progress });
        }
        let mut count = self.revive_untouched(number, only);
        for (index, task) in ended {
            if matches!(&task.phase, Phase::Ended(end) if end.ending != Ending::Succeeded) {
                let from = task.stage();
                let task = Task { phase: Phase::Waiting { homebound: false }, retries_used: 0, ..task };
                self.ledger.put(&mut self.out, number, index, from, task);
                count += 1;
            }
        }
        for (index, task) in self.unfinished(number, only) {
            if self.is_out_of_reach(&task) {
                self.give_up_on(number, index, task);
                count += 1;
            }
        }
        let released = self.ledger.edit(&mut self.out, number, |live| {
            live.repute.clear();
            let held = only.is_none() && std::mem::take(&mut live.progress.held);
            if held { live.progress.count(Stage::Pending) } else { 0 }
        });
        // With nothing to retry, an ended job keeps the time of its end.
        self.ledger.retire_ended(ended_at.unwrap_or(now.wall), &mut self.out);
        self.fail_jobs_bound_to_former_members();
        self.asking.stir();
        self.settle();
        count.max(released)
    }

    fn revive_untouched(&mut self, number: JobNo, only: Option<u32>) -> u64 {
        let Some(live) = self.ledger.get(number).filter(|live| live.progress.rest.is_some()) else {
            return 0;
        };
        match only {
            Some(index) if live.is_untouched(index) => {
                let task =
                    Task { phase: Phase::Waiting { homebound: false }, ..live.progress.untouched_task() };
                self.ledger.set(&mut self.out, number, index, task);
                1
            }
            Some(_) => 0,
            None => self.ledger.edit(&mut self.out, number, |live| {
                let progress = &mut live.progress;
                progress.shift(progress.untouched_task().stage(), Stage::Pending, progress.untouched);
                progress.rest = None;
                progress.untouched
            }),
        }
    }

    /// The job's unfinished tasks that have a row, or `only` that one even without.
    fn unfinished(&self, number: JobNo, only: Option<u32>) -> Vec<(u32, Task)> {
        let Some(live) = self.ledger.get(number) else { return Vec::new() };
        if let Some(index) = only.filter(|&index| live.is_untouched(index) && live.progress.rest.is_none()) {
            return vec![(index, live.progress.untouched_task())];
        }
        let chosen = live.tasks.range(only.unwrap_or(0)..=only.unwrap_or(u32::MAX));
        chosen.map(|(&index, task)| (index, task.clone())).collect()
    }

    fn check_room_for(&self, job: &Job) -> Result<(), SubmitError> {
        if self.ledger.len() >= limits::QUEUED_JOBS {
            return Err(SubmitError::QueueFull);
        }
        let only = job.site.or((!job.spec.can_move()).then_some(self.me));
        match only.filter(|&site| site != self.me) {
            Some(_) if !job.spec.can_move() => return Err(SubmitError::CannotMove),
            Some(site) if !self.can_connect(site) => return Err(SubmitError::NoRoute),
            _ => {}
        }
        let cores = job.spec.cores;
        if only.is_none_or(|site| site == self.me) && cores <= self.config.cores {
            return Ok(());
        }
        let others = self.roster.iter().filter(|&(site, _)| self.can_connect(site));
        let sites =
            others.map(|(site, member)| (member.profile.cores, site)).chain([(self.config.cores, self.me)]);
        let (most, site) =
            sites.filter(|&(_, site)| only.is_none_or(|only| only == site)).max().unwrap_or((0, self.me));
        let advice = match (job.site, only) {
            (None, Some(_)) => {
                "it runs in place, so ask for fewer, or --share its directory with a larger site"
            }
            (Some(_), _) => "ask for fewer, or choose another --site",
            (None, None) => "ask for fewer, or invite a larger site",
        };
        match self.roster.name(site) {
            Some(site) if cores > most => {
                Err(SubmitError::TooWide { cores, most, site: site.clone(), advice })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn can_connect(&self, site: SiteId) -> bool {
        self.is_peer(site) && (self.is_dialable(site) || self.is_dialable(self.me))
    }
}
