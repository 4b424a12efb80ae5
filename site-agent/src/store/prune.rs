//! Deletes ended jobs, in steps short enough not to hold up commits.

use std::collections::BTreeSet;
use std::time::Duration;

use common::{JobNo, WallTime};
use rusqlite::{Connection, OptionalExtension, params};

use super::{Db, StoreError};

/// How many jobs, or rows of one job, are deleted in one step.
const ROWS_PER_STEP: usize = 5_000;

/// Says which ended jobs are deleted. A job is deleted if either the rule of age or the rule of task count says so.
#[derive(Clone, Copy, Debug)]
pub struct RetentionRule {
    /// The current time, for the rule of age.
    pub now: WallTime,
    /// The rule of age: a job is deleted if it ended this long before `now`, and this long before the `spared`
    /// latest jobs ended.
    pub age: Duration,
    /// The rule of age never deletes this many of the latest jobs. So a wall clock that is ahead deletes nothing
    /// until that many jobs have ended by it.
    pub spared: usize,
    /// The rule of task count: a job is deleted if the jobs that ended after it have this many tasks.
    pub tasks: u64,
    /// The rule of task count deletes only jobs that ended by this time.
    pub settled_by: WallTime,
}

impl Db {
    /// Returns the jobs that the rule deletes, in batches for [`Db::prune`].
    pub fn expired(&self, rule: RetentionRule) -> Result<Vec<Vec<JobNo>>, StoreError> {
        Ok(expired(&self.sql, rule)?.chunks(ROWS_PER_STEP).map(<[JobNo]>::to_vec).collect())
    }

    /// Returns the uids of the users who own these jobs.
    pub fn owners(&self, jobs: &[JobNo]) -> Result<BTreeSet<u32>, StoreError> {
        let mut query = self.sql.prepare_cached("SELECT uid FROM jobs WHERE number = ?")?;
        let owners =
            jobs.iter().filter_map(|job| query.query_row([job.0], |row| row.get(0)).optional().transpose());
        Ok(owners.collect::<Result<_, _>>()?)
    }

    /// Removes the jobs from view at once. [`Db::clear_pruned`] deletes their tasks, lines and output later.
    pub fn prune(&self, jobs: &[JobNo]) -> Result<(), StoreError> {
        let transaction = self.sql.unchecked_transaction()?;
        let mut environments = BTreeSet::new();
        for job in jobs {
            let mut delete = transaction.prepare_cached("DELETE FROM jobs WHERE number = ? RETURNING env")?;
            environments.extend(delete.query_row([job.0], |row| row.get::<_, i64>(0)).optional()?);
        }
        for env in environments {
            let unused =
                "DELETE FROM environments WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM jobs WHERE env = ?1)";
            transaction.prepare_cached(unused)?.execute([env])?;
        }
        for statement in ["DELETE FROM progress WHERE number = ?", "REPLACE INTO pruned VALUES (?)"] {
            let mut statement = transaction.prepare(statement)?;
            for job in jobs {
                statement.execute([job.0])?;
            }
        }
        Ok(transaction.commit()?)
    }

    /// Deletes one step's worth of the rows of pruned jobs, and returns whether more may be left. `unlink` is
    /// called with the job, task and attempt of each output that is kept in files.
    pub fn clear_pruned(&self, unlink: impl Fn(JobNo, u32, u32)) -> Result<bool, StoreError> {
        let transaction = self.sql.unchecked_transaction()?;
        let mut pruned = transaction.prepare_cached("SELECT number FROM pruned LIMIT ?")?;
        let jobs: Vec<u64> =
            pruned.query_map([ROWS_PER_STEP], |row| row.get(0))?.collect::<Result<_, _>>()?;
        drop(pruned);
        let mut budget = ROWS_PER_STEP;
        for &job in &jobs {
            let delete = |table| {
                format!(
                    "DELETE FROM {table} WHERE job = ?1 AND task IN (SELECT task FROM {table} WHERE job = ?1 LIMIT ?2)"
                )
            };
            let mut outputs = transaction
                .prepare_cached(&format!("{} RETURNING task, attempt, stdout IS NULL", delete("outputs")))?;
            for row in
                outputs.query_map(params![job, budget], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?
            {
                budget = budget.saturating_sub(1);
                if let (task, attempt, true) = row? {
                    unlink(JobNo(job), task, attempt);
                }
            }
            for table in ["tasks", "lines"] {
                budget -= transaction.prepare_cached(&delete(table))?.execute(params![job, budget])?;
            }
            if budget == 0 {
                break;
            }
            transaction.prepare_cached("DELETE FROM pruned WHERE number = ?")?.execute([job])?;
        }
        transaction.commit()?;
        Ok(!jobs.is_empty())
    }
}

fn expired(sql: &Connection, rule: RetentionRule) -> Result<Vec<JobNo>, StoreError> {
    // The highest numbers are spared too, since a job that ended while the clock was behind looks old.
    let highest: Option<u64> = sql
        .prepare_cached("SELECT number FROM progress WHERE ended ORDER BY number DESC LIMIT 1 OFFSET ?")?
        .query_row([rule.spared], |row| row.get(0))
        .optional()?;
    let mut query = sql.prepare_cached(
        "SELECT number, ended, size FROM progress WHERE ended ORDER BY ended DESC, number DESC",
    )?;
    let rows = query.query_map([], |row| Ok((row.get(0)?, WallTime(row.get(1)?), row.get::<_, u64>(2)?)))?;
    let mut expired = Vec::new();
    let mut later_tasks = 0;
    let mut since = rule.now;
    for (later, row) in rows.enumerate() {
        let (number, ended, size) = row?;
        if later < rule.spared {
            since = since.min(ended);
        }
        let is_old = later >= rule.spared && Some(number) <= highest && ended + rule.age <= since;
        if is_old || later_tasks >= rule.tasks && ended <= rule.settled_by {
            expired.push(JobNo(number));
        }
        later_tasks += size;
    }
    Ok(expired)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns which jobs are deleted at `now`, of those numbered from 1 that ended at these times. Two are spared.
    fn pruned(ends: &[u64], now: u64) -> Vec<u64> {
        let sql = Connection::open_in_memory().unwrap();
        sql.execute_batch(super::super::schema::SCHEMA).unwrap();
        for (number, ended) in (1..).zip(ends) {
            sql.execute("INSERT INTO progress VALUES (?, ?, 1, 0, '', '')", params![number, ended]).unwrap();
        }
        let age = Duration::from_millis(30);
        let rule =
            RetentionRule { now: WallTime(now), age, spared: 2, tasks: u64::MAX, settled_by: WallTime(0) };
        expired(&sql, rule).unwrap().into_iter().map(|job| job.0).collect()
    }

    #[test]
    fn a_clock_that_is_ahead_prunes_no_more_than_one_that_is_right() {
        assert_eq!(pruned(&[100, 190, 200, 210], 210), [1]);
        assert_eq!(pruned(&[100, 190, 200, 210, 9_000], 9_000), [1]);
    }

    #[test]
    fn a_recent_job_that_ended_while_the_clock_was_behind_is_kept() {
        assert_eq!(pruned(&[100, 190, 200, 210, 1], 220), [1]);
    }
}
