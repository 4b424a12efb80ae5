//! The stored counts and flags of a job, which change as its tasks do.

use common::cause::EvictionCause;
use common::{Indices, JobClass, SiteId, WallTime};
use serde::{Deserialize, Serialize};

use super::{Job, Task, TaskEnd, TaskStage};
use crate::BudgetShare;

/// The small part of a job that changes as its tasks do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobProgress {
    /// Tasks from this index on have no row yet, unless they are in `skipped`.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub(crate) next: u64,
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub(crate) skipped: Indices,
    /// How many tasks have no row.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub untouched: u64,
    /// How the tasks without a row ended, if they all did at once.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub rest: Option<Box<TaskEnd>>,
    /// How many tasks are in each [`TaskStage`].
    pub(crate) tally: [u64; 6],
    /// The store went back in time, so its waiting tasks may have run. Only the owner can release it.
    #[serde(rename = "held", default, skip_serializing_if = "super::job::is_default")]
    pub quarantined: bool,
    /// Its owner has put it on hold.
    #[serde(rename = "paused", default, skip_serializing_if = "super::job::is_default")]
    pub held: bool,
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub priority: i32,
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub ended: Option<WallTime>,
    /// The class that its owner gave, or else the one that its first successful task showed.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub class: Option<JobClass>,
    /// The parts of its budget that have been given to sites.
    #[serde(rename = "stakes", default, skip_serializing_if = "super::job::is_default")]
    pub budget_shares: Box<[BudgetShare]>,
    /// Whether it follows other jobs, has a reservation or a budget, or has taken the name of a later job's results
    /// folder.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub(crate) tied: bool,
    /// Whether any of its tasks has ended with a note.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub has_notes: bool,
    /// Tasks that have succeeded, but whose files are not in the folder where they belong.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub displaced: u32,
    /// The site and the cause of the last eviction that ended one of its tasks, until a failed task is retried.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub eviction: Option<Box<(SiteId, EvictionCause)>>,
}

impl JobProgress {
    pub(crate) fn new(job: &Job) -> Self {
        let (tasks, priority) = (job.tasks.len(), job.priority);
        let mut tally = [0; 6];
        tally[TaskStage::Pending as usize] = tasks;
        Self {
            next: 0,
            skipped: Indices::default(),
            untouched: tasks,
            rest: None,
            tally,
            quarantined: false,
            held: job.held,
            priority,
            ended: None,
            class: job.class,
            budget_shares: Box::default(),
            tied: !job.after.is_empty()
                || job.spec.reservation.is_some()
                || job.budget.is_some()
                || job.default_folder_of() > Some(job.spec.number),
            has_notes: false,
            displaced: 0,
            eviction: None,
        }
    }

    /// Whether a site can work for a while without knowing of the job.
    pub fn is_plain(&self) -> bool {
        !self.tied && !self.goes_first()
    }

    /// Whether it has had its turn, or has a priority that puts it ahead of all plain jobs.
    pub(crate) fn goes_first(&self) -> bool {
        self.touched() > 0 || self.priority > 0
    }

    pub fn count(&self, stage: TaskStage) -> u64 {
        self.tally[stage as usize]
    }

    pub(crate) fn unfinished(&self) -> u64 {
        self.count(TaskStage::Pending) + self.count(TaskStage::Running)
    }

    /// How many tasks have a row.
    pub fn touched(&self) -> u64 {
        self.tally.iter().sum::<u64>() - self.untouched
    }

    pub fn has_succeeded(&self) -> bool {
        self.count(TaskStage::Succeeded) == self.tally.iter().sum::<u64>()
    }

    pub(crate) fn shift(&mut self, from: TaskStage, to: TaskStage, tasks: u64) {
        self.tally[from as usize] -= tasks;
        self.tally[to as usize] += tasks;
    }

    /// Whether the task exists, and nothing has happened to it alone.
    pub fn is_untouched(&self, job: &Job, index: u32) -> bool {
        u64::from(index) >= self.next && job.tasks.contains(index) && !self.skipped.contains(index)
    }

    /// The tasks that have no row, in order.
    pub fn untouched_indices<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = u32> + 'a {
        let rest = u32::try_from(self.next).into_iter().flat_map(|next| job.tasks.iter_from(next));
        rest.filter(|&index| !self.skipped.contains(index))
    }

    /// The state that every task without a row is in.
    pub fn untouched_task(&self) -> Task {
        Task::untouched(self.rest.as_deref().cloned())
    }
}
