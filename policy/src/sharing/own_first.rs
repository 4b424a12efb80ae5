//! Puts a site's own jobs before its guests, by choosing the guests that give up their cores.
//!
//! The site's waiting tasks are allocated as if the guests held no cores. What would start then does start, and just
//! enough guests are suspended for it. So the queue's order, backfill and the queues' limits all apply as they do at a
//! site without guests. A suspended guest keeps its memory and GPUs, so it makes no way for a task that needs those.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use common::{JobNo, Resources, Time};

use super::allocate::{Allocation, allocate};
use super::{HolderState, Holdings, QueueBid, SharingPolicy, SharingRules, SiteSnapshot};
use crate::QueueEntry;

/// A guest keeps its cores until it has had them for this long, so that a short task can simply end.
pub const GUEST_GRACE: Duration = Duration::from_secs(2);

/// What a site should do for its own jobs. Tasks that hold resources are named by their index in
/// [`SiteSnapshot::holders`].
#[derive(Debug, Default)]
pub struct OwnFirstDecision {
    /// The guests to suspend, before anything else is done.
    pub suspend: Vec<usize>,
    /// The site's own tasks that take those cores.
    pub start: Vec<QueueEntry>,
    pub resume: Vec<usize>,
    /// The guests that are slow to start, and should be given back unless they have.
    pub give_back: Vec<usize>,
    /// How many tasks of each job will get guests' cores shortly.
    pub promised: BTreeMap<JobNo, u64>,
    /// When to decide again, because a guest's grace runs out.
    pub again: Option<Time>,
}

impl SharingPolicy {
    /// Decides which guests make way for the site's own tasks. The caller must decide again after a suspension.
    pub fn put_own_first(
        &self,
        now: Time,
        rules: &SharingRules,
        site: &SiteSnapshot<'_>,
    ) -> OwnFirstDecision {
        let holders = site.holders;
        let mut decision = OwnFirstDecision::default();
        let borrowers = borrowing_guests(rules, site);
        let Some((wanted, cores_wanted)) = self.allocate_without(now, rules, site, &borrowers) else {
            return decision;
        };
        for entry in wanted.start {
            *decision.promised.entry(entry.job).or_default() += entry.tasks;
        }
        let (ripe, young): (Vec<usize>, Vec<usize>) =
            borrowers.iter().partition(|&&at| holders[at].age >= GUEST_GRACE);
        decision.again = young.iter().map(|&at| now + (GUEST_GRACE - holders[at].age)).min();
        let ripe_in =
            |state| -> Vec<_> { ripe.iter().copied().filter(|&at| holders[at].state == state).collect() };
        let running = ripe_in(HolderState::Running);
        // Tasks that are claimed ahead would take the cores, so those go first.
        if !site.is_overclaimed
            && let Some((allocation, cores)) = self.allocate_without(now, rules, site, &running)
        {
            decision.suspend = fewest_with(cores, running, site);
            decision.start = allocation.start;
            decision.resume = allocation.resume;
        } else {
            decision.give_back = fewest_with(cores_wanted, ripe_in(HolderState::Starting), site);
        }
        decision
    }

    /// What the site's own tasks would get if the `absent` guests held no cores, and how many of those cores they
    /// would need. Returns `None` if they would need none.
    fn allocate_without(
        &self,
        now: Time,
        rules: &SharingRules,
        site: &SiteSnapshot<'_>,
        absent: &[usize],
    ) -> Option<(Allocation, u32)> {
        if absent.is_empty() {
            return None;
        }
        let guests = rules.guests().queue;
        let (mut holders, mut idle) = (site.holders.to_vec(), site.idle);
        for &at in absent {
            idle = idle + Resources::cores(holders[at].size.cores);
            holders[at].state = HolderState::Suspended;
        }
        // Neither a suspended guest nor another site's bid may take what is freed.
        for holder in &mut holders {
            if holder.group.queue == guests && holder.state == HolderState::Suspended {
                holder.size = holder.size.without_cores();
                holder.state = HolderState::Starting;
                holder.left = None;
            }
        }
        let bids: Vec<_> = site.bids.iter().map(|&bid| QueueBid { wants: None, ..bid }).collect();
        let imagined = SiteSnapshot { idle, holders: &holders, bids: &bids, ..*site };
        let allocation = allocate(now, rules, &self.fair_share, &imagined);

        let mut holdings = Holdings::new(rules, site.cores, &holders);
        let started = allocation.start.iter().map(|entry| (entry.group, entry.task_size.size.cores));
        let resumed = allocation.resume.iter().map(|&at| (holders[at].group, holders[at].size.cores));
        let mut taken = 0;
        for (group, cores) in started.chain(resumed) {
            holdings.add(group, cores.into());
            taken += cores;
        }
        // The cores that a queue does not lend must still be idle afterwards.
        let lacking = (taken + holdings.kept_from(guests)).saturating_sub(site.idle.cores);
        (taken > 0 && lacking > 0).then_some((allocation, lacking))
    }
}

/// The guests that hold cores beyond the quota of their queue, which is usually none. The youngest count first.
fn borrowing_guests(rules: &SharingRules, site: &SiteSnapshot<'_>) -> Vec<usize> {
    let (holders, guests) = (site.holders, rules.guests().queue);
    let mut borrowed = Holdings::new(rules, site.cores, holders).borrowed(guests);
    let mut found: Vec<_> = (0..holders.len())
        .filter(|&at| holders[at].group.queue == guests && holders[at].state != HolderState::Suspended)
        .collect();
    found.sort_by_key(|&at| holders[at].age);
    found.retain(|&at| match borrowed.checked_sub(holders[at].size.cores) {
        Some(rest) => {
            borrowed = rest;
            true
        }
        None => false,
    });
    found
}

/// The fewest of `candidates` that hold `cores` between them, or all if they hold less. The last one chosen is the
/// narrowest that will do, and among equals the youngest goes first.
fn fewest_with(mut cores: u32, mut candidates: Vec<usize>, site: &SiteSnapshot<'_>) -> Vec<usize> {
    let width = |at: usize| site.holders[at].size.cores;
    candidates.sort_by_key(|&at| (Reverse(width(at)), site.holders[at].age));
    let mut chosen = Vec::new();
    for (position, &widest) in candidates.iter().enumerate() {
        if width(widest) >= cores {
            let enough = candidates[position..].iter().copied().filter(|&at| width(at) >= cores);
            chosen.extend(enough.min_by_key(|&at| width(at)));
            break;
        }
        cores -= width(widest);
        chosen.push(widest);
    }
    chosen
}
