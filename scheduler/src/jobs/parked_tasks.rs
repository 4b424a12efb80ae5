//! This site's tasks that a cluster or a shortage keeps from starting. They are not stored, since their sites
//! report them again.

use std::collections::BTreeMap;

use common::cause::StartDelay;
use common::{JobNo, SiteId, TaskSize, Time};
use policy::MoveEstimate;
use uuid::Uuid;

/// A task that its site has accepted, and cannot start yet.
pub(crate) struct ParkedTask {
    pub site: SiteId,
    pub since: Time,
    pub why: StartDelay,
    pub may_move: bool,
    /// Another site has given it back before.
    pub was_returned: bool,
}

/// A parked task is being taken back for a site that has room.
#[derive(Clone, Copy)]
pub(crate) struct PendingRecall {
    pub to: SiteId,
    pub job: Uuid,
    pub task_size: TaskSize,
    /// The generation of that site's store, for the offer that follows.
    pub generation: u64,
    pub estimate: MoveEstimate,
    pub until: Time,
}

#[derive(Default)]
pub(crate) struct ParkedTasks {
    parked: BTreeMap<(JobNo, u32), ParkedTask>,
    /// How many of them each cluster has.
    counts: BTreeMap<SiteId, usize>,
    recalls: BTreeMap<(JobNo, u32), PendingRecall>,
}

impl ParkedTasks {
    pub fn has_any_but_at(&self, site: SiteId) -> bool {
        self.counts.keys().any(|&at| at != site)
    }

    /// A job's parked tasks, or `only` one.
    pub fn of(&self, job: JobNo, only: Option<u32>) -> impl Iterator<Item = (u32, &ParkedTask)> {
        let tasks = (job, only.unwrap_or(0))..=(job, only.unwrap_or(u32::MAX));
        self.parked.range(tasks).map(|(&(_, index), parked)| (index, parked))
    }

    /// A job's parked tasks that may move, and are not being recalled already.
    pub fn staying(&self, job: JobNo) -> impl Iterator<Item = (u32, &ParkedTask)> {
        self.of(job, None)
            .filter(move |&(index, parked)| parked.may_move && !self.recalls.contains_key(&(job, index)))
    }

    pub fn is_bound_for(&self, site: SiteId) -> bool {
        self.recalls.values().any(|recall| recall.to == site)
    }

    pub fn recalls_for(&self, to: SiteId, job: Uuid) -> Vec<(JobNo, u32, TaskSize)> {
        let chosen = self.recalls.iter().filter(|(_, it)| (it.to, it.job) == (to, job));
        chosen.map(|(&(number, index), it)| (number, index, it.task_size)).collect()
    }

    pub fn begin_recall(&mut self, job: JobNo, index: u32, recall: PendingRecall) {
        self.recalls.insert((job, index), recall);
    }

    pub fn take_recall(&mut self, job: JobNo, index: u32) -> Option<PendingRecall> {
        self.recalls.remove(&(job, index))
    }

    pub fn expire(&mut self, now: Time) {
        self.recalls.retain(|_, recall| now < recall.until);
    }

    pub(super) fn insert(&mut self, job: JobNo, index: u32, parked: ParkedTask) {
        let site = parked.site;
        if self.parked.insert((job, index), parked).is_none() {
            *self.counts.entry(site).or_default() += 1;
        }
    }

    /// Returns whether the task was parked.
    pub(super) fn remove(&mut self, job: JobNo, index: u32) -> bool {
        let Some(ParkedTask { site, .. }) = self.parked.remove(&(job, index)) else { return false };
        self.take_recall(job, index);
        self.counts.entry(site).and_modify(|count| *count -= 1);
        self.counts.retain(|_, count| *count > 0);
        true
    }
}
