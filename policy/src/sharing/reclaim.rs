//! Chooses the tasks that must make way when a queue takes back its quota, or a reservation begins.

use common::Resources;

use super::{HolderState, Holdings, QueueId, SharingRules, SiteSnapshot};

/// The tasks that must make way, by their index among the holders. At most one of the two lists has any.
#[derive(Debug, Default)]
pub(super) struct PreemptedTasks {
    pub suspend: Vec<usize>,
    pub restart: Vec<usize>,
}

/// Chooses the borrowers that must make way so that `queue` gets `need`, or none if that would not make enough
/// room. The youngest go first, and only while their queue is over its quota.
pub(super) fn choose_victims(
    rules: &SharingRules,
    site: &SiteSnapshot<'_>,
    queue: QueueId,
    need: Resources,
) -> PreemptedTasks {
    let holders = site.holders;
    let mut holdings = Holdings::new(rules, site.cores, site.holders);
    let mut free = site.idle;
    let mut victims = PreemptedTasks::default();
    let mut is_awaiting = false;
    for holder in holders.iter().filter(|holder| holder.state == HolderState::Leaving) {
        holdings.add(holder.group, -i64::from(holder.size.cores));
        free = free + holder.size;
        is_awaiting = true;
    }
    let mut candidates: Vec<_> = (0..holders.len()).filter(|&at| holders[at].group.queue != queue).collect();
    candidates.sort_by_key(|&at| holders[at].age);

    // Suspension frees only cores. Memory and GPUs come back only from a task that may be started again.
    for &at in &candidates {
        let (holder, lack) = (&holders[at], (need - free).without_cores());
        let is_borrower = match holder.state {
            HolderState::Running => holdings.borrowed(holder.group.queue) > 0,
            HolderState::Suspended => !holdings.is_owed(holder.group.queue, holder.size.cores),
            HolderState::Starting | HolderState::Leaving => false,
        };
        if is_borrower && holder.may_restart && lack - holder.size != lack {
            holdings.add(holder.group, -i64::from(holder.holds().cores));
            free = free + holder.holds();
            victims.restart.push(at);
        }
    }
    let fits = |free: Resources, holdings: &Holdings| {
        free.covers(need + Resources::cores(holdings.kept_from(queue)))
    };
    for at in candidates.into_iter().filter(|at| !victims.restart.contains(at)) {
        let holder = &holders[at];
        if !fits(free, &holdings)
            && holder.state == HolderState::Running
            && holdings.borrowed(holder.group.queue) > 0
        {
            holdings.add(holder.group, -i64::from(holder.size.cores));
            free = free + Resources::cores(holder.size.cores);
            victims.suspend.push(at);
        }
    }
    if !fits(free, &holdings) {
        return PreemptedTasks::default();
    } else if is_awaiting || !victims.restart.is_empty() {
        // Suspended tasks would be resumed at once, since the new task cannot start until the stopped ones have
        // gone.
        victims.suspend.clear();
    }
    victims
}

/// The youngest tasks, borrowers first, whose suspension frees `cores` for a reservation.
/// Only the holders at the positions that `may_suspend` allows are chosen, even if they free too few.
pub fn make_way(
    rules: &SharingRules,
    site: &SiteSnapshot<'_>,
    mut cores: u32,
    may_suspend: impl Fn(usize) -> bool,
) -> Vec<usize> {
    if cores == 0 {
        return Vec::new();
    }
    let holders = site.holders;
    let holdings = Holdings::new(rules, site.cores, site.holders);
    let mut running: Vec<_> = (0..holders.len())
        .filter(|&at| holders[at].state == HolderState::Running && may_suspend(at))
        .collect();
    running.sort_by_key(|&at| (holdings.borrowed(holders[at].group.queue) == 0, holders[at].age));
    let mut chosen = Vec::new();
    for at in running {
        if cores == 0 {
            break;
        }
        cores = cores.saturating_sub(holders[at].size.cores);
        chosen.push(at);
    }
    chosen
}
