//! The table of the runs at this site, with sums of what they hold.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use common::cause::{EvictionCause, StartDelay};
use common::message::{Attempt, RunUpdate, SuspensionCause};
use common::{JobNo, JobSpec, Outcome, Output, Resources, RunId, SiteId, TaskSize, Ticket, Time, WallTime};
use policy::sharing::SharingPolicy;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::start::CachedPlan;
use crate::outbox::Outbox;
use crate::{Row, RowKey, StartRun};

/// A run, as the site that hosts it stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRow {
    pub job: Uuid,
    pub attempt: Attempt,
    #[serde(rename = "shape")]
    pub task_size: TaskSize,
    pub line: Option<String>,
    /// Its GPUs, by position among the site's. They are chosen when the run is claimed.
    pub gpus: Vec<u32>,
    pub phase: RunPhase,
    /// It was claimed before there was room for it.
    pub is_ahead: bool,
    /// Its owner has allowed it another attempt.
    #[serde(default)]
    pub may_restart: bool,
    #[serde(default)]
    pub preemption: Option<Preemption>,
    /// What it was suspended for, while it is suspended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<SuspensionCause>,
    /// Why this guest is to be stopped, or given back if it has not started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub eviction: Option<EvictionCause>,
    /// The site's owner has had this guest's output and files deleted, or will when it ends.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cleared: bool,
    /// Its job is known not to be an array. This is noted only for guests.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_single: bool,
}

/// What has been done to a run for a queue that wanted its cores back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Preemption {
    Suspended,
    /// It has been told to stop, and is to be started again.
    #[serde(rename = "Evicted")]
    Stopped,
}

impl RunRow {
    /// A run that has just been accepted.
    pub(super) fn queued(job: Uuid, attempt: Attempt, task_size: TaskSize, line: Option<&String>) -> Self {
        Self {
            job,
            attempt,
            task_size,
            line: line.cloned(),
            gpus: Vec::new(),
            phase: RunPhase::Queued,
            is_ahead: false,
            may_restart: false,
            preemption: None,
            suspension: None,
            eviction: None,
            is_cleared: false,
            is_single: false,
        }
    }

    /// The room that the run takes up now. A suspended run holds no cores.
    fn held_size(&self) -> TaskSize {
        match self.preemption {
            Some(Preemption::Suspended) => {
                TaskSize { size: self.task_size.size.without_cores(), ..TaskSize::default() }
            }
            _ => self.task_size,
        }
    }
}

/// How far a run has come at its site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunPhase {
    /// It is accepted, and has certainly not started.
    Queued,
    /// The intent to start, durable before the keeper hears of it. Only a keeper with this journal can say whether
    /// it did start.
    Claimed {
        #[serde(rename = "lineage")]
        journal_id: Uuid,
    },
    /// It has ended, and is kept until the origin confirms that it has the outcome.
    Ended(Outcome),
}

pub(super) struct HostedRun {
    pub(super) row: RunRow,
    /// Why the cluster or the keeper has not started it.
    pub(super) parked: Option<Box<StartDelay>>,
    pub(super) started: Option<WallTime>,
    pub(super) cancelling: bool,
}

impl HostedRun {
    /// Whether its origin has cancelled it, or this site has evicted it.
    pub(super) fn is_unwanted(&self) -> bool {
        self.cancelling || self.row.eviction.is_some()
    }
}

/// What forecasts need of a claimed run, kept apart so that going through them all is quick.
#[derive(Clone, Copy)]
pub(super) struct ClaimedRun {
    pub(super) task_size: TaskSize,
    pub(super) since: Time,
    /// How long it had run before `since`.
    pub(super) earlier: Duration,
}

impl ClaimedRun {
    pub(super) fn age(&self, now: Time) -> Duration {
        if self.task_size.size.cores == 0 {
            self.earlier
        } else {
            (now - self.since).saturating_add(self.earlier)
        }
    }
}

