//! Reads tasks, their output, and other facts about jobs that the API asks for.

use common::{Channel, JobNo};
use rusqlite::{OptionalExtension, params};
use scheduler::Task;
use uuid::Uuid;

use super::db::json_column;
use super::{Db, StoreError, StoredJob};

const SELECT_TASKS: &str = "SELECT task, value FROM tasks WHERE job = ? AND task >= ? ORDER BY task";

type StdoutAndStderr = (Vec<u8>, Vec<u8>);

/// One channel of an ended attempt's output, which is either in the store or in a file.
pub enum StoredOutput {
    Bytes(Vec<u8>),
    InFile,
}

impl Db {
    /// Returns the digests of the input manifests that jobs refer to.
    pub fn inputs(&self) -> Result<Vec<common::Digest>, StoreError> {
        let mut query = self.sql.prepare_cached("SELECT DISTINCT inputs FROM jobs WHERE inputs NOT NULL")?;
        Ok(query.query_map([], |row| row.get(0).map(common::Digest))?.collect::<Result<_, _>>()?)
    }

    /// Returns the number and the owner of the job with this UUID.
    pub fn submitted_as(&self, uuid: Uuid) -> Result<Option<(JobNo, u32)>, StoreError> {
        let mut query = self.sql.prepare_cached("SELECT number, uid FROM jobs WHERE uuid = ?")?;
        Ok(query.query_row([uuid.as_bytes()], |row| Ok((JobNo(row.get(0)?), row.get(1)?))).optional()?)
    }

    /// Reads up to `limit` tasks from the index `from`, including those that have no row of their own yet.
    pub fn tasks(&self, stored: &StoredJob, from: u32, limit: usize) -> Result<Vec<(u32, Task)>, StoreError> {
        let mut query = self.sql.prepare_cached(SELECT_TASKS)?;
        let mut rows = query.query_and_then(params![stored.job.spec.number.0, from], stored_task)?.peekable();
        let task = |index| {
            let row = rows.next_if(|row| !matches!(row, Ok((at, _)) if *at != index));
            row.unwrap_or_else(|| Ok((index, stored.progress.untouched_task())))
        };
        stored.job.tasks.iter_from(from).take(limit).map(task).collect()
    }

    /// Reads up to `limit` of the tasks that have a row, from the index `from`.
    pub fn touched(&self, job: JobNo, from: u32, limit: usize) -> Result<Vec<(u32, Task)>, StoreError> {
        let mut query = self.sql.prepare_cached(SELECT_TASKS)?;
        query.query_and_then(params![job.0, from], stored_task)?.take(limit).collect()
    }

    /// Reads the rows of the tasks that ended without success, or just that of the task `only`.
    pub fn unsuccessful(&self, number: JobNo, only: Option<u32>) -> Result<Vec<(u32, Task)>, StoreError> {
        let mut query = self.sql.prepare_cached(
            "SELECT task, value FROM tasks WHERE job = ? AND task BETWEEN ? AND ? AND ended",
        )?;
        let rows = query
            .query_and_then(params![number.0, only.unwrap_or(0), only.unwrap_or(u32::MAX)], stored_task)?;
        rows.filter(|row| !matches!(row, Ok((_, task)) if task.stage() == scheduler::TaskStage::Succeeded))
            .collect()
    }

    /// Reads both channels of an attempt that has ended. Returns `None` if they are in files.
    pub fn printed_inline(
        &self,
        job: JobNo,
        index: u32,
        attempt: u32,
    ) -> Result<Option<StdoutAndStderr>, StoreError> {
        let query = "SELECT stdout, stderr FROM outputs WHERE job = ? AND task = ? AND attempt = ?";
        let both = |row: &rusqlite::Row<'_>| Ok(Option::zip(row.get(0)?, row.get(1)?));
        let found =
            self.sql.prepare_cached(query)?.query_row(params![job.0, index, attempt], both).optional()?;
        Ok(found.unwrap_or_else(|| Some(StdoutAndStderr::default())))
    }

    /// Reads one channel. Returns `None` if the attempt has not ended, or printed nothing.
    pub fn printed(
        &self,
        job: JobNo,
        index: u32,
        attempt: u32,
        channel: Channel,
    ) -> Result<Option<StoredOutput>, StoreError> {
        let query = format!("SELECT {channel} FROM outputs WHERE job = ? AND task = ? AND attempt = ?");
        let printed = |row: &rusqlite::Row<'_>| {
            Ok(row.get::<_, Option<_>>(0)?.map_or(StoredOutput::InFile, StoredOutput::Bytes))
        };
        Ok(self.sql.prepare_cached(&query)?.query_row(params![job.0, index, attempt], printed).optional()?)
    }
}

fn stored_task(row: &rusqlite::Row<'_>) -> Result<(u32, Task), StoreError> {
    Ok((row.get(0)?, json_column(row, 1)?))
}
