//! What the API reads from the store.

use std::sync::Arc;

use common::{Channel, JobNo};
use rusqlite::{Connection, OptionalExtension, params};
use scheduler::{Job, Progress, Task};
use uuid::Uuid;

use super::db::value;
use super::{Db, StoreError};

#[derive(Clone)]
pub struct StoredJob {
    pub job: Arc<Job>,
    pub progress: Progress,
}

/// Where an ended attempt's output is.
pub enum Printed {
    Bytes(Vec<u8>),
    InFile,
}

impl Db {
    pub fn job(&self, number: JobNo) -> Result<Option<StoredJob>, StoreError> {
        let query =
            "SELECT jobs.value, progress.value FROM jobs JOIN progress USING (number) WHERE number = ?";
        self.sql.prepare_cached(query)?.query_and_then([number.0], stored_job)?.next().transpose()
    }

    /// Newest first. `uid` keeps one user's.
    pub fn jobs(
        &self,
        before: u64,
        limit: usize,
        active: bool,
        uid: Option<u32>,
    ) -> Result<Vec<StoredJob>, StoreError> {
        let query = format!(
            "SELECT jobs.value, progress.value FROM progress CROSS JOIN jobs USING (number)
             WHERE number < ?1 AND (?2 IS NULL OR uid = ?2) {} ORDER BY number DESC LIMIT ?3",
            if active { "AND NOT ended" } else { "" },
        );
        let before = before.min(i64::MAX as u64);
        self.sql.prepare_cached(&query)?.query_and_then(params![before, uid, limit], stored_job)?.collect()
    }

    /// The manifests that jobs refer to.
    pub fn inputs(&self) -> Result<Vec<common::Digest>, StoreError> {
        let mut query = self.sql.prepare_cached("SELECT DISTINCT inputs FROM jobs WHERE inputs NOT NULL")?;
        Ok(query.query_map([], |row| row.get(0).map(common::Digest))?.collect::<Result<_, _>>()?)
    }

    /// The number and the owner of the job with this UUID.
    pub fn submitted_as(&self, uuid: Uuid) -> Result<Option<(JobNo, u32)>, StoreError> {
        let mut query = self.sql.prepare_cached("SELECT number, uid FROM jobs WHERE uuid = ?")?;
        Ok(query.query_row([uuid.as_bytes()], |row| Ok((JobNo(row.get(0)?), row.get(1)?))).optional()?)
    }

    /// Up to `limit` tasks from the index `from`, with or without a row of their own.
    pub fn tasks(&self, stored: &StoredJob, from: u32, limit: usize) -> Result<Vec<(u32, Task)>, StoreError> {
        let mut query = self
            .sql
            .prepare_cached("SELECT task, value FROM tasks WHERE job = ? AND task >= ? ORDER BY task")?;
        let mut rows = query.query_and_then(params![stored.job.spec.number.0, from], stored_task)?.peekable();
        let task = |index| {
            let row = rows.next_if(|row| !matches!(row, Ok((at, _)) if *at != index));
            row.unwrap_or_else(|| Ok((index, stored.progress.untouched_task())))
        };
        stored.job.tasks.iter_from(from).take(limit).map(task).collect()
    }

    /// The `--each-line` lines of up to `limit` tasks, from the index `from`.
    pub fn lines(&self, job: &Job, from: u32, limit: usize) -> Result<Vec<String>, StoreError> {
        lines(&self.sql, job, from, limit)
    }

    pub fn with_lines(&self, job: Arc<Job>) -> Result<Arc<Job>, StoreError> {
        with_lines(&self.sql, job)
    }

    /// The rows of tasks that ended without success.
    pub fn unsuccessful(&self, number: JobNo, only: Option<u32>) -> Result<Vec<(u32, Task)>, StoreError> {
        let mut query = self.sql.prepare_cached(
            "SELECT task, value FROM tasks WHERE job = ? AND task BETWEEN ? AND ? AND ended",
        )?;
        let rows = query
            .query_and_then(params![number.0, only.unwrap_or(0), only.unwrap_or(u32::MAX)], stored_task)?;
        rows.filter(|row| !matches!(row, Ok((_, task)) if task.stage() == scheduler::Stage::Succeeded))
            .collect()
    }

    /// `None` if the attempt has not ended, or printed nothing.
    pub fn printed(
        &self,
        job: JobNo,
        index: u32,
        attempt: u32,
        channel: Channel,
    ) -> Result<Option<Printed>, StoreError> {
        let query = format!("SELECT {channel} FROM outputs WHERE job = ? AND task = ? AND attempt = ?");
        let printed =
            |row: &rusqlite::Row<'_>| Ok(row.get::<_, Option<_>>(0)?.map_or(Printed::InFile, Printed::Bytes));
        Ok(self.sql.prepare_cached(&query)?.query_row(params![job.0, index, attempt], printed).optional()?)
    }
}

pub(super) fn with_lines(sql: &Connection, mut job: Arc<Job>) -> Result<Arc<Job>, StoreError> {
    if job.has_lines {
        Arc::make_mut(&mut job).lines = lines(sql, &job, 0, u32::MAX as usize)?.into();
    }
    Ok(job)
}

fn lines(sql: &Connection, job: &Job, from: u32, limit: usize) -> Result<Vec<String>, StoreError> {
    let mut query =
        sql.prepare_cached("SELECT line FROM lines WHERE job = ? AND task >= ? ORDER BY task LIMIT ?")?;
    Ok(query
        .query_map(params![job.spec.number.0, from, limit], |row| row.get(0))?
        .collect::<Result<_, _>>()?)
}

fn stored_job(row: &rusqlite::Row<'_>) -> Result<StoredJob, StoreError> {
    Ok(StoredJob { job: value(row, 0)?, progress: value(row, 1)? })
}

fn stored_task(row: &rusqlite::Row<'_>) -> Result<(u32, Task), StoreError> {
    Ok((row.get(0)?, value(row, 1)?))
}
