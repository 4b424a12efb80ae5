//! A site's store: what has been synced, and nothing else.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::JobNo;
use scheduler::{Batch, Job, Key, Progress, Row, SiteRow, Task};

#[derive(Clone)]
pub struct Disk {
    pub site: SiteRow,
    pub rows: BTreeMap<Key, Row>,
}

impl Disk {
    pub(crate) fn new((site, rows): (SiteRow, Vec<Row>)) -> Self {
        Self { site, rows: rows.into_iter().map(|row| (row.key(), row)).collect() }
    }

    pub(crate) fn apply(&mut self, batch: &Batch) {
        self.site = batch.site;
        for (key, row) in &batch.changes {
            match row {
                Some(row) => self.rows.insert(key.clone(), row.clone()),
                None => self.rows.remove(key),
            };
        }
    }

    pub fn job(&self, number: JobNo) -> Option<(&Arc<Job>, &Progress)> {
        match (self.rows.get(&Key::Job(number))?, self.rows.get(&Key::Progress(number))?) {
            (Row::Job(job), Row::Progress(_, progress)) => Some((job, progress)),
            _ => None,
        }
    }

    pub fn jobs(&self) -> impl Iterator<Item = (&Arc<Job>, &Progress)> {
        self.rows.range(Key::Job(JobNo(0))..=Key::Job(JobNo(u64::MAX))).filter_map(|(key, _)| match key {
            Key::Job(number) => self.job(*number),
            _ => None,
        })
    }

    /// The job's tasks that have a row.
    pub fn tasks(&self, number: JobNo) -> impl Iterator<Item = (u32, &Task)> {
        self.rows.range(Key::Task(number, 0)..=Key::Task(number, u32::MAX)).filter_map(|(_, row)| match row {
            Row::Task(_, index, task) => Some((*index, task)),
            _ => None,
        })
    }
}
