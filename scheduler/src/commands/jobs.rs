//! What users do to jobs: submit, cancel, retry, hold and reorder.

use std::sync::Arc;

use common::{Exit, JobNo, Now};

use super::SubmitError;
use crate::jobs::JobTable;
use crate::outbox::Outbox;
use crate::{Job, JobProgress, Row, Site, Task, TaskEnd, TaskStage};

impl Site {
    /// Adds the job that `make` builds from its number. Tell the user only once the [barrier](Self::barrier) is
    /// durable.
    ///
    /// Ended jobs are not in memory, so the caller names a parent that has ended without success.
    pub fn submit(
        &mut self,
        now: Now,
        failed_parent: Option<JobNo>,
        make: impl FnOnce(JobNo) -> Job,
    ) -> Result<JobNo, SubmitError> {
        let number = self.own.position.next_job;
        let job = Arc::new(make(number));
        self.check_room_for(&job)?;
        self.advance(now);
        self.own.position.next_job.0 += 1;
        self.out.put(Row::Job(job.clone()));
        self.job_table.load_job(now, job);
        self.job_table.follow_parents(number);
        if self.job_table.budgeted.contains(&number) {
            self.bidder.hurry();
        }
        if let Some(parent) = failed_parent {
            self.job_table.end_waiting(&mut self.out, number, TaskEnd::new(Exit::DependencyFailed(parent)));
        }
        self.job_table.edit(&mut self.out, number, |_| ());
        self.settle();
        Ok(number)
    }

    /// Cancels a job, or `only` one of its tasks. Returns how many tasks had not ended.
    pub fn cancel(&mut self, now: Now, number: JobNo, only: Option<u32>) -> u64 {
        self.advance(now);
        let mut count = 0;
        if only.is_none() && self.job_table.get(number).is_some() {
            count += self.job_table.end_waiting(&mut self.out, number, TaskEnd::new(Exit::Cancelled));
        }
        for (index, task) in self.unfinished(number, only) {
            if self.cancel_task(number, index, task) {
                count += 1;
            }
        }
        self.settle();
        count
    }

    /// Gives a new attempt to each task that ended badly or is out of reach, and lifts the job's quarantine.
    /// Returns how many tasks that affects.
    ///
    /// Ended tasks are not in memory, so the caller reads `ended` from the store, with the job and
    /// its progress. It must let no other retry of the job, nor the job's end, come in between, and
    /// must not retry a job whose parent has ended without success.
    pub fn retry(
        &mut self,
        now: Now,
        (job, progress): (Arc<Job>, JobProgress),
        ended: Vec<(u32, Task)>,
        only: Option<u32>,
    ) -> u64 {
        self.advance(now);
        let number = job.spec.number;
        let ended_at = progress.ended;
        if self.job_table.get(number).is_none() {
            self.job_table.load_job(now, job);
            self.job_table.load_progress(number, JobProgress { ended: None, ..progress });
        }
        let mut count = self.revive_untouched(number, only);
        for (index, mut task) in ended {
            let from = task.stage();
            if task.reopen() {
                self.job_table.put(&mut self.out, number, index, from, task);
                count += 1;
            }
        }
        for (index, task) in self.unfinished(number, only) {
            if self.is_out_of_reach(&task) {
                self.abandon_attempt(number, index, task);
                count += 1;
            }
        }
        self.job_table.clear_site_records(number);
        let released = self.job_table.edit(&mut self.out, number, |live| {
            let was_quarantined = only.is_none() && std::mem::take(&mut live.progress.quarantined);
            if was_quarantined { live.progress.count(TaskStage::Pending) } else { 0 }
        });
        // Inputs that could not be stored are tried again.
        self.job_table.follow_parents(number);
        // With nothing to retry, an ended job keeps the time of its end.
        self.job_table.retire_ended(ended_at.unwrap_or(now.wall), &mut self.out);
        self.fail_stranded_jobs(number..=number);
        self.settle();
        count.max(released)
    }

    /// Holds or releases a job, and returns how many of its tasks wait. A quarantine stays: lifting that takes a
    /// retry.
    pub fn set_held(&mut self, now: Now, number: JobNo, held: bool) -> u64 {
        if held {
            self.recall(number, None);
        }
        self.adjust(now, number, |job_table, out| {
            job_table.edit(out, number, |live| live.progress.held = held)
        })
    }

    /// Changes a job's priority, and returns how many of its tasks wait.
    pub fn set_priority(&mut self, now: Now, number: JobNo, priority: i32) -> u64 {
        self.adjust(now, number, |job_table, out| {
            job_table.edit(out, number, |live| live.progress.priority = priority)
        })
    }

    fn adjust(&mut self, now: Now, number: JobNo, change: impl FnOnce(&mut JobTable, &mut Outbox)) -> u64 {
        self.advance(now);
        let waiting = self.job_table.get(number).map(|live| live.progress.count(TaskStage::Pending));
        if waiting.is_some() {
            change(&mut self.job_table, &mut self.out);
        }
        self.settle();
        waiting.unwrap_or(0)
    }

    fn revive_untouched(&mut self, number: JobNo, only: Option<u32>) -> u64 {
        let Some(live) = self.job_table.get(number).filter(|live| live.progress.rest.is_some()) else {
            return 0;
        };
        match only {
            Some(index) if live.is_untouched(index) => {
                self.job_table.set(&mut self.out, number, index, Task::untouched(None));
                1
            }
            Some(_) => 0,
            None => self.job_table.edit(&mut self.out, number, |live| {
                let progress = &mut live.progress;
                progress.shift(progress.untouched_task().stage(), TaskStage::Pending, progress.untouched);
                progress.rest = None;
                progress.untouched
            }),
        }
    }

    /// The job's unfinished tasks that have a row, or `only` that one even without.
    fn unfinished(&self, number: JobNo, only: Option<u32>) -> Vec<(u32, Task)> {
        let Some(live) = self.job_table.get(number) else { return Vec::new() };
        if let Some(index) = only.filter(|&index| live.is_untouched(index) && live.progress.rest.is_none()) {
            return vec![(index, live.progress.untouched_task())];
        }
        let chosen = live.tasks.range(only.unwrap_or(0)..=only.unwrap_or(u32::MAX));
        chosen.map(|(&index, task)| (index, task.clone())).collect()
    }
}
