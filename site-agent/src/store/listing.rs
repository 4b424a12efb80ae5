//! Lists the jobs that match a filter, always by walking an index.

use api::{Counts, State};
use common::JobNo;
use rusqlite::params;
use scheduler::{JobProgress, TaskStage};

use super::{Db, StoreError, StoredJob};

/// The most jobs that one call looks at, since commits wait meanwhile.
const MAX_SCANNED_JOBS: usize = 10_000;

/// The conditions that a listed job must meet.
#[derive(Clone, Debug, Default)]
pub struct JobFilter {
    pub uid: Option<u32>,
    /// Whether to list only unfinished jobs.
    pub active: bool,
    /// The store does not know which sites are unreachable, so it may also find jobs that are not in this state.
    pub state: Option<State>,
    /// Text that the job's name must contain.
    pub name: Option<String>,
    pub user: Option<String>,
}

impl Db {
    /// Returns up to `limit` jobs, newest first. If there may be more, it also returns the `before` to continue
    /// from.
    pub fn jobs(
        &self,
        filter: &JobFilter,
        before: u64,
        limit: usize,
    ) -> Result<(Vec<StoredJob>, Option<u64>), StoreError> {
        let mut query = self.sql.prepare_cached(&filter.query())?;
        let JobFilter { uid, state, name, user, .. } = filter;
        // To the store, a suspended task is running.
        let state =
            state.map(|state| if state == State::Suspended { State::Running } else { state }.to_string());
        let mut rows = query.query(params![uid, state, name, user, before.min(i64::MAX as u64)])?;
        let mut jobs = Vec::new();
        let mut seen = 0;
        while let Some(row) = rows.next()? {
            let number = row.get(0)?;
            if row.get(1)? {
                jobs.extend(self.job(JobNo(number))?);
            }
            seen += 1;
            if jobs.len() == limit || seen == MAX_SCANNED_JOBS {
                return Ok((jobs, Some(number)));
            }
        }
        Ok((jobs, None))
    }
}

impl JobFilter {
    /// Builds SQL that walks one index, and yields each job's number and whether it passes the rest of the filter.
    fn query(&self) -> String {
        let by_progress = match self.state {
            // A job can be unreachable only once a task has been placed, and every such job is in this index.
            Some(State::Unreachable) => Some(("needed", "entangled")),
            Some(_) => Some(("by_state", "state = ?2")),
            None => self.active.then_some(("unfinished", "NOT ended")),
        };
        let by_text = [(&self.name, "instr(name, ?3) > 0"), (&self.user, "user = ?4")];
        let mut rest: Vec<_> =
            by_text.iter().filter(|(given, _)| given.is_some()).map(|&(_, test)| test).collect();
        let (from, walked) = match by_progress {
            Some((index, test)) => {
                if self.uid.is_some() {
                    rest.push("uid = ?1");
                }
                let join =
                    if rest.is_empty() { "" } else { "CROSS JOIN jobs INDEXED BY listed USING (number)" };
                (format!("progress INDEXED BY {index} {join}"), test)
            }
            None if self.uid.is_some() => ("jobs INDEXED BY jobs_by_uid".into(), "uid = ?1"),
            None => ("jobs INDEXED BY listed".into(), "TRUE"),
        };
        rest.push(if self.active && self.state.is_some_and(State::has_ended) { "FALSE" } else { "TRUE" });
        let passes = rest.join(" AND ");
        format!("SELECT number, {passes} FROM {from} WHERE {walked} AND number < ?5 ORDER BY number DESC")
    }
}

/// Counts a job's tasks by state. The store does not know which sites are unreachable, so no task is counted as
/// that.
pub fn counts(progress: &JobProgress) -> Counts {
    Counts {
        pending: progress.count(TaskStage::Pending),
        running: progress.count(TaskStage::Running),
        succeeded: progress.count(TaskStage::Succeeded),
        failed: progress.count(TaskStage::Failed),
        cancelled: progress.count(TaskStage::Cancelled),
        lost: progress.count(TaskStage::Lost),
        ..Counts::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_filter_walks_an_index_and_none_sorts() {
        let sql = rusqlite::Connection::open_in_memory().unwrap();
        sql.execute_batch(super::super::schema::SCHEMA).unwrap();
        for state in [None, Some(State::Failed), Some(State::Unreachable)] {
            for bits in 0..16 {
                let text = |bit: u32| (bits & bit != 0).then(String::new);
                let filter = JobFilter {
                    state,
                    name: text(1),
                    user: text(2),
                    uid: text(4).and(Some(0)),
                    active: bits > 7,
                };
                let mut plan = sql.prepare(&format!("EXPLAIN QUERY PLAN {}", filter.query())).unwrap();
                for step in plan.query_map([0; 5], |row| row.get::<_, String>(3)).unwrap().map(Result::unwrap)
                {
                    assert!(step.starts_with("SEARCH") && step.contains("INDEX"), "{filter:?}: {step}");
                }
            }
        }
    }
}
