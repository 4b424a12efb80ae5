//! Carries out what [`policy::sharing`] decides, at a site with queues, classes, bids or a reservation.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::message::SuspensionCause;
use common::{FreeCapacity, JobNo, RunId, SiteId};
use policy::AllowedSites;
use policy::sharing::{CoreHolder, HolderState, Holdings, QueueRules, SharingDecision, make_way};

use super::occupancy::CoreOccupancy;
use super::run_table::Preemption;
use crate::outbox::When;
use crate::{Effect, Site};

/// The present state of one queue. All counts are of cores.
#[derive(Clone, Copy, Debug)]
pub struct QueueView<'a> {
    pub name: &'a str,
    pub rules: &'a QueueRules,
    pub quota: u32,
    pub ceiling: u32,
    pub running: u64,
    pub suspended: u64,
    pub waiting: u64,
}

/// What a waiting job's queue has to do with its wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuotaWait {
    /// The queue may hold no more.
    AtLimit,
    /// It would have to borrow, and other queues want their cores or do not lend them.
    OverQuota,
    /// Its quota covers the job, so borrowers are suspended after this grace time.
    Owed(Duration),
}

impl Site {
    /// Whether the sharing policy decides what runs here. It must while runs are suspended, even if the queues have
    /// been removed.
    pub(crate) fn uses_sharing_policy(&self) -> bool {
        self.config.queues.is_configured
            || self.config.disk.is_some()
            || self.calendar.is_near()
            || self.accounts.has_bids()
            || !self.runs.suspended.is_empty()
    }