/// The runs at this site, with sums of what they hold.
#[derive(Default)]
pub(crate) struct RunTable {
    pub(super) all: BTreeMap<RunId, HostedRun>,
    /// Each job that has runs here, and how many.
    specs: BTreeMap<(SiteId, Uuid), (Arc<JobSpec>, usize)>,
    pub(super) queued: VecDeque<RunId>,
    pub(super) claimed: BTreeMap<RunId, ClaimedRun>,
    /// What claimed runs hold, by their typical length.
    pub(super) by_length: BTreeMap<Duration, Resources>,
    queued_cores: u64,
    pub(super) held: Resources,
    /// GPUs that the machine's owner is using.
    foreign_gpus: BTreeSet<u32>,
    /// Rises whenever the room here may have changed.
    pub(super) version: u64,
    pub(super) planned: Option<CachedPlan>,
    /// When a task last ended here, or was given idle cores.
    pub(super) last_turnover: Time,
    pub(super) suspended: BTreeSet<RunId>,
    pub(super) sharing_policy: SharingPolicy,
    /// How many waiting tasks of each job here are about to get guests' cores.
    pub promised: BTreeMap<JobNo, u64>,
    /// When cores may next be taken back, from a queue or from a guest.
    pub grace_ends: Option<Time>,
    /// The id of the keeper's journal, while there is a keeper.
    pub keeper: Option<Uuid>,
    /// Runs that keepers from before an upgrade have. Some may have ended since.
    pub(super) with_older_keepers: Vec<RunId>,
}

impl RunTable {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn has_job(&self, origin: SiteId, job: Uuid) -> bool {
        self.specs.contains_key(&(origin, job))
    }

    pub fn has(&self, id: RunId) -> bool {
        self.all.contains_key(&id)
    }

    /// Whether the present keeper may be told to start this run.
    pub fn is_claimed(&self, id: RunId) -> bool {
        let claim = self.keeper.map(|journal_id| RunPhase::Claimed { journal_id });
        self.all.get(&id).is_some_and(|run| Some(&run.row.phase) == claim.as_ref())
    }

    /// The resources that the runs of older keepers hold, which the present keeper cannot see.
    pub(super) fn held_by_older_keepers(&self) -> Resources {
        let claims = self.with_older_keepers.iter().filter_map(|id| self.claimed.get(id));
        claims.fold(Resources::default(), |held, claim| held + claim.task_size.size)
    }

    /// Why some run here has not started, although it has its cores.
    pub fn parked_cause(&self) -> Option<&StartDelay> {
        self.claimed.keys().find_map(|id| self.all[id].parked.as_deref())
    }

    /// Whether a start that waited for its write still stands. A run that was claimed again may have other GPUs.
    pub fn may_start(&self, start: &StartRun) -> bool {
        self.is_claimed(start.run) && self.all[&start.run].row.gpus == start.gpus
    }

