//! One unfinished job in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use common::{JobNo, Shape, SiteId, Time};
use policy::sharing::Group;
use policy::{Class, Figures, Habit, Habits, History, Reach, Typical, Waiting};

use super::{Job, Phase, Progress, Repute, Task};

pub(crate) struct LiveJob {
    pub job: Arc<Job>,
    pub(super) bytes: u64,
    pub progress: Progress,
    /// Unfinished tasks that have a row.
    pub tasks: BTreeMap<u32, Task>,
    /// Those of them that wait, by where they may go.
    pub(super) waiting: BTreeMap<Reach, BTreeSet<u32>>,
    /// How many of them are [`Phase::Undecided`]. Those hold no place among the tasks that run at once.
    pub(super) undecided: usize,
    /// The jobs that it follows, and that have not ended.
    pub parents: BTreeSet<JobNo>,
    pub reach: Reach,
    pub group: Group,
    /// It waits for its reservation's cores, and no others.
    pub is_reserved: bool,
    /// On the ledger's own clock. In a queue that goes by deadlines, it is the deadline.
    pub(super) arrived: Time,
    pub(super) habits: Habits,
    /// The one of them that its length is predicted by, until a task of its own has ended.
    pub(super) like: Habit,
    pub(super) typical: Typical,
    /// The last site with room that it was not worth moving to.
    pub declined: Option<Arc<(SiteId, Figures)>>,
    pub repute: BTreeMap<SiteId, Repute>,
}

impl LiveJob {
    pub fn class(&self) -> Class {
        Class { kit: self.job.spec.kit.clone(), reach: self.reach, group: self.group }
    }

    pub(super) fn shape(&self, history: &History) -> Shape {
        let spec = &self.job.spec;
        let learned = self.typical.mean().or_else(|| history.length(self.like));
        let expected = learned.or_else(|| Some(history.discount(self.habits, self.job.guess()?)));
        Shape {
            size: spec.kit.resources,
            estimate: self.job.estimate.or(spec.time_limit),
            typical: self.typical.get().or(self.job.estimate.map(|estimate| estimate.max(Typical::LEAST))),
            is_proven: self.typical.mean().is_some() || self.like == self.habits.command(),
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
        self.reach != Reach::Home && self.waiting.get(&Reach::Home).is_some_and(|set| !set.is_empty())
    }

    /// How many more of its tasks may be given a site now.
    pub fn allowance(&self) -> u64 {
        let blocked = !self.parents.is_empty() || !self.job.late_inputs.is_empty();
        let placed =
            self.tasks.len() - self.undecided - self.waiting.values().map(BTreeSet::len).sum::<usize>();
        match self.job.at_once {
            _ if blocked || self.progress.held || self.progress.paused => 0,
            Some(most) => u64::from(most).saturating_sub(placed as u64),
            None => u64::MAX,
        }
    }

    /// What the queue should hold for it.
    pub(super) fn entries(&self, history: &History) -> impl Iterator<Item = Waiting> + use<'_> {
        let mut allowance = if self.has_waiting() { self.allowance() } else { 0 };
        let shape = if allowance > 0 { self.shape(history) } else { Shape::default() };
        // With a length or a deadline of its own, it must not share a line.
        let habit = if self.typical.mean().is_some() || self.job.deadline.is_some() {
            Habit(self.job.spec.number.0)
        } else {
            self.like
        };
        let reaches = [Reach::Home].into_iter().chain((self.reach != Reach::Home).then_some(self.reach));
        reaches.map(move |reach| {
            let untouched =
                if reach == self.reach && self.progress.rest.is_none() { self.progress.untouched } else { 0 };
            let tasks = allowance.min(untouched + self.waiting.get(&reach).map_or(0, |set| set.len() as u64));
            allowance -= tasks;
            Waiting {
                job: self.job.spec.number,
                reach,
                shape,
                habit,
                arrived: self.arrived,
                tasks,
                priority: self.progress.priority,
                group: self.group,
            }
        })
    }

    /// For its parked tasks. They have a place in a queue already, so they come after all that have none.
    pub(super) fn parked_entry(&self, history: &History, tasks: u64) -> Waiting {
        let (job, shape) = (self.job.spec.number, self.shape(history));
        Waiting {
            job,
            reach: Reach::Away,
            shape,
            habit: self.like,
            arrived: self.arrived,
            tasks,
            priority: i32::MIN,
            group: self.group,
        }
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