    /// The state of each queue. There are none at a site without queues.
    pub fn queues(&self) -> Vec<QueueView<'_>> {
        let (rules, cores) = (&*self.config.queues, self.config.capacity.resources.cores);
        if !rules.is_configured {
            return Vec::new();
        }
        let view = |(id, name, own)| {
            let (quota, ceiling) = (rules.quota(id, cores), rules.ceiling(id, cores));
            (id, QueueView { name, rules: own, quota, ceiling, running: 0, suspended: 0, waiting: 0 })
        };
        let mut views: BTreeMap<_, _> = rules.iter().map(view).collect();
        let occupancy = self.occupancy();
        for CoreHolder { group, size, state: standing, .. } in occupancy.holders {
            let Some(view) = views.get_mut(&group.queue) else { continue };
            if standing == HolderState::Suspended {
                view.suspended += u64::from(size.cores);
            } else {
                view.running += u64::from(size.cores);
            }
        }
        let queued = self
            .job_table
            .queue()
            .demand()
            .filter(|(class, _)| class.allowed_sites != AllowedSites::OutsideCluster);
        let queued = queued.map(|(class, cores)| (class.group, cores));
        let claimed = occupancy.excess.into_iter().map(|id| self.holder(id));
        for (group, cores) in queued.chain(claimed.map(|holder| (holder.group, holder.size.cores.into()))) {
            views.entry(group.queue).and_modify(|view| view.waiting = view.waiting.saturating_add(cores));
        }
        views.into_values().collect()
    }

    /// The name of a job's queue, and how its quota bears on the job, if that could run on this site's unreserved
    /// cores.
    pub fn shortage(&self, job: JobNo) -> Option<(&str, QuotaWait)> {
        let rules = &*self.config.queues;
        let live = self
            .job_table
            .get(job)
            .filter(|live| rules.is_configured && live.class().suits_home(self.open_capacity()))?;
        let (queue, cores) = (live.group.queue, live.job.spec.requirements.resources.cores);
        let occupancy = self.occupancy();
        let shared = Some(self.snapshot(&occupancy).cores).filter(|&shared| shared >= cores)?;
        let holdings = Holdings::new(rules, shared, &occupancy.holders);
        let shortage = match holdings.is_owed(queue, cores) {
            true => QuotaWait::Owed(rules.grace),
            false if holdings.allows(queue, cores) || rules.ceiling(queue, shared) == shared => {
                QuotaWait::OverQuota
            }
            false => QuotaWait::AtLimit,
        };
        Some((rules.name(queue), shortage))
    }

    /// The job of a run that is suspended here, and what it was suspended for.
    pub fn suspension_of(&self, id: RunId) -> Option<(JobNo, u32, &SuspensionCause)> {
        let row = &self.runs.all.get(&id)?.row;
        Some((self.runs.spec(id).number, row.attempt.index, row.suspension.as_ref()?))
    }

    pub(super) fn shared_room(&self) -> FreeCapacity {
        if !self.may_plan() {
            return FreeCapacity::default();
        }
        self.runs.sharing_policy.room(self.now.time, &self.config.queues, &self.snapshot(&self.occupancy()))
    }

    /// Starts, suspends and resumes tasks until the policy is content. Returns the room that is left for guests.
    pub(super) fn share_out(&mut self) -> FreeCapacity {
        let mut resumed = BTreeSet::new();
        while self.may_plan() {
            let mut occupancy = self.occupancy();
            // None is suspended again in the same moment, so this loop ends.
            let holders = occupancy.runs.iter().zip(&mut occupancy.holders);
            for (id, holder) in holders {
                if resumed.contains(id) {
                    holder.state = HolderState::Starting;
                }
            }
            if self.clear_reserved_cores(&occupancy) {
                continue;
            }
            let decision = self.decide(&occupancy);
            if !decision.changes_anything() {
                self.charge(Some(decision.paying));
                return decision.free_capacity;
            }
            resumed.extend(decision.resume.iter().map(|&at| occupancy.runs[at]));
            self.carry_out(decision, &occupancy.runs);
        }
        FreeCapacity::default()
    }

    /// Suspends tasks that hold reserved cores. Returns whether it found any that it may suspend.
    fn clear_reserved_cores(&mut self, occupancy: &CoreOccupancy) -> bool {
        if self.calendar.in_force().is_empty() {
            return false;
        }
        let (snapshot, idle) = (self.snapshot(occupancy), self.idle().cores);
        let way = |cores: u32, may_suspend: &dyn Fn(usize) -> bool| {
            make_way(&self.config.queues, &snapshot, cores.saturating_sub(idle), may_suspend)
        };
        let is_guest = |at: usize| occupancy.runs.get(at).is_some_and(|run| run.origin != self.me);
        let for_others = self.latest_unfilled(occupancy, |asker| !self.may_suspend_own_tasks(asker));
        let for_firm = self.latest_unfilled(occupancy, |asker| self.may_suspend_own_tasks(asker));
        let choices = [
            for_others.map(|cause| (way(occupancy.kept(|_| true), &is_guest), cause)),
            for_firm.map(|cause| {
                (way(occupancy.kept(|asker| self.may_suspend_own_tasks(asker)), &|_| true), cause)
            }),
        ];
        let Some((holders, cause)) = choices.into_iter().flatten().find(|(holders, _)| !holders.is_empty())
        else {
            return false;
        };
        for at in holders {
            self.preempt(occupancy.runs[at], Some(Preemption::Suspended), Some(cause.clone()));
        }
        self.start_queued();
        true
    }

    /// Of the chosen sites' reservations that do not use all their cores, the last to begin.
    fn latest_unfilled(
        &self,
        occupancy: &CoreOccupancy,
        counts: impl Fn(SiteId) -> bool,
    ) -> Option<SuspensionCause> {
        let holds = occupancy.unfilled(counts).filter_map(|(id, _)| Some((id, self.calendar.get(id)?)));
        let ((asker, number), hold) = holds.max_by_key(|(_, hold)| hold.period.start)?;
        Some(SuspensionCause::Reservation { asker, number, user: hold.user.clone() })
    }

    fn decide(&mut self, occupancy: &CoreOccupancy) -> SharingDecision {
        let mut sharing_policy = std::mem::take(&mut self.runs.sharing_policy);
        let latest_start = |job| {
            let live = self.job_table.get(job)?;
            let length = self.job_table.task_size(live).bound().unwrap_or_default();
            Some(self.now.time + (live.job.deadline? - self.now.wall).saturating_sub(length))
        };
        let decision = sharing_policy.decide(
            self.now.time,
            &self.config.queues,
            &self.snapshot(occupancy),
            latest_start,
        );
        self.runs.sharing_policy = sharing_policy;
        self.runs.grace_ends = decision.again;
        decision
    }

    fn carry_out(
        &mut self,
        SharingDecision { start, resume, suspend, restart, reclaimer, .. }: SharingDecision,
        runs: &[RunId],
    ) {
        for at in suspend {
            let cause = reclaimer.map(|queue| SuspensionCause::Queue(self.config.queues.name(queue).into()));
            self.preempt(runs[at], Some(Preemption::Suspended), cause);
        }
        for at in restart {
            self.preempt(runs[at], Some(Preemption::Stopped), None);
        }
        for at in resume {
            self.preempt(runs[at], None, None);
        }
        for entry in start {
            if !self.award(entry) {
                self.place_here(entry);
            }
        }
        self.start_queued();
    }

    /// Tells the keeper whether a run is suspended or must stop. It may have missed that, if an agent died before
    /// saying so.
    pub(super) fn repeat_preemption(&mut self, id: RunId) {
        let Some(run) = self.runs.all.get(&id) else { return };
        self.out.emit(
            match run.row.preemption {
                _ if run.row.eviction.is_some() => Effect::Stop(id),
                Some(Preemption::Stopped) => Effect::Stop(id),
                preemption => Effect::Suspend(id, preemption.is_some()),
            },
            When::Durable,
        );
    }

    pub(super) fn preempt(
        &mut self,
        id: RunId,
        preemption: Option<Preemption>,
        suspension: Option<SuspensionCause>,
    ) {
        self.runs.set_preemption(self.now.time, &mut self.out, id, preemption, suspension);
        self.repeat_preemption(id);
        self.report_run(id);
    }
}
