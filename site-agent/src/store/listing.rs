//! Finds the jobs that a filter picks, by an index wherever one can serve.

use api::{Counts, State};
use common::JobNo;
use rusqlite::params;
use scheduler::{JobProgress, TaskStage};

use super::{Db, StoreError, StoredJob};

/// Jobs passed over in one step, since commits wait meanwhile.
const MAX_SCANNED_JOBS: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub struct JobFilter {
    pub uid: Option<u32>,
    pub active: bool,
    /// The store does not know what is out of reach, so it may find more than are in this state.
    pub state: Option<State>,
    /// Part of the name.
    pub name: Option<String>,
    pub user: Option<String>,
}

impl Db {
    /// Up to `limit` jobs, newest first, and the `before` to go on from if there may be more.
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
        let (mut jobs, mut seen) = (Vec::new(), 0);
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
    /// Walks one index, and gives each job's number and whether it passes the rest of the filter.
    fn query(&self) -> String {
        let by_progress = match self.state {
            // Each has had a task placed.
            Some(State::Unreachable) => Some(("needed", "entangled")),
            Some(_) => Some(("by_state", "state = ?2")),
            None => self.active.then_some(("unfinished", "NOT ended")),
        };
        let by_text = [(&self.name, "instr(name, ?3) > 0"), (&self.user, "user = ?4")];
        let mut rest: Vec<_> =
            by_text.iter().filter(|(given, _)| given.is_some()).map(|&(_, test)| test).collect();
        let (from, walked) = match by_progress {
            Some((index, test)) => {
                rest.extend(self.uid.map(|_| "uid = ?1"));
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

/// As the store knows them, with none out of reach.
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
        sql.execute_batch(super::super::db::SCHEMA).unwrap();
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
