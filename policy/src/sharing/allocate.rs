//! Allocates idle cores, one task at a time, to whichever group's turn it is.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use common::{FreeCapacity, Resources, Time};

use super::fair_share::{Contender, FairShare};
use super::{
    CoreHolder, HolderState, Holdings, QueueDiscipline, QueueId, SharingRules, SiteSnapshot, TaskGroup,
};
use crate::backfill::free_capacity_before;
use crate::bidding::RESERVE_PRICE;
use crate::{DEPTH, QueueEntry, QueueIter, RunningTask};

/// The weight of a queue without a quota, which gets what the others leave.
const MIN_QUEUE_WEIGHT: f64 = 1e-6;

/// How many of a queue's tasks are looked at when no core is free.
const MAX_PASSED_WHEN_FULL: usize = 8;

/// The next task of a group.
#[derive(Clone, Copy)]
pub(super) enum NextTask {
    /// A suspended task, by its index among the holders.
    Suspended(usize),
    Waiting(QueueEntry),
}

/// The tasks that each queue wants next and could not start, although its quota covers them.
pub(super) type OwedTasks = BTreeMap<QueueId, Vec<(Resources, NextTask)>>;

/// The outcome of allocating a site's idle cores.
#[derive(Default)]
pub(super) struct Allocation {
    pub start: Vec<QueueEntry>,
    /// The tasks to resume, by their index among the holders.
    pub resume: Vec<usize>,
    /// The room that is left for other sites' tasks.
    pub free_capacity: FreeCapacity,
    pub owed: OwedTasks,
    pub contenders: Vec<Contender>,
    /// The groups that would take more if they could.
    pub wanting: BTreeSet<TaskGroup>,
}

/// What one group wants, in order: its suspended tasks, and then its waiting ones.
struct GroupQueue<'a> {
    suspended: VecDeque<usize>,
    head: Option<QueueEntry>,
    /// The group's further waiting tasks. This is `None` for a bidder from another site.
    entries: Option<QueueIter<'a>>,
}

impl GroupQueue<'_> {
    /// Moves past the first task, which has been served.
    fn advance(&mut self) {
        if self.suspended.pop_front().is_none() {
            let rest = self
                .head
                .filter(|head| head.tasks > 1)
                .map(|head| QueueEntry { tasks: head.tasks - 1, ..head });
            self.head = rest.or_else(|| self.entries.as_mut()?.next());
        }
    }

    /// Moves on to the first waiting task of another bucket.
    fn skip(&mut self) {
        if let Some(entries) = &mut self.entries {
            entries.skip_bucket();
        }
        self.head = self.entries.as_mut().and_then(QueueIter::next);
    }
}

/// A group's next task, and how it stands against its queue's quota and limit.
#[derive(Clone, Copy)]
struct CoreRequest {
    group: TaskGroup,
    next_task: NextTask,
    size: Resources,
    /// What must be free for the task to start: its size, plus the idle cores that other queues do not lend.
    need: Resources,
    /// Whether the task is wider than its queue's ceiling.
    is_over_ceiling: bool,
    /// Whether its queue's limit has room for the task.
    is_allowed: bool,
    /// Whether its queue's quota has room for the task, and no earlier task there waits for the same resources.
    is_owed: bool,
}

/// The working state of one allocation.
struct Allocator<'a> {
    rules: &'a SharingRules,
    site: &'a SiteSnapshot<'a>,
    holdings: Holdings<'a>,
    group_queues: BTreeMap<TaskGroup, GroupQueue<'a>>,
    /// The room that can be used without delaying the first task that had to wait.
    free_capacity: FreeCapacity,
    /// The queue of each task that waits for room, with the memory and GPUs that it lacks.
    blocked: Vec<(QueueId, Resources)>,
    /// The queues that wanted anything at the outset, with how many of their tasks have been passed over.
    passed: BTreeMap<QueueId, usize>,
    allocation: Allocation,
}

