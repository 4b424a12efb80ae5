//! Checks that an attempt starts at most once, and that it moves at most once and only before it starts.

use std::collections::{BTreeMap, BTreeSet};

use common::message::{Attempt, Offer};
use common::{Exit, JobNo, JobSpec, RunId, SiteId, Ticket};
use scheduler::{Job, Row, TaskStage, WriteBatch};
use uuid::Uuid;

use crate::world::Machine;

/// One start of a task's command, and the site where it happened.
#[derive(Clone, Copy, Debug)]
pub struct RecordedStart {
    pub site: SiteId,
    pub origin: SiteId,
    pub job: JobNo,
    pub attempt: Attempt,
}

/// Remembers every submit, offer, move and start.
#[derive(Default)]
pub struct StartChecker {
    pub log: Vec<RecordedStart>,
    jobs: BTreeMap<Uuid, SubmittedJob>,
    tasks: BTreeMap<(Uuid, u32), TaskStarts>,
    /// The tasks of each offer, by its origin and number.
    offers: BTreeMap<(SiteId, Ticket), (Uuid, Vec<Attempt>)>,
}

/// What the checks need to know of a job.
struct SubmittedJob {
    origin: SiteId,
    tasks: u32,
    retries: u32,
    pin: Option<SiteId>,
    /// The job was submitted to a site that did not yet know that its store was an old copy.
    submitted_after_rollback: bool,
    /// The origin's store has been restored from an old copy since the submit.
    restored: bool,
}

/// The starts and moves of one task, and whatever excuses an extra one.
#[derive(Default)]
struct TaskStarts {
    /// Each run that started, with its attempt's number.
    starts: Vec<(RunId, u32)>,
    moves: BTreeSet<(u32, SiteId, Ticket)>,
    /// The attempts whose start failed. One that the owner then cancels and retries keeps its number.
    failed_starts: BTreeSet<u32>,
    /// Each of `failed_starts`, once for every retry since. Each entry allows that attempt one more move.
    fresh_moves: Vec<u32>,
    succeeded: bool,
    owner_retries: usize,
    /// The runs that a site has evicted, or whose results it has deleted. Each allows a task with retries one more start.
    evicted: BTreeSet<RunId>,
    /// How many of the owner's retries came after a restore, which made the origin forget its attempt numbers.
    reissues: usize,
    /// The placements that a site decided while it ran unknowingly on an old store, each with that site's session.
    /// Each one excuses one more start.
    forgiven: BTreeSet<(Ticket, SiteId, u64)>,
}

impl StartChecker {
    pub fn submitted(&mut self, origin: SiteId, job: &Job, submitted_after_rollback: bool) {
        let (tasks, retries) = (job.tasks.len() as u32, job.retries);
        let pin = job.site.or((!job.spec.can_move()).then_some(origin));
        self.jobs.insert(
            job.spec.uuid,
            SubmittedJob { origin, tasks, retries, pin, submitted_after_rollback, restored: false },
        );
    }

    pub fn was_submitted_after_rollback(&self, job: Uuid) -> bool {
        self.jobs[&job].submitted_after_rollback
    }

    pub fn restored(&mut self, site: SiteId) {
        for job in self.jobs.values_mut() {
            job.restored |= job.origin == site;
        }
    }

    pub fn retried(&mut self, job: Uuid, only: Option<u32>) {
        let SubmittedJob { tasks, restored, .. } = self.jobs[&job];
        for index in only.unwrap_or(1)..=only.unwrap_or(tasks) {
            let task = self.task(job, index);
            task.owner_retries += 1;
            task.reissues += usize::from(restored);
            task.fresh_moves.extend(task.failed_starts.iter().copied());
        }
    }

    pub fn offered(&mut self, origin: SiteId, offer: &Offer) {
        self.offers
            .entry((origin, offer.id.number))
            .or_insert_with(|| (offer.spec.uuid, offer.tasks.clone()));
    }

