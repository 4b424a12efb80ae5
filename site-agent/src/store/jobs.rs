//! Reads and writes a job: its own row, the environment that it shares with others, and its `--each-line` lines.

use std::sync::Arc;

use common::{Environment, JobNo, JobSpec};
use ring::digest::{SHA256, digest};
use rusqlite::{Connection, OptionalExtension, params};
use scheduler::{Job, JobProgress};
use serde_json::to_string as json;

use super::db::json_column;
use super::{Db, StoreError};

const LINES_PER_ROW: usize = 256;
/// When the cache holds this many environments, it is emptied.
const MAX_CACHED_ENVIRONMENTS: usize = 64;

/// Selects the columns that [`Db::stored_job`] expects.
pub(super) const SELECT_JOBS: &str =
    "SELECT jobs.value, progress.value, env FROM progress CROSS JOIN jobs USING (number)";

/// A job and its progress, as last committed. Its lines are read separately.
#[derive(Clone)]
pub struct StoredJob {
    pub job: Arc<Job>,
    pub progress: JobProgress,
}

impl Db {
    pub fn job(&self, number: JobNo) -> Result<Option<StoredJob>, StoreError> {
        self.job_of(None, number)
    }

    /// Reads a job. If `uid` is given, another user's job is neither parsed nor returned.
    pub fn job_of(&self, uid: Option<u32>, number: JobNo) -> Result<Option<StoredJob>, StoreError> {
        let mut query =
            self.sql.prepare_cached(&format!("{SELECT_JOBS} WHERE number = ? AND uid = ifnull(?, uid)"))?;
        query.query_and_then(params![number.0, uid], |row| self.stored_job(row))?.next().transpose()
    }

    /// Reads the `--each-line` lines of up to `limit` tasks, from the index `from`.
    pub fn lines(&self, job: &Job, from: u32, limit: usize) -> Result<Vec<String>, StoreError> {
        let skip = from.saturating_sub(1) as usize % LINES_PER_ROW;
        let mut query =
            self.sql.prepare_cached("SELECT value FROM lines WHERE job = ? AND task >= ? ORDER BY task")?;
        let mut rows = query.query(params![job.spec.number.0, from - skip as u32])?;
        let mut lines = Vec::new();
        while lines.len().saturating_sub(skip) < limit
            && let Some(row) = rows.next()?
        {
            lines.extend(json_column::<Vec<String>>(row, 0)?);
        }
        Ok(lines.into_iter().skip(skip).take(limit).collect())
    }

    pub fn with_lines(&self, mut job: Arc<Job>) -> Result<Arc<Job>, StoreError> {
        if job.has_lines {
            Arc::make_mut(&mut job).lines = self.lines(&job, 0, usize::MAX)?.into();
        }
        Ok(job)
    }

    pub(super) fn stored_job(&self, row: &rusqlite::Row<'_>) -> Result<StoredJob, StoreError> {
        let mut job: Job = json_column(row, 0)?;
        Arc::make_mut(&mut job.spec).env = self.environment(row.get(2)?)?;
        Ok(StoredJob { job: job.into(), progress: json_column(row, 1)? })
    }

    fn environment(&self, id: i64) -> Result<Environment, StoreError> {
        let mut cache = self.environments.borrow_mut();
        if let Some(env) = cache.get(&id) {
            return Ok(env.clone());
        }
        let mut query = self.sql.prepare_cached("SELECT value FROM environments WHERE id = ?")?;
        let env = query.query_and_then([id], |row| json_column::<Environment>(row, 0))?.next();
        let env = env.ok_or_else(|| StoreError::Damaged("a job's environment is missing".into()))??;
        if cache.len() >= MAX_CACHED_ENVIRONMENTS {
            cache.clear();
        }
        Ok(cache.entry(id).or_insert(env).clone())
    }
}

pub(super) fn write_job(sql: &Connection, job: &Job) -> Result<usize, StoreError> {
    let spec = &job.spec;
    for (first, bundle) in (1u32..).step_by(LINES_PER_ROW).zip(job.lines.chunks(LINES_PER_ROW)) {
        let mut add = sql.prepare_cached("REPLACE INTO lines VALUES (?, ?, ?)")?;
        add.execute(params![spec.number.0, first, json(bundle)?])?;
    }
    let bare = JobSpec { env: Environment::default(), ..JobSpec::clone(spec) };
    Ok(sql.prepare_cached("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?.execute(params![
        spec.number.0,
        job.sources.as_ref().and_then(|sources| sources.submitted_as).unwrap_or(spec.uuid).as_bytes(),
        spec.user.uid,
        spec.inputs.map(|it| it.0),
        write_environment(sql, &spec.env)?,
        job.name,
        spec.user.name,
        json(&Job { spec: bare.into(), ..job.clone() })?
    ])?)
}

fn write_environment(sql: &Connection, env: &Environment) -> Result<i64, StoreError> {
    let text = json(env)?;
    let hash = digest(&SHA256, text.as_bytes());
    let mut find = sql.prepare_cached("SELECT id FROM environments WHERE hash = ?")?;
    if let Some(id) = find.query_row([hash.as_ref()], |row| row.get(0)).optional()? {
        return Ok(id);
    }
    let mut add = sql.prepare_cached("INSERT INTO environments (hash, value) VALUES (?, ?)")?;
    Ok(add.insert(params![hash.as_ref(), text])?)
}
