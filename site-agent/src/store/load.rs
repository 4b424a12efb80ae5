//! Reads the rows that a site starts from, and then the rest of its waiting jobs in pages.

use std::collections::BTreeSet;
use std::sync::Arc;

use common::JobNo;
use rusqlite::OptionalExtension;
use scheduler::{Job, JobProgress, Row};

use super::db::json_column;
use super::jobs::SELECT_JOBS;
use super::{Db, StoreError, StoredJob};

/// Some unfinished jobs, in the order of their numbers.
pub struct JobPage {
    pub jobs: Vec<(Arc<Job>, JobProgress)>,
    /// Where the following page starts, if there is one.
    pub next: Option<JobNo>,
}

impl Db {
    /// Reads up to `limit` unfinished jobs from the number `from`, with their lines.
    pub fn page(&self, from: JobNo, limit: usize) -> Result<JobPage, StoreError> {
        let query = format!("{SELECT_JOBS} WHERE number >= ? AND NOT ended ORDER BY number");
        let mut query = self.sql.prepare_cached(&query)?;
        let mut jobs = Vec::new();
        for stored in query.query_and_then([from.0], |row| self.stored_job(row))? {
            let StoredJob { job, progress } = stored?;
            if jobs.len() == limit {
                return Ok(JobPage { jobs, next: Some(job.spec.number) });
            }
            jobs.push((self.with_lines(job)?, progress));
        }
        Ok(JobPage { jobs, next: None })
    }

    /// Reads the rows that a site starts from. This leaves out ended jobs and tasks, and all but the `first` few of
    /// the jobs that can be paged in later. It also returns the number at which paging should start.
    pub(super) fn load(&self, first: usize) -> Result<(Vec<Row>, Option<JobNo>), StoreError> {
        let mut state = self.sql.prepare("SELECT value FROM state UNION ALL SELECT value FROM runs")?;
        let mut rows: Vec<Row> =
            state.query_and_then([], |row| json_column(row, 0))?.collect::<Result<_, _>>()?;
        let JobPage { mut jobs, next } = self.page(JobNo(0), first)?;
        if let Some(next) = next {
            jobs.extend(self.needed_at_start(next)?);
        }
        let mut tasks = self.sql.prepare("SELECT task, value FROM tasks WHERE job = ? AND NOT ended")?;
        for (job, progress) in jobs {
            let number = job.spec.number;
            let mut found = tasks.query([number.0])?;
            while let Some(row) = found.next()? {
                rows.push(Row::Task(number, row.get(0)?, json_column(row, 1)?));
            }
            rows.extend([Row::Job(job), Row::Progress(number, progress)]);
        }
        Ok((rows, next))
    }

    /// Reads the jobs from the number `from` that a site cannot start without, and the unfinished jobs that they
    /// depend on.
    fn needed_at_start(&self, from: JobNo) -> Result<Vec<(Arc<Job>, JobProgress)>, StoreError> {
        let mut query = self.sql.prepare("SELECT number FROM progress WHERE entangled AND number >= ?")?;
        let mut wanted: BTreeSet<_> =
            query.query_map([from.0], |row| row.get(0).map(JobNo))?.collect::<Result<_, _>>()?;
        let mut unfinished = self.sql.prepare("SELECT 1 FROM progress WHERE number = ? AND NOT ended")?;
        let mut jobs = Vec::new();
        // Parents have lower numbers, so none is met twice.
        while let Some(number) = wanted.pop_last() {
            if unfinished.query_row([number.0], |_| Ok(())).optional()?.is_some()
                && let Some(StoredJob { job, progress }) = self.job(number)?
            {
                wanted.extend(job.after.iter().filter(|parent| (from..number).contains(parent)));
                jobs.push((self.with_lines(job)?, progress));
            }
        }
        Ok(jobs)
    }
}
