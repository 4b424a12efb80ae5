//! Sharing a site between queues: who starts next, and who makes way.
//!
//! A queue can count on its quota, and borrows what shareable queues leave idle. One that has waited the grace time for
//! its own cores suspends borrowers. That cannot go back and forth: only a queue within its quota takes, only one over
//! its quota gives, and a task that is resumed runs for at least the grace time before the same queue takes again.

mod allocate;
mod disk_class;
mod fair_share;
mod holdings;
mod reclaim;
mod rules;

use std::collections::BTreeMap;

use allocate::NextTask;
use common::{Capacity, FreeCapacity, JobNo, Resources, Time};
pub use disk_class::DiskClassRules;
use fair_share::FairShare;
pub use holdings::{CoreHolder, HolderState, Holdings};
pub use reclaim::make_way;
pub use rules::{BadQueue, BadRules, GUESTS, QueueDiscipline, QueueId, QueueRules, SharingRules, TaskGroup};

use crate::{Queue, QueueEntry};

/// A site as it is now.
#[derive(Clone, Copy)]
pub struct SiteSnapshot<'a> {
    pub queue: &'a Queue,
    /// What new tasks may start on.
    pub capacity: &'a Capacity,
    pub installed: u32,
    /// All the cores that the site has, less any that are reserved. `idle` and `holders` leave those out too.
    pub cores: u32,
    pub idle: Resources,
    pub holders: &'a [CoreHolder],
    pub bids: &'a [QueueBid],
    /// Tasks that were claimed ahead would take any room that was made, so none is made until they have gone.
    pub is_overclaimed: bool,
}

/// Within its queue, a job that bids gets cores in proportion to its rate.
#[derive(Clone, Copy, Debug)]
pub struct QueueBid {
    /// As in its [`TaskGroup`].
    pub bidder: u64,
    pub rate: f64,
    /// The tasks that it has waiting at another site.
    pub wants: Option<QueueEntry>,
}

/// Holders go by their position. Suspend before the rest. Once anything is done, decide again.
#[derive(Debug, Default)]
pub struct SharingDecision {
    pub start: Vec<QueueEntry>,
    pub resume: Vec<usize>,
    pub suspend: Vec<usize>,
    pub restart: Vec<usize>,
    /// The queue that those two make room for.
    pub reclaimer: Option<QueueId>,
    /// The room for guests.
    pub free_capacity: FreeCapacity,
    /// The bidders that hold cores which others in their queue want. Time is free for the rest.
    pub paying: Vec<u64>,
    /// When a grace time runs out.
    pub again: Option<Time>,
}

impl SharingDecision {
    pub fn changes_anything(&self) -> bool {
        !self.start.is_empty() || [&self.resume, &self.suspend, &self.restart].iter().any(|it| !it.is_empty())
    }
}

/// What is remembered from one decision to the next. It is not worth storing.
#[derive(Default)]
pub struct SharingPolicy {
    fair_share: FairShare,
    /// Since when each queue has gone without cores that it is owed.
    owed_since: BTreeMap<QueueId, Time>,
}

impl SharingPolicy {
    pub fn room(&self, now: Time, rules: &SharingRules, site: &SiteSnapshot<'_>) -> FreeCapacity {
        allocate::allocate(now, rules, &self.fair_share, site).free_capacity
    }

    /// `latest_start` says by when a job must start to meet its deadline.
    pub fn decide(
        &mut self,
        now: Time,
        rules: &SharingRules,
        site: &SiteSnapshot<'_>,
        latest_start: impl Fn(JobNo) -> Option<Time>,
    ) -> SharingDecision {
        let allocation = allocate::allocate(now, rules, &self.fair_share, site);
        self.fair_share.set_contenders(now, allocation.contenders.into_iter());
        let since = |&queue| (queue, self.owed_since.get(&queue).copied().unwrap_or(now));
        self.owed_since = allocation.owed.keys().map(since).collect();
        let mut decision = SharingDecision {
            start: allocation.start,
            resume: allocation.resume,
            free_capacity: allocation.free_capacity,
            ..SharingDecision::default()
        };
        let is_contested = |held: TaskGroup| {
            allocation.wanting.iter().any(|other| other.queue == held.queue && other.bidder != held.bidder)
        };
        let bidders = site
            .holders
            .iter()
            .filter(|holder| holder.group.bidder != 0 && holder.standing == HolderState::Running);
        decision.paying =
            bidders.filter(|holder| is_contested(holder.group)).map(|holder| holder.group.bidder).collect();
        // Without queues, nothing is ever taken back.
        let may_reclaim = rules.is_configured && !site.is_overclaimed;
        if decision.changes_anything() || !may_reclaim {
            return decision;
        }
        let owed =
            allocation.owed.into_iter().flat_map(|(queue, owed)| owed.into_iter().map(move |it| (queue, it)));
        for (queue, (need, next_task)) in owed {
            let deadline = match (next_task, rules.get(queue).policy) {
                (NextTask::Waiting(head), QueueDiscipline::Deadline) => latest_start(head.job),
                _ => None,
            };
            let due = (self.owed_since[&queue] + rules.grace).min(deadline.unwrap_or(Time(u64::MAX)));
            if now < due {
                decision.again = Some(decision.again.map_or(due, |sooner| sooner.min(due)));
            } else if decision.suspend.is_empty() && decision.restart.is_empty() {
                reclaim::PreemptedTasks { suspend: decision.suspend, restart: decision.restart } =
                    reclaim::choose_victims(rules, site, queue, need);
                decision.reclaimer = Some(queue);
                // Were the cores dealt afresh, those who gave them up might get them back.
                match next_task {
                    _ if decision.suspend.is_empty() => {}
                    NextTask::Suspended(at) => decision.resume.push(at),
                    NextTask::Waiting(head) => decision.start.push(QueueEntry { tasks: 1, ..head }),
                }
            }
        }
        decision
    }
}
