//! Filling this site's cores, and saying what room is left for guests.

use std::sync::Arc;
use std::time::Duration;

use common::cause::StartFailure;
use common::message::Offer;
use common::{
    Exit, FreeCapacity, JobSpec, Load, Outcome, Resources, RunId, SiteForecast, SiteId, TaskSize, Time,
};
use policy::{BusyTask, QueueEntry, QueueProjection, RunningTask};
use uuid::Uuid;

use super::claim_ahead::SHORT_TASK_LIMIT;
use super::run_table::{RunPhase, RunRow};
use crate::outbox::When;
use crate::{Effect, Row, Site, StartRun, Task};

/// A plan that keeps cores for a waiting job is redone after this long.
const REPLAN_INTERVAL: Duration = Duration::from_secs(10);

/// The room that the last plan left. It holds while its inputs do, except for the time that has passed.
#[derive(Clone, Copy)]
pub(super) struct CachedPlan {
    plan_inputs: PlanInputs,
    free_capacity: FreeCapacity,
    at: Time,
}

/// Everything that a plan is worked out from. The plan is redone when any of it differs, so the code that changes it
/// need not say so.
#[derive(Clone, Copy, PartialEq, Eq)]
struct PlanInputs {
    queue_version: u64,
    runs_version: u64,
    calendar_version: u64,
    bids_version: u64,
    may_place: bool,
    open_cores: u32,
}

impl Site {
    /// Whether tasks may be started here, or offered from here.
    pub(crate) fn may_place(&self) -> bool {
        self.runs.keeper.is_some() && self.rollback_check.is_over() && !self.leaving
    }

    pub(crate) fn start_what_fits(&mut self) {
        if self.planned().is_some() {
            return;
        }
        self.start_queued();
        // This comes first, so that no later task is backfilled ahead of one that can have guests' cores now.
        let mut guest_grace_ends = self.put_own_first().again;
        let mut free_capacity = self.fill_idle_cores();
        if self.uses_sharing_policy() {
            // The sharing policy may have resumed a guest on cores that a task of this site wants.
            let taken = self.put_own_first();
            guest_grace_ends = taken.again;
            if taken.has_suspended {
                free_capacity = self.fill_idle_cores();
            }
        }
        self.runs.grace_ends = self.runs.grace_ends.into_iter().chain(guest_grace_ends).min();
        self.claim_ahead();
        self.runs.planned =
            Some(CachedPlan { plan_inputs: self.plan_inputs(), free_capacity, at: self.now.time });
    }

    /// Returns the room that is left.
    fn fill_idle_cores(&mut self) -> FreeCapacity {
        self.runs.grace_ends = None;
        if self.uses_sharing_policy() { self.share_out() } else { self.start_in_turn() }
    }

    /// Starts waiting tasks in the queue's order, with backfill. Returns the room that is left.
    fn start_in_turn(&mut self) -> FreeCapacity {
        let plan = self.plan();
        for entry in plan.start {
            self.place_here(entry);
        }
        self.start_queued();
        plan.free_capacity
    }

    /// Begins an attempt at this site for each task of a queue entry.
    pub(crate) fn place_here(&mut self, entry: QueueEntry) {
        let Some(live) = self.job_table.get(entry.job) else { return };
        let (me, job, declined) = (self.me, live.job.clone(), live.declined.clone());
        for _ in 0..entry.tasks {
            let ticket = self.own.take_ticket();
            let attempt = self.job_table.begin_attempt(&mut self.out, entry, ticket, |task| {
                task.place_at_home(me, ticket, declined.clone())
            });
            let has_retry = |(.., task): (_, _, Task)| task.retries_used < job.retries;
            let may_restart =
                job.retries > 0 && self.job_table.holder(me, attempt.ticket).is_some_and(has_retry);
            let row = RunRow::queued(job.spec.uuid, attempt, entry.task_size, job.line(attempt.index));
            self.add_run(me, &job.spec, RunRow { may_restart, ..row });
        }
    }

