//! Stands in for a site's SQLite store.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::JobNo;
use scheduler::{Job, JobProgress, Row, RowKey, SiteRow, Task, WriteBatch};

/// The rows that a site has synced, and nothing that is still in flight.
#[derive(Clone)]
pub struct SimulatedStore {
    pub site: SiteRow,
    pub rows: BTreeMap<RowKey, Row>,
}

impl SimulatedStore {
    pub(crate) fn new((site, rows): (SiteRow, Vec<Row>)) -> Self {
        Self { site, rows: rows.into_iter().map(|row| (row.key(), row)).collect() }
    }

    pub(crate) fn apply(&mut self, batch: &WriteBatch) {
        self.site = batch.site;
        for (key, row) in &batch.changes {
            match row {
                Some(row) => self.rows.insert(key.clone(), row.clone()),
                None => self.rows.remove(key),
            };
        }
    }

    pub fn job(&self, number: JobNo) -> Option<(&Arc<Job>, &JobProgress)> {
        match (self.rows.get(&RowKey::Job(number))?, self.rows.get(&RowKey::Progress(number))?) {
            (Row::Job(job), Row::Progress(_, progress)) => Some((job, progress)),
            _ => None,
        }
    }

    pub fn jobs(&self) -> impl Iterator<Item = (&Arc<Job>, &JobProgress)> {
        self.rows.range(RowKey::Job(JobNo(0))..=RowKey::Job(JobNo(u64::MAX))).filter_map(|(key, _)| match key
        {
            RowKey::Job(number) => self.job(*number),
            _ => None,
        })
    }

    /// Lists those of the job's tasks that have a row.
    pub fn tasks(&self, number: JobNo) -> impl Iterator<Item = (u32, &Task)> {
        self.rows.range(RowKey::Task(number, 0)..=RowKey::Task(number, u32::MAX)).filter_map(|(_, row)| {
            match row {
                Row::Task(_, index, task) => Some((*index, task)),
                _ => None,
            }
        })
    }
}
