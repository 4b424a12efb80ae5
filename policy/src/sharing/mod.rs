//! Shares a site between its queues: decides which tasks start next, and which are suspended to make room.
//!
//! A queue can count on its quota, and borrows what shareable queues leave idle. A queue that has waited the grace
//! time for its own cores suspends borrowers. That cannot go back and forth: only a queue within its quota takes,
//! only one over its quota gives, and a task that is resumed runs for at least the grace time before the same queue
//! takes again.

mod allocate;
mod disk_class;
mod fair_share;
mod holdings;
mod own_first;
mod reclaim;
mod rules;

use std::collections::BTreeMap;

use allocate::{NextTask, OwedTasks};
use common::{Capacity, FreeCapacity, JobNo, Resources, Time};
pub use disk_class::DiskClassRules;
use fair_share::FairShare;
pub use holdings::{CoreHolder, HolderState, Holdings};
pub use own_first::{GUEST_GRACE, OwnFirstDecision};
pub use reclaim::make_way;
pub use rules::{BadQueue, BadRules, GUESTS, QueueDiscipline, QueueId, QueueRules, SharingRules, TaskGroup};

use crate::{JobQueue, QueueEntry};

/// The state of a site from which a sharing decision is made.
#[derive(Clone, Copy)]
pub struct SiteSnapshot<'a> {
    pub queue: &'a JobQueue,
    /// The capacity on which new tasks may start.
    pub capacity: &'a Capacity,
    /// All the cores that the site has, reserved or not.
    pub installed: u32,
    /// All the cores that the site has, less any that are reserved. `idle` and `holders` leave those out too.
    pub cores: u32,
    pub idle: Resources,
    pub holders: &'a [CoreHolder],
    pub bids: &'a [QueueBid],
    /// Whether tasks are claimed ahead. They would take any room that was made, so none is made until they have
    /// gone.
    pub is_overclaimed: bool,
}

/// A job's bid. Within its queue, a job that bids gets cores in proportion to its rate.
#[derive(Clone, Copy, Debug)]
pub struct QueueBid {
    /// The same number as in the job's [`TaskGroup`].
    pub bidder: u64,
    pub rate: f64,
    /// The tasks that the job has waiting at another site.
    pub wants: Option<QueueEntry>,
}

/// What a site should do now. Tasks that hold resources are named by their index in [`SiteSnapshot::holders`].
///
/// The caller must carry out the suspensions first, and must decide again after it has changed anything.
#[derive(Debug, Default)]
pub struct SharingDecision {
    pub start: Vec<QueueEntry>,
    pub resume: Vec<usize>,
    pub suspend: Vec<usize>,
    pub restart: Vec<usize>,
    /// The queue that `suspend` and `restart` make room for.
    pub reclaimer: Option<QueueId>,
    /// The room that is left for other sites' tasks.
    pub free_capacity: FreeCapacity,
    /// The bidders that hold cores which others in their queue want. The other bidders are not charged.
    pub paying: Vec<u64>,
    /// When to decide again, because a grace time runs out.
    pub again: Option<Time>,
}

impl SharingDecision {
    pub fn changes_anything(&self) -> bool {
        !self.start.is_empty() || [&self.resume, &self.suspend, &self.restart].iter().any(|it| !it.is_empty())
    }
}

/// Makes the sharing decisions, and keeps the little that is remembered between them. That is not stored on disk.
#[derive(Default)]
pub struct SharingPolicy {
    fair_share: FairShare,
    /// Since when each queue has gone without cores that it is owed.
    owed_since: BTreeMap<QueueId, Time>,
}

impl SharingPolicy {
    /// Returns the room that a decision would leave for other sites' tasks, without making one.
    pub fn room(&self, now: Time, rules: &SharingRules, site: &SiteSnapshot<'_>) -> FreeCapacity {
        allocate::allocate(now, rules, &self.fair_share, site).free_capacity
    }

    /// Decides what starts, resumes or makes way. `latest_start` says by when a job must start to meet its
    /// deadline.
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
            .filter(|holder| holder.group.bidder != 0 && holder.state == HolderState::Running);
        decision.paying =
            bidders.filter(|holder| is_contested(holder.group)).map(|holder| holder.group.bidder).collect();
        // Without queues, nothing is ever taken back.
        let may_reclaim = rules.is_configured && !site.is_overclaimed;
        if may_reclaim && !decision.changes_anything() {
            self.reclaim(now, rules, site, allocation.owed, latest_start, &mut decision);
        }
        decision
    }

    /// Takes cores back for the first queue whose grace time has run out, and notes when the next one's will.
    fn reclaim(
        &self,
        now: Time,
        rules: &SharingRules,
        site: &SiteSnapshot<'_>,
        owed: OwedTasks,
        latest_start: impl Fn(JobNo) -> Option<Time>,
        decision: &mut SharingDecision,
    ) {
        let owed = owed.into_iter().flat_map(|(queue, owed)| owed.into_iter().map(move |it| (queue, it)));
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
                // The freed cores go straight to this task. If they were allocated afresh, the tasks that gave them
                // up might get them back.
                match next_task {
                    _ if decision.suspend.is_empty() => {}
                    NextTask::Suspended(at) => decision.resume.push(at),
                    NextTask::Waiting(head) => decision.start.push(QueueEntry { tasks: 1, ..head }),
                }
            }
        }
    }
}