pub(super) fn allocate(
    now: Time,
    rules: &SharingRules,
    fair_share: &FairShare,
    site: &SiteSnapshot<'_>,
) -> Allocation {
    let SiteSnapshot { queue, capacity, idle, holders, cores, bids, .. } = *site;
    let waiting =
        queue.demand().filter(|(class, _)| class.suits_home(capacity)).map(|(class, _)| (class.group, None));
    let suspended = holders.iter().enumerate().filter(|(_, holder)| holder.state == HolderState::Suspended);
    let mut group_queues = BTreeMap::new();
    for (group, holder) in waiting.chain(suspended.map(|(at, holder)| (holder.group, Some(at)))) {
        let group_queue = group_queues.entry(group).or_insert_with(|| {
            let mut entries = queue
                .in_order(|class| class.group == group && class.suits_home(capacity))
                .within(capacity.largest());
            GroupQueue { suspended: VecDeque::new(), head: entries.next(), entries: Some(entries) }
        });
        if let Some(holder) = holder {
            group_queue.suspended.push_back(holder);
        }
    }
    for head in
        bids.iter().filter_map(|bid| bid.wants).filter(|head| capacity.largest().covers(head.task_size.size))
    {
        group_queues
            .entry(head.group)
            .or_insert(GroupQueue { suspended: VecDeque::new(), head: None, entries: None })
            .head = Some(head);
    }
    let holdings = Holdings::new(rules, cores, holders);
    let free_capacity = FreeCapacity::open(idle);
    let mut allocator = Allocator {
        rules,
        site,
        holdings,
        passed: group_queues.keys().map(|group| (group.queue, 0)).collect(),
        group_queues,
        free_capacity,
        blocked: Vec::new(),
        allocation: Allocation::default(),
    };
    while let Some(group) = allocator.next(now, fair_share) {
        if !allocator.serve(group) {
            allocator.group_queues.remove(&group);
        }
    }
    allocator.finish()
}

