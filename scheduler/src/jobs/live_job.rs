//! One unfinished job in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use common::{JobNo, SiteId, TaskSize, Time};
use policy::sharing::TaskGroup;
use policy::{
    AllowedSites, MoveEstimate, PlacementClass, QueueEntry, RunTimeHistory, SimilarityKey, SimilarityKeys,
    TypicalRunTime,
};

use super::site_failures::JobHistoryAtSite;
use super::{Job, JobProgress, Task, TaskPhase};

/// An unfinished job, with its unfinished tasks and what the queue needs to know of it.
pub(crate) struct LiveJob {
    pub job: Arc<Job>,
    pub(super) bytes: u64,
    pub progress: JobProgress,
    /// Unfinished tasks that have a row.
    pub tasks: BTreeMap<u32, Task>,
    /// Those of them that wait, by where they may go.
    pub(super) waiting: BTreeMap<AllowedSites, BTreeSet<u32>>,
    /// How many of them are [`TaskPhase::Undecided`]. Those hold no place among the tasks that run at once.
    pub(super) undecided: usize,
    /// The jobs that it follows, and that have not ended.
    pub parents: BTreeSet<JobNo>,
    pub allowed_sites: AllowedSites,
    pub group: TaskGroup,
    /// Whether it waits for its reservation's cores, and no others.
    pub is_reserved: bool,
    /// When it joined the queue. In a queue that goes by deadlines, this is its deadline.
    pub(super) arrived: Time,
    pub(super) similarity_keys: SimilarityKeys,
    /// The key by which its run time is predicted, until a task of its own has ended.
    pub(super) closest_key: SimilarityKey,
    pub typical: TypicalRunTime,
    /// The last site with room that it was not worth moving to.
    pub declined: Option<Arc<(SiteId, MoveEstimate)>>,
    pub site_records: BTreeMap<SiteId, JobHistoryAtSite>,
}

impl LiveJob {
    pub fn class(&self) -> PlacementClass {
        PlacementClass {
            requirements: self.job.spec.requirements.clone(),
            allowed_sites: self.allowed_sites,
            group: self.group,
        }
    }

    pub(super) fn task_size(&self, history: &RunTimeHistory) -> TaskSize {
        let spec = &self.job.spec;
        let learned = self.typical.mean().or_else(|| history.length(self.closest_key));
        let expected = learned.or_else(|| Some(history.discount(self.similarity_keys, self.job.guess()?)));
        TaskSize {
            size: spec.requirements.resources,
            estimate: self.job.estimate.or(spec.time_limit),
            typical: self
                .typical
                .get()
                .or(self.job.estimate.map(|estimate| estimate.max(TypicalRunTime::LEAST))),
            is_proven: self.typical.mean().is_some() || self.closest_key == self.similarity_keys.command(),
            expected: expected.map(|length| length.min(spec.time_limit.unwrap_or(length))),
        }
    }

    /// Whether the task exists, and nothing has happened to it alone.
    pub fn is_untouched(&self, index: u32) -> bool {
        self.progress.is_untouched(&self.job, index)
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting.values().any(|set| !set.is_empty())
            || self.progress.rest.is_none() && self.progress.untouched > 0
    }

    /// Whether a task that could once move waits with its move spent.
    pub fn has_homebound(&self) -> bool {
        self.allowed_sites != AllowedSites::Home
            && self.waiting.get(&AllowedSites::Home).is_some_and(|set| !set.is_empty())
    }

    /// How many more of its tasks may be given a site now.
    pub fn allowance(&self) -> u64 {
        let blocked = !self.parents.is_empty() || !self.job.late_inputs.is_empty();
        let placed =
            self.tasks.len() - self.undecided - self.waiting.values().map(BTreeSet::len).sum::<usize>();
        match self.job.at_once {
            _ if blocked || self.progress.quarantined || self.progress.held => 0,
            Some(most) => u64::from(most).saturating_sub(placed as u64),
            None => u64::MAX,
        }
    }

    /// The entries that the queue should hold for this job.
    pub(super) fn entries(&self, history: &RunTimeHistory) -> impl Iterator<Item = QueueEntry> + use<'_> {
        let mut allowance = if self.has_waiting() { self.allowance() } else { 0 };
        let task_size = if allowance > 0 { self.task_size(history) } else { TaskSize::default() };
        // With a length or a deadline of its own, it must not share a line.
        let similarity = if self.typical.mean().is_some() || self.job.deadline.is_some() {
            SimilarityKey(self.job.spec.number.0)
        } else {
            self.closest_key
        };
        let destinations = [AllowedSites::Home]
            .into_iter()
            .chain((self.allowed_sites != AllowedSites::Home).then_some(self.allowed_sites));
        destinations.map(move |allowed_sites| {
            let untouched = if allowed_sites == self.allowed_sites && self.progress.rest.is_none() {
                self.progress.untouched
            } else {
                0
            };
            let tasks =
                allowance.min(untouched + self.waiting.get(&allowed_sites).map_or(0, |set| set.len() as u64));
            allowance -= tasks;
            QueueEntry {
                job: self.job.spec.number,
                allowed_sites,
                task_size,
                similarity,
                arrived: self.arrived,
                tasks,
                priority: self.progress.priority,
                group: self.group,
            }
        })
    }

    /// The queue entry for its parked tasks. They have a place in a cluster's queue, so they come after all that
    /// have none.
    pub(super) fn parked_entry(&self, history: &RunTimeHistory, tasks: u64) -> QueueEntry {
        let (job, task_size) = (self.job.spec.number, self.task_size(history));
        QueueEntry {
            job,
            allowed_sites: AllowedSites::OutsideCluster,
            task_size,
            similarity: self.closest_key,
            arrived: self.arrived,
            tasks,
            priority: i32::MIN,
            group: self.group,
        }
    }

    pub(super) fn waiting(&self) -> Vec<u32> {
        self.waiting.values().flatten().copied().collect()
    }

    /// Where the task may go, if it waits.
    pub(super) fn allowed_sites_of(&self, task: &Task) -> Option<AllowedSites> {
        match *task.phase() {
            TaskPhase::Waiting { homebound } => {
                Some(if homebound { AllowedSites::Home } else { self.allowed_sites })
            }
            _ => None,
        }
    }
}
