//! Gives out idle cores, one task at a time, to whichever group's turn it is.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use common::{FreeCapacity, Resources, Time};

use super::turns::{Contender, Turns};
use super::{HolderState, Holdings, QueueDiscipline, QueueId, SharingRules, SiteSnapshot, TaskGroup};
use crate::backfill::window_before;
use crate::bidding::RESERVE_PRICE;
use crate::{DEPTH, QueueEntry, QueueIter, RunningTask};

/// The weight of a queue without a quota, which gets what the others leave.
const CRUMB: f64 = 1e-6;

/// How many of a queue's tasks are looked at when no core is free.
const GLANCE: usize = 8;

/// The next task of a group.
#[derive(Clone, Copy)]
pub(super) enum Claimant {
    /// By position among the holders.
    Suspended(usize),
    Waiting(QueueEntry),
}

#[derive(Default)]
pub(super) struct Deal {
    pub start: Vec<QueueEntry>,
    /// By position among the holders.
    pub resume: Vec<usize>,
    /// The room for guests.
    pub free_capacity: FreeCapacity,
    /// What each queue wants next and could not have, though its quota covers it.
    pub owed: BTreeMap<QueueId, Vec<(Resources, Claimant)>>,
    pub contenders: Vec<Contender>,
    /// The groups that would take more if they could.
    pub wanting: BTreeSet<TaskGroup>,
}

/// What one group wants, in order: its suspended tasks, and then its waiting ones.
struct Line<'a> {
    suspended: VecDeque<usize>,
    head: Option<QueueEntry>,
    /// `None` for a bidder from another site.
    walk: Option<QueueIter<'a>>,
}

impl Line<'_> {
    /// Its first task has been served.
    fn advance(&mut self) {
        if self.suspended.pop_front().is_none() {
            let rest = self
                .head
                .filter(|head| head.tasks > 1)
                .map(|head| QueueEntry { tasks: head.tasks - 1, ..head });
            self.head = rest.or_else(|| self.walk.as_mut()?.next());
        }
    }

    /// Moves on to the first waiting task of another shape.
    fn skip(&mut self) {
        self.walk.iter_mut().for_each(QueueIter::skip_line);
        self.head = self.walk.as_mut().and_then(QueueIter::next);
    }
}

/// A group's next task, and how it stands with its queue.
#[derive(Clone, Copy)]
struct Request {
    group: TaskGroup,
    claimant: Claimant,
    size: Resources,
    /// With the idle cores that other queues do not lend.
    need: Resources,
    /// It is wider than its queue's ceiling.
    is_outsized: bool,
    /// Its queue's limit has room for it.
    is_allowed: bool,
    /// Its queue's quota has too, and no earlier task there waits for the same.
    is_owed: bool,
}

struct Dealer<'a> {
    rules: &'a SharingRules,
    floor: &'a SiteSnapshot<'a>,
    holdings: Holdings<'a>,
    lines: BTreeMap<TaskGroup, Line<'a>>,
    /// Keeps the first task that had to wait from being delayed by those after it.
    free_capacity: FreeCapacity,
    /// The queue of each task that waits for room, with the memory and GPUs that it lacks.
    blocked: Vec<(QueueId, Resources)>,
    /// The queues that wanted anything at the outset, with how many of their tasks have been passed over.
    passed: BTreeMap<QueueId, usize>,
    deal: Deal,
}

pub(super) fn deal(now: Time, rules: &SharingRules, turns: &Turns, floor: &SiteSnapshot<'_>) -> Deal {
    let SiteSnapshot { queue, capacity, idle, holders, cores, bids, .. } = *floor;
    let waiting =
        queue.demand().filter(|(class, _)| class.suits_home(capacity)).map(|(class, _)| (class.group, None));
    let suspended =
        holders.iter().enumerate().filter(|(_, holder)| holder.standing == HolderState::Suspended);
    let mut lines = BTreeMap::new();
    for (group, holder) in waiting.chain(suspended.map(|(at, holder)| (holder.group, Some(at)))) {
        let line = lines.entry(group).or_insert_with(|| {
            let mut walk = queue
                .in_order(|class| class.group == group && class.suits_home(capacity))
                .within(capacity.largest());
            Line { suspended: VecDeque::new(), head: walk.next(), walk: Some(walk) }
        });
        line.suspended.extend(holder);
    }
    for head in
        bids.iter().filter_map(|bid| bid.wants).filter(|head| capacity.largest().covers(head.task_size.size))
    {
        lines.entry(head.group).or_insert(Line { suspended: VecDeque::new(), head: None, walk: None }).head =
            Some(head);
    }
    let (holdings, free_capacity) = (Holdings::new(rules, cores, holders), FreeCapacity::open(idle));
    let mut dealer = Dealer {
        rules,
        floor,
        holdings,
        passed: lines.keys().map(|group| (group.queue, 0)).collect(),
        lines,
        free_capacity,
        blocked: Vec::new(),
        deal: Deal::default(),
    };
    while let Some(group) = dealer.next(now, turns) {
        if !dealer.serve(group) {
            dealer.lines.remove(&group);
        }
    }
    dealer.finish()
}