impl Allocator<'_> {
    /// Chooses the group whose turn it is. A queue that is owed cores comes before all that would borrow.
    fn next(&mut self, now: Time, fair_share: &FairShare) -> Option<TaskGroup> {
        self.group_queues
            .retain(|_, group_queue| !group_queue.suspended.is_empty() || group_queue.head.is_some());
        let all = self.contenders(self.group_queues.keys().copied());
        let first_of = |queue| {
            let users: Vec<_> =
                all.iter().copied().filter(|it| it.owner.0 == queue && it.owner.1.is_some()).collect();
            let owner = fair_share.next(now, &users, 1)?;
            // Of the owner's two classes, choose the one that the site runs less of, unless a priority says
            // otherwise.
            let groups = self.group_queues.keys().copied().filter(|group| group.owner() == owner);
            groups.min_by_key(|&group| {
                let (priority, arrived) = match self.wanted(group) {
                    Some((_, NextTask::Waiting(head))) => (head.priority, head.arrived),
                    _ => (i32::MAX, Time(0)),
                };
                (Reverse(priority), self.holdings.of_class(group), Reverse(self.width(group)), arrived)
            })
        };
        let queues: Vec<_> = all.iter().copied().filter(|it| it.owner.1.is_none()).collect();
        let is_owed = |it: &Contender| {
            first_of(it.owner.0).is_some_and(|group| self.holdings.is_owed(group.queue, self.width(group)))
        };
        let owed: Vec<_> = queues.iter().copied().filter(is_owed).collect();
        first_of(
            fair_share
                .next(now, if owed.is_empty() { &queues } else { &owed }, self.free_capacity.free.cores)?
                .0,
        )
    }

    /// Gives the group its next task, or passes over that. Returns whether it may have another turn.
    fn serve(&mut self, group: TaskGroup) -> bool {
        let Some(request) = self.request(group) else { return false };
        if self.grant(request) {
            return true;
        }
        let is_stuck = self.pass_over(request);
        self.may_look_further(request, is_stuck)
    }

    fn request(&self, group: TaskGroup) -> Option<CoreRequest> {
        let (size, next_task) = self.wanted(group)?;
        let queue = group.queue;
        // Limits can be lowered while a task is suspended. It then goes on alone, rather than never.
        let is_over_ceiling = size.cores > self.rules.ceiling(queue, self.site.installed);
        let (is_allowed, need) = match next_task {
            NextTask::Suspended(_) if is_over_ceiling => {
                (self.holdings.of_queue(queue) == 0, Resources::cores(size.cores.min(self.site.installed)))
            }
            _ => (
                self.holdings.allows(queue, size.cores),
                size + Resources::cores(self.holdings.kept_from(queue)),
            ),
        };
        // What an earlier task lacks does not hold up one that needs none of it.
        let is_clear_of = |lack: Resources| lack != Resources::default() && lack - size == lack;
        let is_owed = self.holdings.is_owed(queue, size.cores)
            && self.blocked.iter().all(|&(other, lack)| other != queue || is_clear_of(lack));
        Some(CoreRequest { group, next_task, size, need, is_over_ceiling, is_allowed, is_owed })
    }

    /// Starts or resumes the task if there is room for it, and returns whether there was.
    fn grant(
        &mut self,
        CoreRequest { group, next_task, size, need, is_allowed, is_owed, .. }: CoreRequest,
    ) -> bool {
        if !is_allowed || !self.free_capacity.free.covers(need) {
            return false;
        }
        match next_task {
            NextTask::Waiting(head) if !is_owed => {
                if !self.free_capacity.take(head.task_size) {
                    return false;
                }
            }
            // An owed or suspended task need not yield to one that room is kept for. A suspended task may hold the
            // very memory that the other waits for.
            _ => {
                self.free_capacity.free = self.free_capacity.free - size;
                self.free_capacity.spare = self.free_capacity.spare.meet(self.free_capacity.free);
            }
        }
        self.holdings.add(group, size.cores.into());
        match next_task {
            NextTask::Suspended(at) => self.allocation.resume.push(at),
            NextTask::Waiting(head) => self.allocation.start.push(QueueEntry { tasks: 1, ..head }),
        }
        self.group_queues.entry(group).and_modify(GroupQueue::advance);
        true
    }

    /// Records what the task waits for. Returns whether more idle cores would still not let it start.
    fn pass_over(
        &mut self,
        CoreRequest { group, next_task, size, need, is_allowed, is_owed, .. }: CoreRequest,
    ) -> bool {
        let queue = group.queue;
        let lack = (need - self.free_capacity.free).without_cores();
        self.group_queues.entry(group).and_modify(GroupQueue::skip);
        if is_allowed && is_owed {
            self.allocation.owed.entry(queue).or_default().push((size, next_task));
        }
        let is_crowded_out = size.cores > self.uncontested(queue);
        // Cores that were kept for a task which cannot have them while others contend would only idle.
        if is_allowed && !is_crowded_out {
            if self.blocked.is_empty() {
                self.free_capacity = free_capacity_before(need, self.free_capacity.free, self.running());
            }
            self.blocked.push((queue, lack));
        }
        // A group that its own queue's limit holds back does not count as contending, or it would earn ever more
        // credit for falling behind.
        if is_allowed || self.rules.get(queue).limit >= 100 {
            self.allocation.wanting.insert(group);
        }
        *self.passed.entry(queue).or_default() += 1;
        lack != Resources::default() || is_crowded_out
    }

    /// Whether the tasks behind one that was passed over get a turn. When no core is free, only the first few of a
    /// queue do.
    fn may_look_further(
        &mut self,
        CoreRequest { group, next_task, is_over_ceiling, .. }: CoreRequest,
        is_stuck: bool,
    ) -> bool {
        let passed = self.passed[&group.queue];
        let has_cores = self.free_capacity.free.cores > 0;
        if !has_cores && passed >= MAX_PASSED_WHEN_FULL {
            let is_wanting = self.allocation.wanting.contains(&group);
            for (other, _) in self.group_queues.extract_if(.., |other, _| other.queue == group.queue) {
                if is_wanting {
                    self.allocation.wanting.insert(other);
                }
            }
            return false;
        }
        let may_overtake = matches!(next_task, NextTask::Waiting(_))
            && (is_over_ceiling || self.rules.get(group.queue).policy != QueueDiscipline::Fifo);
        may_overtake && (has_cores || is_stuck) && passed < DEPTH
    }

    /// The cores that are left after the quotas of the other queues that want more.
    fn uncontested(&self, queue: QueueId) -> u32 {
        let others = self.passed.keys().filter(|&&other| other != queue);
        let quotas: u32 = others.map(|&other| self.rules.quota(other, self.site.cores)).sum();
        self.site.installed.saturating_sub(quotas)
    }

    fn wanted(&self, group: TaskGroup) -> Option<(Resources, NextTask)> {
        let group_queue = &self.group_queues[&group];
        match group_queue.suspended.front() {
            Some(&at) => Some((Resources::cores(self.site.holders[at].size.cores), NextTask::Suspended(at))),
            None => group_queue.head.map(|head| (head.task_size.size, NextTask::Waiting(head))),
        }
    }

    fn width(&self, group: TaskGroup) -> u32 {
        self.wanted(group).map_or(0, |(size, _)| size.cores)
    }

    fn running(&self) -> Vec<RunningTask> {
        let old = self.site.holders.iter().enumerate().map(|(at, holder)| match holder.state {
            HolderState::Suspended if !self.allocation.resume.contains(&at) => {
                RunningTask { size: holder.holds(), left: None }
            }
            _ => RunningTask { size: holder.size, left: holder.left },
        });
        let new = self.allocation.start.iter().map(|entry| RunningTask::new(entry.task_size, Duration::ZERO));
        old.chain(new).filter(|task| task.size != Resources::default()).collect()
    }

    /// Returns a contender for the owner of each of these groups, and one for each of their queues.
    fn contenders(&self, groups: impl Iterator<Item = TaskGroup>) -> Vec<Contender> {
        let mut all: Vec<Contender> = Vec::new();
        for group @ TaskGroup { queue, .. } in groups {
            if all.last().is_none_or(|last| last.owner.0 != queue) {
                let weight = f64::from(self.rules.get(queue).quota).max(MIN_QUEUE_WEIGHT);
                all.push(Contender { owner: (queue, None), weight, held: self.holdings.of_queue(queue) });
            }
            let owner = group.owner();
            if all.last().is_none_or(|last| last.owner != owner) {
                let bid =
                    self.site.bids.iter().find(|bid| bid.bidder == group.bidder).map_or(0.0, |bid| bid.rate);
                all.push(Contender {
                    owner,
                    weight: bid.max(RESERVE_PRICE),
                    held: self.holdings.of_owner(owner),
                });
            }
        }
        all
    }

    fn finish(self) -> Allocation {
        let guests = self.rules.guests().queue;
        let lendable =
            self.rules.ceiling(guests, self.site.cores).saturating_sub(self.holdings.of_queue(guests));
        let cores =
            self.free_capacity.free.cores.saturating_sub(self.holdings.kept_from(guests)).min(lendable);
        // A guest that is suspended gets its cores back before any new one comes.
        let is_suspended_guest = |(at, holder): (usize, &CoreHolder)| {
            holder.group.queue == guests
                && holder.state == HolderState::Suspended
                && !self.allocation.resume.contains(&at)
        };
        let cores = if self.site.holders.iter().enumerate().any(is_suspended_guest) { 0 } else { cores };
        let free = Resources { cores, ..self.free_capacity.free }.meet(self.site.capacity.resources);
        let contenders = self.contenders(self.allocation.wanting.iter().copied());
        Allocation {
            free_capacity: FreeCapacity {
                free,
                spare: self.free_capacity.spare.meet(free),
                ..self.free_capacity
            },
            contenders,
            ..self.allocation
        }
    }
}
