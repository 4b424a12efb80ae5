//! Counts the cores that each queue, user and class holds at a site.

use std::collections::BTreeMap;
use std::time::Duration;

use common::Resources;

use super::fair_share::ShareOwner;
use super::{QueueId, SharingRules, TaskGroup};

/// A task that has been given resources here.
#[derive(Clone, Copy, Debug)]
pub struct CoreHolder {
    pub group: TaskGroup,
    pub size: Resources,
    /// How much longer the task should run, or `None` if there is nothing to predict that from.
    pub left: Option<Duration>,
    pub age: Duration,
    pub state: HolderState,
    /// Whether the task has a retry left, so that it may be stopped and started again.
    pub may_restart: bool,
}

/// The state of a task that holds resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HolderState {
    Starting,
    Running,
    /// The task holds its memory and GPUs, but no cores.
    Suspended,
    /// The task has been told to stop.
    Leaving,
}

impl CoreHolder {
    pub(super) fn holds(&self) -> Resources {
        if self.state == HolderState::Suspended { self.size.without_cores() } else { self.size }
    }
}

/// The cores that are held at a site, by queue, by owner and by class.
pub struct Holdings<'a> {
    rules: &'a SharingRules,
    cores: u32,
    owners: BTreeMap<ShareOwner, u32>,
    /// The cores of tasks that compute, and those of tasks that wait for the disk.
    classes: [u32; 2],
    queues: BTreeMap<QueueId, u32>,
}

impl<'a> Holdings<'a> {
    /// Counts what `holders` hold at a site with `cores`.
    pub fn new(rules: &'a SharingRules, cores: u32, holders: &[CoreHolder]) -> Self {
        let mut holdings =
            Self { rules, cores, owners: BTreeMap::new(), classes: [0; 2], queues: BTreeMap::new() };
        for holder in holders {
            holdings.add(holder.group, holder.holds().cores.into());
        }
        holdings
    }

    pub(super) fn of_queue(&self, queue: QueueId) -> u32 {
        self.queues.get(&queue).copied().unwrap_or(0)
    }

    /// Whether the queue could have `more` cores without passing its ceiling.
    pub fn allows(&self, queue: QueueId, more: u32) -> bool {
        self.of_queue(queue).saturating_add(more) <= self.rules.ceiling(queue, self.cores)
    }

    /// Whether the queue could have `more` cores without borrowing.
    pub fn is_owed(&self, queue: QueueId, more: u32) -> bool {
        self.of_queue(queue).saturating_add(more) <= self.rules.quota(queue, self.cores)
    }

    /// The idle cores that other queues do not lend.
    pub(super) fn kept_from(&self, queue: QueueId) -> u32 {
        let others = self.rules.iter().filter(|&(other, _, rules)| other != queue && !rules.shareable);
        others
            .map(|(other, ..)| self.rules.quota(other, self.cores).saturating_sub(self.of_queue(other)))
            .sum()
    }

    pub(super) fn borrowed(&self, queue: QueueId) -> u32 {
        self.of_queue(queue).saturating_sub(self.rules.quota(queue, self.cores))
    }

    pub(super) fn of_owner(&self, owner: ShareOwner) -> u32 {
        self.owners.get(&owner).copied().unwrap_or(0)
    }

    /// What the group's class holds, over the whole site.
    pub(super) fn of_class(&self, group: TaskGroup) -> u32 {
        self.classes[usize::from(group.is_disk)]
    }

    pub(super) fn add(&mut self, group: TaskGroup, cores: i64) {
        let class = &mut self.classes[usize::from(group.is_disk)];
        for held in [
            class,
            self.owners.entry(group.owner()).or_default(),
            self.queues.entry(group.queue).or_default(),
        ] {
            *held = (i64::from(*held) + cores).clamp(0, u32::MAX.into()) as u32;
        }
    }
}