impl Dealer<'_> {
    /// A queue that is owed cores comes before all that would borrow.
    fn next(&mut self, now: Time, turns: &Turns) -> Option<TaskGroup> {
        self.lines.retain(|_, line| !line.suspended.is_empty() || line.head.is_some());
        let all = self.contenders(self.lines.keys().copied());
        let first_of = |queue| {
            let users: Vec<_> =
                all.iter().copied().filter(|it| it.party.0 == queue && it.party.1.is_some()).collect();
            let party = turns.next(now, &users, 1)?;
            // Of its two classes, the one that the site runs less of, unless a priority says otherwise.
            let groups = self.lines.keys().copied().filter(|group| group.party() == party);
            groups.min_by_key(|&group| {
                let (priority, arrived) = match self.wanted(group) {
                    Some((_, Claimant::Waiting(head))) => (head.priority, head.arrived),
                    _ => (i32::MAX, Time(0)),
                };
                (Reverse(priority), self.holdings.of_class(group), Reverse(self.width(group)), arrived)
            })
        };
        let queues: Vec<_> = all.iter().copied().filter(|it| it.party.1.is_none()).collect();
        let is_owed = |it: &Contender| {
            first_of(it.party.0).is_some_and(|group| self.holdings.is_owed(group.queue, self.width(group)))
        };
        let owed: Vec<_> = queues.iter().copied().filter(is_owed).collect();
        first_of(
            turns.next(now, if owed.is_empty() { &queues } else { &owed }, self.free_capacity.free.cores)?.0,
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

    fn request(&self, group: TaskGroup) -> Option<Request> {
        let ((size, claimant), queue) = (self.wanted(group)?, group.queue);
        // Limits can be lowered while a task is suspended. It then goes on alone, rather than never.
        let is_outsized = size.cores > self.rules.ceiling(queue, self.floor.installed);
        let (is_allowed, need) = match claimant {
            Claimant::Suspended(_) if is_outsized => {
                (self.holdings.of_queue(queue) == 0, Resources::cores(size.cores.min(self.floor.installed)))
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
        Some(Request { group, claimant, size, need, is_outsized, is_allowed, is_owed })
    }

    /// Returns whether the task may have its room.
    fn grant(&mut self, Request { group, claimant, size, need, is_allowed, is_owed, .. }: Request) -> bool {
        if !is_allowed || !self.free_capacity.free.covers(need) {
            return false;
        }
        match claimant {
            Claimant::Waiting(head) if !is_owed => {
                if !self.free_capacity.take(head.task_size) {
                    return false;
                }
            }
            // It need not yield to a task that room is kept for. A suspended one may hold the very memory for that.
            _ => {
                self.free_capacity.free = self.free_capacity.free - size;
                self.free_capacity.spare = self.free_capacity.spare.meet(self.free_capacity.free);
            }
        }
        self.holdings.add(group, size.cores.into());
        match claimant {
            Claimant::Suspended(at) => self.deal.resume.push(at),
            Claimant::Waiting(head) => self.deal.start.push(QueueEntry { tasks: 1, ..head }),
        }
        self.lines.entry(group).and_modify(Line::advance);
        true
    }

    /// Notes what the task waits for. Returns whether idle cores would not be enough for it.
    fn pass_over(
        &mut self,
        Request { group, claimant, size, need, is_allowed, is_owed, .. }: Request,
    ) -> bool {
        let (queue, lack) = (group.queue, (need - self.free_capacity.free).without_cores());
        self.lines.entry(group).and_modify(Line::skip);
        if is_allowed && is_owed {
            self.deal.owed.entry(queue).or_default().push((size, claimant));
        }
        let is_crowded_out = size.cores > self.uncontested(queue);
        // Cores that were kept for a task which cannot have them while others contend would only idle.
        if is_allowed && !is_crowded_out {
            if self.blocked.is_empty() {
                self.free_capacity = window_before(need, self.free_capacity.free, self.running());
            }
            self.blocked.push((queue, lack));
        }
        // One that its own limit holds back would fall ever further behind, and earn credit for that.
        if is_allowed || self.rules.get(queue).limit >= 100 {
            self.deal.wanting.insert(group);
        }
        *self.passed.entry(queue).or_default() += 1;
        lack != Resources::default() || is_crowded_out
    }

    /// Whether the tasks behind one that was passed over get a turn. A queue that has had its glance gets no more.
    fn may_look_further(
        &mut self,
        Request { group, claimant, is_outsized, .. }: Request,
        is_stuck: bool,
    ) -> bool {
        let (passed, has_cores) = (self.passed[&group.queue], self.free_capacity.free.cores > 0);
        if !has_cores && passed >= GLANCE {
            let rest =
                self.lines.extract_if(.., |other, _| other.queue == group.queue).map(|(other, _)| other);
            let is_wanting = self.deal.wanting.contains(&group);
            self.deal.wanting.extend(rest.filter(|_| is_wanting));
            return false;
        }
        let may_overtake = matches!(claimant, Claimant::Waiting(_))
            && (is_outsized || self.rules.get(group.queue).policy != QueueDiscipline::Fifo);
        may_overtake && (has_cores || is_stuck) && passed < DEPTH
    }

    /// The cores that the quotas of the other queues which want more leave.
    fn uncontested(&self, queue: QueueId) -> u32 {
        let others = self.passed.keys().filter(|&&other| other != queue);
        let quotas: u32 = others.map(|&other| self.rules.quota(other, self.floor.cores)).sum();
        self.floor.installed.saturating_sub(quotas)
    }

    fn wanted(&self, group: TaskGroup) -> Option<(Resources, Claimant)> {
        let line = &self.lines[&group];
        match line.suspended.front() {
            Some(&at) => Some((Resources::cores(self.floor.holders[at].size.cores), Claimant::Suspended(at))),
            None => line.head.map(|head| (head.task_size.size, Claimant::Waiting(head))),
        }
    }

    fn width(&self, group: TaskGroup) -> u32 {
        self.wanted(group).map_or(0, |(size, _)| size.cores)
    }

    fn running(&self) -> Vec<RunningTask> {
        let old = self.floor.holders.iter().enumerate().map(|(at, holder)| match holder.standing {
            HolderState::Suspended if !self.deal.resume.contains(&at) => {
                RunningTask { size: holder.holds(), left: None }
            }
            _ => RunningTask { size: holder.size, left: holder.left },
        });
        let new = self.deal.start.iter().map(|entry| RunningTask::new(entry.task_size, Duration::ZERO));
        old.chain(new).filter(|task| task.size != Resources::default()).collect()
    }

    /// Each of these groups, and each of their queues once.
    fn contenders(&self, groups: impl Iterator<Item = TaskGroup>) -> Vec<Contender> {
        let mut all: Vec<Contender> = Vec::new();
        for group @ TaskGroup { queue, .. } in groups {
            if all.last().is_none_or(|last| last.party.0 != queue) {
                let weight = f64::from(self.rules.get(queue).quota).max(CRUMB);
                all.push(Contender { party: (queue, None), weight, held: self.holdings.of_queue(queue) });
            }
            let party = group.party();
            if all.last().is_none_or(|last| last.party != party) {
                let bid =
                    self.floor.bids.iter().find(|bid| bid.bidder == group.bidder).map_or(0.0, |bid| bid.rate);
                all.push(Contender {
                    party,
                    weight: bid.max(RESERVE_PRICE),
                    held: self.holdings.of_party(party),
                });
            }
        }
        all
    }

    fn finish(self) -> Deal {
        let guests = self.rules.guests().queue;
        let lendable =
            self.rules.ceiling(guests, self.floor.cores).saturating_sub(self.holdings.of_queue(guests));
        let cores =
            self.free_capacity.free.cores.saturating_sub(self.holdings.kept_from(guests)).min(lendable);
        let cores = if self.blocked.iter().any(|&(queue, _)| queue == guests) { 0 } else { cores };
        let free = Resources { cores, ..self.free_capacity.free }.meet(self.floor.capacity.resources);
        let contenders = self.contenders(self.deal.wanting.iter().copied());
        Deal {
            free_capacity: FreeCapacity {
                free,
                spare: self.free_capacity.spare.meet(free),
                ..self.free_capacity
            },
            contenders,
            ..self.deal
        }
    }
}