    pub fn started(&mut self, site: SiteId, run: RunId, spec: &JobSpec, attempt: Attempt) {
        let SubmittedJob { retries, pin, .. } = self.jobs[&spec.uuid];
        let name = (run.origin, spec.number, attempt);
        assert!(pin.is_none_or(|pin| pin == site), "{name:?} started at {site:?}, and is bound to {pin:?}");
        self.log.push(RecordedStart { site, origin: run.origin, job: spec.number, attempt });

        let task = self.task(spec.uuid, attempt.index);
        task.starts.push((run, attempt.number));
        let (starts, forgiven) = (&task.starts, task.forgiven.len());
        let of_run = starts.iter().filter(|start| start.0 == run).count();
        let of_attempt = starts.iter().filter(|start| start.1 == attempt.number).count();
        assert!(
            of_run <= 1 + forgiven && of_attempt <= 1 + task.reissues + forgiven,
            "{name:?} started twice"
        );
        let free = if retries > 0 { task.evicted.len() } else { 0 };
        let allowed = (1 + retries as usize) * (1 + task.owner_retries) + free + forgiven;
        assert!(starts.len() <= allowed, "{name:?} is one start more than its owner allowed");
    }

    pub fn ended(&mut self, run: RunId, job: Uuid, attempt: Attempt, exit: &Exit) {
        let task = self.task(job, attempt.index);
        task.succeeded |= *exit == Exit::Code(0);
        if matches!(exit, Exit::NotStarted(_)) {
            task.failed_starts.insert(attempt.number);
        } else if matches!(exit, Exit::Evicted(_)) {
            task.evicted.insert(run);
        }
    }

    pub fn wrote(&mut self, machine: &Machine, batch: &WriteBatch) {
        for row in batch.changes.values().flatten() {
            match row {
                Row::Run(run, row) if run.origin != machine.id => {
                    self.accepted(machine.id, *run, row.job, row.attempt);
                    if row.eviction.is_some() || row.is_cleared {
                        self.task(row.job, row.attempt.index).evicted.insert(*run);
                    }
                }
                Row::Task(number, index, task) if task.stage() == TaskStage::Succeeded => {
                    let ran = self.task(uuid_of(machine, *number), *index).succeeded;
                    assert!(ran, "{:?} {number:?} task {index} succeeded, and no command did", machine.id);
                }
                _ => {}
            }
        }
    }

    /// Excuses what a site decided in this batch, when it could not know that its store was old.
    pub fn forgive(&mut self, machine: &Machine, batch: &WriteBatch) {
        for row in batch.changes.values().flatten() {
            let (job, placings) = match row {
                Row::Run(run, row) => (row.job, vec![(row.attempt.index, run.ticket)]),
                Row::Task(number, index, task) => (
                    uuid_of(machine, *number),
                    task.placement().iter().map(|placing| (*index, placing.1)).collect(),
                ),
                // The site may now refuse an offer that it accepted in the time that its store has lost.
                Row::Answer(origin, offer, _) => {
                    let Some((job, tasks)) = self.offers.get(&(*origin, *offer)) else { continue };
                    (*job, tasks.iter().map(|attempt| (attempt.index, attempt.ticket)).collect())
                }
                _ => continue,
            };
            for (index, ticket) in placings {
                self.task(job, index).forgiven.insert((ticket, machine.id, batch.site.position.session));
            }
        }
    }

    fn accepted(&mut self, site: SiteId, run: RunId, job: Uuid, attempt: Attempt) {
        let task = self.task(job, attempt.index);
        if task.moves.insert((attempt.number, site, run.ticket)) {
            let moves = task.moves.iter().filter(|(number, ..)| *number == attempt.number).count();
            let starts =
                task.starts.iter().filter(|start| start.1 == attempt.number && start.0 != run).count();
            let excused = task.reissues + task.forgiven.len();
            let fresh = task.fresh_moves.iter().filter(|&&number| number == attempt.number).count();
            assert!(moves <= 1 + fresh + excused, "{attempt:?} of {job} moved twice, now to {site:?}");
            assert!(starts <= excused, "{attempt:?} of {job} moved to {site:?} after its start");
        }
    }

    fn task(&mut self, job: Uuid, index: u32) -> &mut TaskStarts {
        self.tasks.entry((job, index)).or_default()
    }
}

fn uuid_of(machine: &Machine, number: JobNo) -> Uuid {
    machine.disk.as_ref().and_then(|disk| disk.job(number)).expect("a task's job is on disk").0.spec.uuid
}
