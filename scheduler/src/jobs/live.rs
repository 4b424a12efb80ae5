//! One unfinished job in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use common::{JobNo, Shape, SiteId};
use policy::{Class, Reach, Typical, Waiting};

use super::{Job, Phase, Progress, Task};

pub(crate) struct LiveJob {
    pub job: Arc<Job>,
    pub(super) bytes: u64,
    pub progress: Progress,
    /// Unfinished tasks that have a row.
    pub tasks: BTreeMap<u32, Task>,
    /// Those of them that wait, by where they may go.
    pub(super) waiting: BTreeMap<Reach, BTreeSet<u32>>,
    /// The jobs that it follows, and that have not ended.
    pub parents: BTreeSet<JobNo>,
    pub reach: Reach,
    pub typical: Typical,
    pub repute: BTreeMap<SiteId, Repute>,
}

/// How one other site has done with one job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Repute {
    Proven,
    /// It has failed this many tasks, and finished none.
    Failing(u32),
    /// It gets no more of them, for this reason.
    Barred(String),
}

impl LiveJob {
    pub fn class(&self) -> Class {
        Class { kit: self.job.spec.kit.clone(), reach: self.reach }
    }

    pub fn shape(&self) -> Shape {
        let Job { ref spec, estimate, .. } = *self.job;
        let typical = self.typical.get().or(estimate);
        Shape { size: spec.kit.resources, estimate: estimate.or(spec.time_limit), typical }
    }

    /// Whether the task exists, and nothing has happened to it alone.
    pub fn is_untouched(&self, index: u32) -> bool {
        u64::from(index) >= self.progress.next
            && self.job.tasks.contains(index)
            && !self.progress.skipped.contains(index)
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting.values().any(|set| !set.is_empty())
            || self.progress.rest.is_none() && self.progress.untouched > 0
    }

    /// How many more of its tasks may be given a site now.
    pub fn allowance(&self) -> u64 {
        let blocked = !self.parents.is_empty() || !self.job.late_inputs.is_empty();
        let placed = self.tasks.len() - self.waiting.values().map(BTreeSet::len).sum::<usize>();
        match self.job.at_once {
            _ if blocked || self.progress.held || self.progress.paused => 0,
            Some(most) => u64::from(most).saturating_sub(placed as u64),
            None => u64::MAX,
        }
    }

    /// What the queue should hold for it, with no more than `allowance` tasks in all.
    pub(super) fn entries(&self, mut allowance: u64) -> impl Iterator<Item = Waiting> {
        let reaches = [Reach::Home].into_iter().chain((self.reach != Reach::Home).then_some(self.reach));
        reaches.map(move |reach| {
            let untouched =
                if reach == self.reach && self.progress.rest.is_none() { self.progress.untouched } else { 0 };
            let tasks = allowance.min(untouched + self.waiting.get(&reach).map_or(0, |set| set.len() as u64));
            allowance -= tasks;
            Waiting {
                job: self.job.spec.number,
                reach,
                shape: self.shape(),
                tasks,
                priority: self.progress.priority,
            }
        })
    }

    pub(super) fn waiting(&self) -> Vec<u32> {
        self.waiting.values().flatten().copied().collect()
    }

    pub(super) fn reach_of(&self, task: &Task) -> Option<Reach> {
        match task.phase {
            Phase::Waiting { homebound } => Some(if homebound { Reach::Home } else { self.reach }),
            _ => None,
        }
    }
}
