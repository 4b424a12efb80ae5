//! The site's cores as the sharing policy sees them: less those that are reserved, and with those that bids have won.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::{FreeCapacity, JobNo, JobSpec, Resources, RunId, SiteId};
use policy::RunningTask;
use policy::sharing::{CoreHolder, HolderState, QueueBid, SiteSnapshot, TaskGroup};

use super::run_table::Preemption;
use crate::Site;

/// Who holds the site's cores at one moment.
pub(super) struct CoreOccupancy {
    /// The runs that the first of `holders` stand for. The rest are cores that bids have won.
    pub runs: Vec<RunId>,
    pub holders: Vec<CoreHolder>,
    /// Claims that wait at the keeper, and so hold nothing.
    pub excess: BTreeSet<RunId>,
    /// The cores of each hold in force that none of its tasks has.
    unused: BTreeMap<(SiteId, JobNo), u32>,
    cores: u32,
    idle: Resources,
    bids: Vec<QueueBid>,
}

impl CoreOccupancy {
    /// The holds in force that have cores to spare, of the sites that `counts` chooses.
    pub fn unfilled(&self, counts: impl Fn(SiteId) -> bool) -> impl Iterator<Item = ((SiteId, JobNo), u32)> {
        let all = self.unused.iter().map(|(&id, &cores)| (id, cores));
        all.filter(move |&((asker, _), cores)| cores > 0 && counts(asker))
    }

    /// The cores that those holds keep idle, or are still owed.
    pub fn kept(&self, counts: impl Fn(SiteId) -> bool) -> u32 {
        self.unfilled(counts).fold(0, |sum, (_, cores)| sum.saturating_add(cores))
    }
}

impl Site {
    /// Whether a reservation of `asker` may suspend this site's own tasks. Any may suspend guests.
    pub(super) fn may_suspend_own_tasks(&self, asker: SiteId) -> bool {
        asker == self.me || self.config.others_may_suspend
    }

    /// The cores that a reservation or a bid has set aside for this job, if there are any.
    pub(crate) fn room_set_aside(&self, origin: SiteId, spec: &JobSpec) -> Option<FreeCapacity> {
        let hold = spec
            .reservation
            .map(|number| (origin, number))
            .filter(|id| self.calendar.in_force().contains_key(id));
        let won = || self.accounts.wins().find(|&(id, ..)| id == (origin, spec.number));
        let cores = match hold {
            Some(hold @ (asker, _)) => {
                let occupancy = self.occupancy();
                // Were this hold to take a firm one's idle cores, that would suspend the site's own tasks for it.
                let spoken_for = if self.may_suspend_own_tasks(asker) {
                    0
                } else {
                    occupancy.kept(|other| self.may_suspend_own_tasks(other))
                };
                occupancy.unused[&hold].min(self.idle().cores.saturating_sub(spoken_for))
            }
            None => won().map(|(.., task_size, tasks)| task_size.size.cores.saturating_mul(tasks))?,
        };
        let cores = if self.may_plan() { cores.min(self.open_capacity().resources.cores) } else { 0 };
        let idle = self.idle();
        Some(FreeCapacity::open(Resources { cores: cores.min(idle.cores), ..idle }))
    }

    pub(super) fn snapshot<'a>(&'a self, occupancy: &'a CoreOccupancy) -> SiteSnapshot<'a> {
        let CoreOccupancy { holders, excess, cores, idle, bids, .. } = occupancy;
        let (capacity, installed) = (self.open_capacity(), self.config.capacity.resources.cores);
        let (queue, is_overclaimed) = (self.job_table.queue(), !excess.is_empty());
        SiteSnapshot { queue, capacity, installed, cores: *cores, idle: *idle, holders, bids, is_overclaimed }
    }

    pub(super) fn occupancy(&self) -> CoreOccupancy {
        let (mut unused, mut runs, mut holders) = (self.calendar.in_force().clone(), Vec::new(), Vec::new());
        let excess = self.claims_in_excess();
        for (&id, claim) in self.runs.claimed.iter().filter(|(id, _)| !excess.contains(id)) {
            let hold = self.runs.spec(id).reservation.and_then(|number| unused.get_mut(&(id.origin, number)));
            match hold.filter(|unused| (1..=**unused).contains(&claim.task_size.size.cores)) {
                Some(unused) => *unused -= claim.task_size.size.cores,
                None => {
                    runs.push(id);
                    holders.push(self.holder(id));
                }
            }
        }
        let kept = unused.values().fold(0, |sum: u32, &cores| sum.saturating_add(cores));
        let mut idle = self.idle() - Resources::cores(kept);
        for (_, bidder, task_size, tasks) in self.accounts.wins() {
            let (group, standing) = (self.bidding_group(bidder), HolderState::Starting);
            let holder = CoreHolder {
                group,
                size: task_size.size,
                left: None,
                age: Duration::ZERO,
                state: standing,
                may_restart: false,
            };
            for _ in 0..tasks {
                idle = idle - holder.size;
                holders.push(holder);
            }
        }
        let (cores, bids) = (
            self.config.capacity.resources.cores.saturating_sub(self.reserved_cores()),
            self.accounts.open_bids(self.bidding_group(0)),
        );
        CoreOccupancy { runs, holders, excess, unused, cores, idle, bids }
    }

    /// A job of another site that pays its way is no guest: it contends with the default queue's own.
    fn bidding_group(&self, bidder: u64) -> TaskGroup {
        let mut group = self.config.queues.group(None, 0);
        group.bidder = bidder;
        group
    }

    /// A claimed run, as the sharing policy sees it.
    pub(super) fn holder(&self, id: RunId) -> CoreHolder {
        let (run, spec) = (&self.runs.all[&id], self.runs.spec(id));
        let age = self.runs.claimed[&id].age(self.now.time);
        let group = if id.origin == self.me {
            self.job_table.get(spec.number).map_or_else(|| self.bidding_group(0), |live| live.group)
        } else {
            self.accounts
                .bidder(id.origin, spec.number)
                .map_or_else(|| self.config.queues.guests(), |bidder| self.bidding_group(bidder))
        };
        let standing = match run.row.preemption {
            Some(Preemption::Suspended) => HolderState::Suspended,
            Some(Preemption::Stopped) => HolderState::Leaving,
            None if run.is_unwanted() => HolderState::Leaving,
            // Only a cluster's admin can suspend a job there.
            None if run.started.is_none() || !self.config.capacity.backend.can_suspend => {
                HolderState::Starting
            }
            None => HolderState::Running,
        };
        let (task_size, may_restart) = (run.row.task_size, run.row.may_restart && !run.is_unwanted());
        CoreHolder {
            group,
            size: task_size.size,
            left: RunningTask::new(task_size, age).left,
            age,
            state: standing,
            may_restart,
        }
    }

    /// How many of this site's cores are reserved now.
    pub fn reserved_cores(&self) -> u32 {
        self.calendar.in_force().values().fold(0, |sum, &cores| sum.saturating_add(cores))
    }
}