    pub fn origins(&self) -> impl Iterator<Item = SiteId> + '_ {
        self.specs.keys().map(|&(origin, _)| origin)
    }

    /// The job of each of an origin's runs that has not ended.
    pub fn unfinished_specs_of(&self, origin: SiteId) -> impl Iterator<Item = &JobSpec> {
        self.unfinished().filter(move |id| id.origin == origin).map(|id| &**self.spec(id))
    }

    pub fn unfinished_guests(&self, me: SiteId) -> Vec<RunId> {
        self.unfinished().filter(|id| id.origin != me).collect()
    }

    fn unfinished(&self) -> impl Iterator<Item = RunId> {
        self.queued.iter().chain(self.claimed.keys()).copied()
    }

    /// Whether any guest is claimed. The claims are in order of origin, so the two ends tell.
    pub(super) fn has_claimed_guests(&self, me: SiteId) -> bool {
        let ends = [self.claimed.first_key_value(), self.claimed.last_key_value()];
        ends.into_iter().flatten().any(|(id, _)| id.origin != me)
    }

    pub fn committed_cores(&self) -> u64 {
        self.queued_cores + u64::from(self.held.cores)
    }

    pub fn set_foreign_gpus(&mut self, gpus: BTreeSet<u32>) {
        self.foreign_gpus = gpus;
        self.version += 1;
    }

    pub fn load_spec(&mut self, origin: SiteId, spec: Arc<JobSpec>) {
        self.specs.insert((origin, spec.uuid), (spec, 0));
    }

    pub fn load_run(&mut self, now: Time, id: RunId, row: RunRow) {
        let Some((_, count)) = self.specs.get_mut(&(id.origin, row.job)) else { return };
        *count += 1;

        self.all.insert(id, HostedRun { row, parked: None, started: None, cancelling: false });
        self.enter(now, id);
    }

    pub(super) fn spec(&self, id: RunId) -> &Arc<JobSpec> {
        &self.specs[&(id.origin, self.all[&id].row.job)].0
    }

    pub fn held_cores(&self) -> u32 {
        self.held.cores
    }

    pub fn phase(&self, id: RunId) -> Option<&RunPhase> {
        self.all.get(&id).map(|run| &run.row.phase)
    }

    pub fn has_started(&self, id: RunId) -> bool {
        self.all.get(&id).is_some_and(|run| run.started.is_some())
    }

    /// Notes that a run is to be stopped. Returns whether that is news.
    pub fn mark_cancelling(&mut self, id: RunId) -> bool {
        self.all.get_mut(&id).is_some_and(|run| !std::mem::replace(&mut run.cancelling, true))
    }

    /// Records that a guest is to be evicted. Returns whether that is news.
    pub fn mark_evicted(&mut self, out: &mut Outbox, id: RunId, cause: EvictionCause) -> bool {
        let Some(run) = self.all.get_mut(&id).filter(|run| run.row.eviction.is_none()) else { return false };
        run.row.eviction = Some(cause);
        out.put(Row::Run(id, run.row.clone()));
        self.version += 1;
        true
    }

    /// Records that a guest's output and files are to be deleted. Returns `false` if it has ended without any on the
    /// disk, or if it goes on running.
    pub fn mark_cleared(&mut self, out: &mut Outbox, id: RunId) -> bool {
        let Some(HostedRun { row, .. }) = self.all.get_mut(&id) else { return false };
        let may_clear = match &row.phase {
            RunPhase::Ended(outcome) => matches!(outcome.output, Output::Spooled { .. }),
            _ => row.eviction.is_some(),
        };
        if may_clear {
            row.is_cleared = true;
            out.put(Row::Run(id, row.clone()));
        }
        may_clear
    }

    pub fn is_evicted(&self, id: RunId) -> bool {
        self.all.get(&id).is_some_and(|run| run.row.eviction.is_some())
    }

    pub fn is_cleared(&self, id: RunId) -> bool {
        self.all.get(&id).is_some_and(|run| run.row.is_cleared)
    }

    /// What the origin should know of a run. There is nothing to say of one that only waits for its turn.
    pub fn update_on(&self, id: RunId) -> Option<RunUpdate> {
        let run = &self.all[&id];
        match (&run.row.phase, run.started) {
            (RunPhase::Ended(outcome), _) => Some(RunUpdate::Ended(outcome.clone())),
            (_, Some(at)) if run.row.preemption == Some(Preemption::Suspended) => {
                Some(RunUpdate::Suspended(at, run.row.suspension.clone()))
            }
            (_, Some(at)) => Some(RunUpdate::Started(at)),
            (_, None) => run.parked.as_deref().cloned().map(RunUpdate::Parked),
        }
    }

    pub fn of(&self, origin: SiteId) -> Vec<RunId> {
        let id = |ticket| RunId { origin, ticket: Ticket(ticket) };
        self.all.range(id(0)..=id(u64::MAX)).map(|(&id, _)| id).collect()
    }

    pub(super) fn set_phase(&mut self, now: Time, out: &mut Outbox, id: RunId, phase: RunPhase) {
        self.change_phase(now, id, phase);
        out.put(Row::Run(id, self.all[&id].row.clone()));
    }

    /// Suspends, stops or resumes a claimed run. Time spent suspended does not add to its age.
    pub(super) fn set_preemption(
        &mut self,
        now: Time,
        out: &mut Outbox,
        id: RunId,
        preemption: Option<Preemption>,
        suspension: Option<SuspensionCause>,
    ) {
        let (Some(run), Some(claim)) = (self.all.get_mut(&id), self.claimed.get(&id)) else { return };
        let (age, phase) = (claim.age(now), run.row.phase.clone());
        run.row.preemption = preemption;
        run.row.suspension = suspension;
        self.set_phase(now, out, id, phase);
        self.claimed.entry(id).and_modify(|claim| claim.earlier = age);
    }

    /// Changes a run's phase in memory, and not in the store.
    pub(super) fn change_phase(&mut self, now: Time, id: RunId, phase: RunPhase) {
        let Some(run) = self.all.get_mut(&id) else { return };
        if !matches!(phase, RunPhase::Claimed { .. }) {
            run.parked = None;
        }
        let TaskSize { size, typical, .. } =
            self.claimed.get(&id).map_or(run.row.task_size, |claim| claim.task_size);
        match std::mem::replace(&mut run.row.phase, phase) {
            RunPhase::Queued => {
                if let Some(at) = self.queued.iter().position(|&queued| queued == id) {
                    self.queued.remove(at);
                }
                self.queued_cores -= u64::from(size.cores);
            }
            RunPhase::Claimed { .. } => {
                self.claimed.remove(&id);
                self.suspended.remove(&id);
                self.held = self.held - size;
                if let Some(typical) = typical
                    && let Some(held) = self.by_length.get_mut(&typical)
                {
                    *held = *held - size;
                    if held.cores == 0 {
                        self.by_length.remove(&typical);
                    }
                }
            }
            RunPhase::Ended(_) => {}
        }
        self.enter(now, id);
    }

    /// Adds a run to the queue or the sums that its phase belongs in.
    fn enter(&mut self, now: Time, id: RunId) {
        self.version += 1;
        let row = &self.all[&id].row;
        match row.phase {
            RunPhase::Queued => {
                self.queued.push_back(id);
                self.queued_cores += u64::from(row.task_size.size.cores);
            }
            RunPhase::Claimed { .. } => {
                let task_size = row.held_size();
                self.claimed.insert(id, ClaimedRun { task_size, since: now, earlier: Duration::ZERO });
                if row.preemption == Some(Preemption::Suspended) {
                    self.suspended.insert(id);
                }
                if let Some(typical) = task_size.typical {
                    let held = self.by_length.entry(typical).or_default();
                    *held = *held + task_size.size;
                }
                self.held = self.held + task_size.size;
            }
            RunPhase::Ended(_) => {}
        }
    }

    /// Drops a run if it has ended. Returns whether it had.
    pub fn remove_ended(&mut self, out: &mut Outbox, id: RunId) -> bool {
        let mut ended = self.all.extract_if(id..=id, |_, run| matches!(run.row.phase, RunPhase::Ended(_)));
        let Some((_, run)) = ended.next() else { return false };
        out.delete(RowKey::Run(id));
        let key = (id.origin, run.row.job);
        self.specs.entry(key).and_modify(|(_, count)| *count -= 1);
        if self.specs.extract_if(key..=key, |_, (_, count)| *count == 0).next().is_some() {
            out.delete(RowKey::Spec(id.origin, run.row.job));
        }
        true
    }

    pub fn held_gpus(&self) -> BTreeSet<u32> {
        self.claimed.keys().flat_map(|id| &self.all[id].row.gpus).copied().collect()
    }

    /// Of a site's `count` GPUs, those that neither a run nor the owner is using.
    pub(super) fn free_gpus(&self, count: u32) -> impl Iterator<Item = u32> {
        let held = if self.held.gpus == 0 { BTreeSet::new() } else { self.held_gpus() };
        (0..count).filter(move |gpu| !held.contains(gpu) && !self.foreign_gpus.contains(gpu))
    }

    pub(super) fn queued_sizes(&self) -> impl Iterator<Item = TaskSize> {
        self.queued.iter().map(|id| self.all[id].row.task_size)
    }

    /// Each claimed run's size and age.
    pub(super) fn ages(&self, now: Time) -> impl Iterator<Item = (TaskSize, Duration)> {
        self.claimed.values().map(move |claim| (claim.task_size, claim.age(now)))
    }
}
