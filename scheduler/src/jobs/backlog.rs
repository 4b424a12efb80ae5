//! A restarted site serves before it has read all of a long queue. The rest comes in behind, in order.
//!
//! A job that is not in memory never changes in the store, so it may be read at any time. One that has come
//! in early stays out of the queue until its turn to be read, so the queue fills as it would have at once.

use std::collections::BTreeSet;
use std::sync::Arc;

use common::{JobNo, Now, Time};
use policy::RunTimeHistory;
use serde::{Deserialize, Serialize};

use super::ledger::{Ledger, arrival};
use super::{Job, JobProgress};
use crate::Site;

/// What the limits on a queue count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueUsage {
    pub(crate) jobs: usize,
    pub(crate) bytes: u64,
}

/// How far a restarted site has come with reading its queue from the store.
pub(crate) struct Backlog {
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

impl Backlog {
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

impl Ledger {
    pub fn volume(&self) -> QueueUsage {
        let unread = self.backlog.as_ref().map(|backlog| backlog.unread).unwrap_or_default();
        QueueUsage { jobs: self.jobs.len() + unread.jobs, bytes: self.bytes + unread.bytes }
    }

    /// Whether the job must stay out of the queue for now, because earlier ones have yet to be read.
    pub fn is_deferred(&self, number: JobNo) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| number >= backlog.next)
            && self.get(number).is_none_or(|live| !live.progress.goes_first())
    }

    fn is_unread(&self, number: JobNo) -> bool {
        self.backlog
            .as_ref()
            .is_some_and(|backlog| number >= backlog.next && !backlog.early.contains(&number))
    }

    /// Lets the jobs before `next` into the queue.
    fn admit_before(&mut self, next: JobNo) {
        let Some(backlog) = &mut self.backlog else { return };
        let mut admitted = Vec::new();
        for (&number, live) in self.jobs.range_mut(backlog.next..next) {
            backlog.arrived = backlog.arrived.max(arrival(backlog.started, live.job.submitted));
            live.arrived = live.arrived.max(backlog.arrived);
            admitted.push(number);
        }
        backlog.next = next;
        backlog.early = backlog.early.split_off(&next);
        for number in admitted {
            self.requeue(number);
        }
    }
}

impl Site {
    /// Where the next page starts, while some jobs have yet to be read.
    pub fn next_unread(&self) -> Option<JobNo> {
        self.ledger.backlog.as_ref().map(|backlog| backlog.next)
    }

    /// Whether the job, if it is unfinished, has yet to be read.
    pub fn is_unread(&self, number: JobNo) -> bool {
        self.ledger.is_unread(number)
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
        self.ledger.admit_before(end);
        if next.is_none() {
            self.ledger.backlog = None;
            if self.own.holding.take().is_some() {
                self.out.touch();
            }
        }
        self.fail_stranded_jobs(start..end);
        self.settle();
    }

    /// Takes one stored job out of turn, so that a command can act on it.
    pub fn read_job(&mut self, job: Arc<Job>, progress: JobProgress) {
        let (number, ledger) = (job.spec.number, &mut self.ledger);
        if !ledger.is_unread(number) || progress.ended.is_some() {
            return;
        }
        let Some(backlog) = &ledger.backlog else { return };
        let (arrived, before) = (arrival(backlog.started, job.submitted), ledger.bytes);
        ledger.add(job, arrived).progress = progress;
        if let Some((backlog, live)) = ledger.backlog.as_mut().zip(ledger.jobs.get_mut(&number)) {
            live.like = backlog.history.closest(live.similarity_keys);
            backlog.unread = backlog.unread.less(QueueUsage { jobs: 1, bytes: ledger.bytes - before });
        }
        if self.own.holding.is_some_and(|end| number < end) {
            ledger.edit(&mut self.out, number, |live| live.progress.quarantined = true);
        }
    }

    /// Works out what is left to read. Call it once the first rows have been loaded.
    pub(crate) fn begin_backlog(&mut self) {
        let (ledger, now) = (&mut self.ledger, self.now);
        let unread = self.own.queued.less(ledger.volume());
        if let Some(backlog) = &mut ledger.backlog {
            let last = ledger.jobs.range(..backlog.next).next_back();
            backlog.unread = unread;
            backlog.arrived = last.map_or(Time(0), |(_, live)| live.arrived);
            backlog.history = ledger.history.clone();
            // A job that is retried goes behind the unread ones too.
            ledger.arrived = ledger.arrived.max(arrival(now, now.wall));
        }
        if let Some(end) = self.own.holding {
            self.hold_jobs_before(end);
        }
    }

    /// Quarantines the jobs before `end`. The duty to do so for the unread ones is stored, as the agent may stop
    /// first.
    pub(crate) fn hold_jobs_before(&mut self, end: JobNo) {
        for number in self.ledger.jobs.range(..end).map(|(&number, _)| number).collect::<Vec<_>>() {
            self.ledger.edit(&mut self.out, number, |live| live.progress.quarantined = true);
        }
        self.own.holding = self.next_unread().map(|_| end);
    }
}