    /// The room for guests that can start now. They leave the machine's other work its cores.
    pub(crate) fn room(&self) -> FreeCapacity {
        // Each new guest has a grace of its own, so a stream of them would keep a wide task of this site waiting.
        if !self.runs.promised.is_empty() {
            return FreeCapacity::default();
        }
        let free_capacity = self.planned().unwrap_or_else(|| {
            if self.uses_sharing_policy() { self.shared_room() } else { self.plan().free_capacity }
        });
        let capacity = u64::from(self.open_capacity().resources.cores) * Load::CORE;
        let idle = if self.config.capacity.backend.has_own_queue && self.cluster.wait.is_none() {
            0
        } else if self.config.accept_up_to < 100 {
            (capacity * u64::from(self.config.accept_up_to) / 100).saturating_sub(self.own_load().demand)
                / Load::CORE
        } else {
            let demand = (self.runs.committed_cores() * Load::CORE).saturating_add(self.background.next);
            Load { capacity, demand, ..Load::default() }.free_cores()
        };
        FreeCapacity {
            free: Resources {
                cores: u64::from(free_capacity.free.cores).min(idle) as u32,
                ..free_capacity.free
            },
            ..free_capacity
        }
    }

    /// What a task here can expect once jobs hold `more` cores than they do.
    pub(crate) fn site_forecast(&self, more: u32) -> SiteForecast {
        let cores = self.config.capacity.resources.cores;
        let used = (self.runs.committed_cores() + u64::from(more)).min(cores.into());
        let wait = self.cluster.wait.unwrap_or_default();
        SiteForecast { wait, ..SiteForecast::new(self.config.speed, cores, used, self.background) }
    }

    /// Queues the task at position `at` of an offer, and counts it against any cores that its job has won.
    pub(crate) fn add_guest(&mut self, origin: SiteId, offer: &Offer, at: usize) {
        let row = RunRow::queued(offer.spec.uuid, offer.tasks[at], offer.task_size, offer.lines.get(at));
        self.add_run(
            origin,
            &offer.spec,
            RunRow { may_restart: offer.may_restart, is_single: !offer.is_array, ..row },
        );
        self.accounts.use_win(origin, offer.spec.number);
    }

    fn add_run(&mut self, origin: SiteId, spec: &Arc<JobSpec>, row: RunRow) {
        let id = RunId { origin, ticket: row.attempt.ticket };
        if self.runs.has(id) {
            return;
        }
        if !self.runs.has_job(origin, spec.uuid) {
            self.runs.load_spec(origin, spec.clone());
            self.out.put(Row::Spec(origin, spec.clone()));
        }
        self.out.put(Row::Run(id, row.clone()));
        self.runs.load_run(self.now.time, id, row);
    }

    /// Claims accepted runs in order, while they fit or are short enough to queue at the keeper.
    /// A draining site still runs what it has accepted.
    pub(crate) fn start_queued(&mut self) {
        if !self.may_place() {
            return;
        }
        let Some(journal_id) = self.runs.keeper else { return };
        while let Some(&id) = self.runs.queued.front() {
            let RunRow { task_size, is_ahead: was_ahead, eviction, .. } = self.runs.all[&id].row;
            // A claim that was ahead has lapsed with an agent or a keeper. Its job may since have been held, or run
            // elsewhere.
            if was_ahead || eviction.is_some() {
                self.end_run(id, Outcome::bare(Exit::Returned));
                continue;
            }
            let spec = self.runs.spec(id).clone();
            if let Some(shortfall) = self.config.capacity.shortfall(&spec.requirements) {
                self.end_run(id, Outcome::bare(Exit::not_started(StartFailure::SiteShrank(shortfall))));
                continue;
            }
            let is_ahead = !self.idle().covers(task_size.size);
            if !is_ahead {
                self.runs.last_turnover = self.now.time;
            } else if task_size.size.gpus > 0
                || !self.config.capacity.backend.can_claim_ahead
                || task_size.typical.is_none_or(|typical| typical >= SHORT_TASK_LIMIT)
            {
                return;
            }
            self.claim(id, spec, journal_id, is_ahead);
        }
    }

