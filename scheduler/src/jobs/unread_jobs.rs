//! A restarted site serves before it has read all of a long queue. The rest comes in behind, in order.
//!
//! A job that is not in memory never changes in the store, so it may be read at any time. One that has come
//! in early stays out of the queue until its turn to be read, so the queue fills as it would have at once.

use std::collections::BTreeSet;
use std::sync::Arc;

use common::{JobNo, Now, Time};
use policy::RunTimeHistory;
use serde::{Deserialize, Serialize};

use super::job_table::{JobTable, arrival};
use super::{Job, JobProgress};
use crate::Site;

/// What the limits on a queue count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueUsage {
    pub(crate) jobs: usize,
    pub(crate) bytes: u64,
}

/// How far a restarted site has come with reading its queue from the store.
pub(crate) struct UnreadJobs {
    /// Every unfinished job before this one is in memory.
    next: JobNo,
    /// Later jobs that are or have been in memory. What was read of them may be out of date.
    early: BTreeSet<JobNo>,
    unread: QueueUsage,
    /// When the site started.
    started: Now,
    /// The arrival time of the job before `next`.
    arrived: Time,
    /// The run times that were known at the start, so that a job is sorted as if it had been read then.
    history: RunTimeHistory,
}

impl QueueUsage {
    fn less(self, other: Self) -> Self {
        Self { jobs: self.jobs.saturating_sub(other.jobs), bytes: self.bytes.saturating_sub(other.bytes) }
    }
}

impl UnreadJobs {
    pub fn new(next: JobNo, started: Now) -> Self {
        let (early, unread, arrived, history) = Default::default();
        Self { next, early, unread, started, arrived, history }
    }

    pub(super) fn note(&mut self, number: JobNo) {
        if number >= self.next {
            self.early.insert(number);
        }
    }
}

impl JobTable {
    pub fn usage(&self) -> QueueUsage {
        let unread = self.unread_jobs.as_ref().map(|unread_jobs| unread_jobs.unread).unwrap_or_default();
        QueueUsage { jobs: self.jobs.len() + unread.jobs, bytes: self.bytes + unread.bytes }
    }

    /// Whether the job must stay out of the queue for now, because earlier ones have yet to be read.
    pub fn is_deferred(&self, number: JobNo) -> bool {
        self.unread_jobs.as_ref().is_some_and(|unread_jobs| number >= unread_jobs.next)
            && self.get(number).is_none_or(|live| !live.progress.goes_first())
    }

    fn is_unread(&self, number: JobNo) -> bool {
        self.unread_jobs
            .as_ref()
            .is_some_and(|unread_jobs| number >= unread_jobs.next && !unread_jobs.early.contains(&number))
    }

    /// Lets the jobs before `next` into the queue.
    fn admit_before(&mut self, next: JobNo) {
        let Some(unread_jobs) = &mut self.unread_jobs else { return };
        let mut admitted = Vec::new();
        for (&number, live) in self.jobs.range_mut(unread_jobs.next..next) {
            unread_jobs.arrived = unread_jobs.arrived.max(arrival(unread_jobs.started, live.job.submitted));
            live.arrived = live.arrived.max(unread_jobs.arrived);
            admitted.push(number);
        }
        unread_jobs.next = next;
        unread_jobs.early = unread_jobs.early.split_off(&next);
        for number in admitted {
            self.requeue(number);
        }
    }
}

impl Site {
    /// Where the next page starts, while some jobs have yet to be read.
    pub fn next_unread(&self) -> Option<JobNo> {
        self.job_table.unread_jobs.as_ref().map(|unread_jobs| unread_jobs.next)
    }

    /// Whether the job, if it is unfinished, has yet to be read.
    pub fn is_unread(&self, number: JobNo) -> bool {
        self.job_table.is_unread(number)
    }

    /// Takes the stored unfinished jobs from [`next_unread`](Self::next_unread) on, in order.
    /// `next` is where the following page starts, if there is one.
    pub fn read_page(&mut self, now: Now, page: Vec<(Arc<Job>, JobProgress)>, next: Option<JobNo>) {
        self.advance(now);
        for (job, progress) in page {
            self.read_job(job, progress);
        }
        let end = next.unwrap_or(JobNo(u64::MAX));
        let start = self.next_unread().unwrap_or(end);
        self.job_table.admit_before(end);
        if next.is_none() {
            self.job_table.unread_jobs = None;
            if self.own.holding.take().is_some() {
                self.out.touch();
            }
        }
        self.fail_stranded_jobs(start..end);
        self.settle();
    }

    /// Takes one stored job out of turn, so that a command can act on it.
    pub fn read_job(&mut self, job: Arc<Job>, progress: JobProgress) {
        let (number, job_table) = (job.spec.number, &mut self.job_table);
        if !job_table.is_unread(number) || progress.ended.is_some() {
            return;
        }
        let Some(unread_jobs) = &job_table.unread_jobs else { return };
        let (arrived, before) = (arrival(unread_jobs.started, job.submitted), job_table.bytes);
        job_table.add(job, arrived).progress = progress;
        if let Some((unread_jobs, live)) = job_table.unread_jobs.as_mut().zip(job_table.jobs.get_mut(&number))
        {
            live.closest_key = unread_jobs.history.closest(live.similarity_keys);
            unread_jobs.unread =
                unread_jobs.unread.less(QueueUsage { jobs: 1, bytes: job_table.bytes - before });
        }
        if self.own.holding.is_some_and(|end| number < end) {
            job_table.edit(&mut self.out, number, |live| live.progress.quarantined = true);
        }
    }

    /// Works out what is left to read. Call it once the first rows have been loaded.
    pub(crate) fn count_unread_jobs(&mut self) {
        let (job_table, now) = (&mut self.job_table, self.now);
        let unread = self.own.queued.less(job_table.usage());
        if let Some(unread_jobs) = &mut job_table.unread_jobs {
            let last = job_table.jobs.range(..unread_jobs.next).next_back();
            unread_jobs.unread = unread;
            unread_jobs.arrived = last.map_or(Time(0), |(_, live)| live.arrived);
            unread_jobs.history = job_table.history.clone();
            // A job that is retried goes behind the unread ones too.
            job_table.arrived = job_table.arrived.max(arrival(now, now.wall));
        }
        if let Some(end) = self.own.holding {
            self.quarantine_jobs_before(end);
        }
    }

    /// Quarantines the jobs before `end`. The duty to do so for the unread ones is stored, as the agent may stop
    /// first.
    pub(crate) fn quarantine_jobs_before(&mut self, end: JobNo) {
        for number in self.job_table.jobs.range(..end).map(|(&number, _)| number).collect::<Vec<_>>() {
            self.job_table.edit(&mut self.out, number, |live| live.progress.quarantined = true);
        }
        self.own.holding = self.next_unread().map(|_| end);
    }

    pub fn is_unfinished(&self, job: JobNo) -> bool {
        self.job_table.get(job).is_some()
    }
}
