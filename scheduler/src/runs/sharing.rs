//! Carries out what [`policy::sharing`] decides, at a site with queues, classes, bids or a reservation.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::{JobNo, RunId, Window};
use policy::Reach;
use policy::sharing::{Decision, Holder, Holdings, QueueRules, Standing, make_way};

use super::Preemption;
use super::occupancy::Occupancy;
use crate::{Effect, Site};

/// One queue now. All counts are of cores.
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
pub enum Shortage {
    /// The queue may hold no more.
    AtLimit,
    /// It would have to borrow, and other queues want their cores or do not lend them.
    OverQuota,
    /// Its quota covers the job, so borrowers are suspended after this grace time.
    Owed(Duration),
}

impl Site {
    /// Suspended runs are resumed even if the queues have since been removed.
    pub(crate) fn is_shared(&self) -> bool {
        self.config.queues.is_configured
            || self.config.disk.is_some()
            || self.calendar.is_near
            || self.teller.has_bids()
            || !self.runs.suspended.is_empty()
    }

    /// Empty at a site without queues.
    pub fn queues(&self) -> Vec<QueueView<'_>> {
        let (rules, cores) = (&*self.config.queues, self.config.kit.resources.cores);
        if !rules.is_configured {
            return Vec::new();
        }
        let view = |(id, name, own)| {
            let (quota, ceiling) = (rules.quota(id, cores), rules.ceiling(id, cores));
            (id, QueueView { name, rules: own, quota, ceiling, running: 0, suspended: 0, waiting: 0 })
        };
        let mut views: BTreeMap<_, _> = rules.iter().map(view).collect();
        let occupancy = self.occupancy();
        for Holder { group, size, standing, .. } in occupancy.holders {
            views.entry(group.queue).and_modify(|view| {
                *if standing == Standing::Suspended { &mut view.suspended } else { &mut view.running } +=
                    u64::from(size.cores);
            });
        }
        let queued = self.ledger.queue().demand().filter(|(class, _)| class.reach != Reach::Away);
        let queued = queued.map(|(class, cores)| (class.group, cores));
        let claimed = occupancy.excess.into_iter().map(|id| self.holder(id));
        for (group, cores) in queued.chain(claimed.map(|holder| (holder.group, holder.size.cores.into()))) {
            views.entry(group.queue).and_modify(|view| view.waiting = view.waiting.saturating_add(cores));
        }
        views.into_values().collect()
    }

    /// For a job that could run on this site's unreserved cores, with its queue's name.
    pub fn shortage(&self, job: JobNo) -> Option<(&str, Shortage)> {
        let rules = &*self.config.queues;
        let live = self
            .ledger
            .get(job)
            .filter(|live| rules.is_configured && live.class().suits_home(self.open_kit()))?;
        let (queue, cores) = (live.group.queue, live.job.spec.kit.resources.cores);
        let occupancy = self.occupancy();
        let shared = Some(self.floor(&occupancy).cores).filter(|&shared| shared >= cores)?;
        let holdings = Holdings::new(rules, shared, &occupancy.holders);
        let shortage = match holdings.is_owed(queue, cores) {
            true => Shortage::Owed(rules.grace),
            false if holdings.allows(queue, cores) || rules.ceiling(queue, shared) == shared => {
                Shortage::OverQuota
            }
            false => Shortage::AtLimit,
        };
        Some((rules.name(queue), shortage))
    }

    pub(super) fn shared_room(&self) -> Window {
        if !self.may_plan() {
            return Window::default();
        }
        self.runs.sharer.room(self.now.time, &self.config.queues, &self.floor(&self.occupancy()))
    }

    /// Returns the room that is left for guests.
    pub(super) fn share_out(&mut self) -> Window {
        let mut resumed = BTreeSet::new();
        while self.may_plan() {
            let mut occupancy = self.occupancy();
            // None is suspended again in the same moment, so this loop ends.
            let holders = occupancy.runs.iter().zip(&mut occupancy.holders);
            holders
                .filter(|(id, _)| resumed.contains(*id))
                .for_each(|(_, it)| it.standing = Standing::Starting);
            let decision = self.decide(&occupancy);
            if !decision.changes_anything() {
                self.charge(Some(decision.paying));
                return decision.window;
            }
            resumed.extend(decision.resume.iter().map(|&at| occupancy.runs[at]));
            self.carry_out(decision, &occupancy.runs);
        }
        Window::default()
    }

    /// Reserved cores are cleared before anything else.
    fn decide(&mut self, occupancy: &Occupancy) -> Decision {
        let suspend = make_way(&self.config.queues, &self.floor(occupancy), occupancy.overrun);
        if !suspend.is_empty() {
            return Decision { suspend, ..Decision::default() };
        }
        let mut sharer = std::mem::take(&mut self.runs.sharer);
        let latest_start = |job| {
            let live = self.ledger.get(job)?;
            let length = self.ledger.shape(live).bound().unwrap_or_default();
            Some(self.now.time + (live.job.deadline? - self.now.wall).saturating_sub(length))
        };
        let decision =
            sharer.decide(self.now.time, &self.config.queues, &self.floor(occupancy), latest_start);
        (self.runs.sharer, self.runs.grace_ends) = (sharer, decision.again);
        decision
    }

    fn carry_out(&mut self, Decision { start, resume, suspend, restart, .. }: Decision, runs: &[RunId]) {
        let changes =
            [(suspend, Some(Preemption::Suspended)), (restart, Some(Preemption::Evicted)), (resume, None)];
        for (holders, preemption) in changes {
            holders.into_iter().for_each(|at| self.preempt(runs[at], preemption));
        }
        for entry in start {
            if !self.award(entry) {
                self.place_here(entry);
            }
        }
        self.start_queued();
    }

    /// A keeper may have missed the last word on a run, which then died with its agent.
    pub(super) fn repeat_preemption(&mut self, id: RunId) {
        let Some(run) = self.runs.all.get(&id) else { return };
        self.out.once_durable(match run.row.preemption {
            Some(Preemption::Evicted) => Effect::Stop(id),
            preemption => Effect::Suspend(id, preemption.is_some()),
        });
    }

    fn preempt(&mut self, id: RunId, preemption: Option<Preemption>) {
        self.runs.set_preemption(self.now.time, &mut self.out, id, preemption);
        self.repeat_preemption(id);
        self.report_run(id);
    }
}