    /// Records the intent to start a queued run, and has the keeper start it once that is durable.
    fn claim(&mut self, id: RunId, spec: Arc<JobSpec>, journal_id: Uuid, is_ahead: bool) {
        let RunRow { attempt, task_size, .. } = self.runs.all[&id].row;
        let gpus: Vec<_> = self
            .runs
            .free_gpus(self.config.capacity.resources.gpus)
            .take(task_size.size.gpus as usize)
            .collect();
        let Some(run) = self.runs.all.get_mut(&id) else { return };
        run.row.gpus = gpus.clone();
        run.row.is_ahead = is_ahead;
        let line = run.row.line.clone();
        self.runs.set_phase(self.now.time, &mut self.out, id, RunPhase::Claimed { journal_id });
        let room = self.config.capacity.resources - self.runs.held_by_older_keepers();
        let patience = is_ahead.then(|| self.claim_timeout_for(id.origin));
        self.out.emit(
            Effect::Start(StartRun { run: id, spec, attempt, line, gpus, room, patience }),
            When::Durable,
        );
    }

    /// When the waiting jobs should start here. A site with waiting jobs will be full.
    pub(crate) fn timeline(&self) -> QueueProjection<'_> {
        let busy = |(task_size, age): (TaskSize, _)| BusyTask {
            size: task_size.size,
            age,
            expected: task_size.expected,
        };
        let site = (self.open_capacity(), self.site_forecast(u32::MAX));
        QueueProjection::new(
            self.job_table.queue(),
            site,
            self.idle(),
            self.runs.ages(self.now.time).map(busy),
        )
    }

    fn plan_inputs(&self) -> PlanInputs {
        PlanInputs {
            queue_version: self.job_table.queue().versions().any,
            runs_version: self.runs.version,
            calendar_version: self.calendar.version(),
            bids_version: self.accounts.version(),
            may_place: self.may_place(),
            open_cores: self.open_capacity().resources.cores,
        }
    }

    fn planned(&self) -> Option<FreeCapacity> {
        let CachedPlan { free_capacity, at, .. } =
            self.runs.planned.filter(|planned| planned.plan_inputs == self.plan_inputs())?;
        let age = self.now.time - at;
        // While a task of unknown length runs on, the job that cores are kept for starts later than planned.
        let is_stale = free_capacity.spare != free_capacity.free && age > REPLAN_INTERVAL
            || self.runs.grace_ends.is_some_and(|end| end <= self.now.time);
        (!is_stale)
            .then_some(FreeCapacity { until: free_capacity.until.saturating_sub(age), ..free_capacity })
    }

    pub(crate) fn idle(&self) -> Resources {
        let all = self.config.capacity.resources;
        Resources { gpus: self.runs.free_gpus(all.gpus).count() as u32, ..all - self.runs.held }
    }

    /// Whether waiting tasks may be given cores. Runs that have been accepted already come first.
    pub(crate) fn may_plan(&self) -> bool {
        self.may_place() && self.runs.queued.is_empty()
    }

    fn plan(&self) -> policy::BackfillPlan {
        if !self.may_plan() {
            return policy::BackfillPlan::default();
        }
        let capacity = self.open_capacity();
        let running = self.runs.ages(self.now.time).map(|(task_size, age)| RunningTask::new(task_size, age));
        policy::plan(self.job_table.queue(), capacity, self.idle().meet(capacity.resources), running)
    }

    /// The load on the cores that this site offers.
    pub(crate) fn own_load(&self) -> Load {
        let capacity = &self.config.capacity;
        let waiting = self.job_table.queue().demand().filter(|(class, _)| class.suits_home(capacity));
        let (used, waiting) = (self.runs.committed_cores(), waiting.map(|(_, cores)| cores).sum::<u64>());
        let (cores, idle) =
            (used.saturating_add(waiting), u64::from(capacity.resources.cores).saturating_sub(used));
        Load {
            capacity: u64::from(capacity.resources.cores) * Load::CORE,
            demand: cores.saturating_mul(Load::CORE).saturating_add(self.background.next),
            speed: self.config.speed,
            backfill_cores: if waiting > 0 { idle as u32 } else { 0 },
        }
    }
}
