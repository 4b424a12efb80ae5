//! The unfinished jobs in memory. Every change to a task goes through [`JobTable::set`], which keeps
//! the queue, the indexes, the counts and the store in step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use common::message::{Attempt, SuspensionCause};
use common::{JobClass, JobNo, Now, SiteId, TaskSize, Ticket, Time, WallTime, limits};
use policy::sharing::QueueDiscipline;
use policy::{AllowedSites, JobQueue, MoveEstimate, QueueEntry, RunTimeHistory, SimilarityKeys};

use super::live_job::LiveJob;
use super::parked_tasks::{ParkedTask, ParkedTasks};
use super::results_folders::ResultsFolders;
use super::task::WaitingTask;
use super::ticket_index::TicketIndex;
use super::unread_jobs::UnreadJobs;
use super::{Job, JobProgress, Task, TaskEnd, TaskPhase, TaskStage};
use crate::outbox::{Outbox, When};
use crate::text::truncate_text;
use crate::{Effect, LandResults, Row, RowKey, SiteConfig};

/// Arrival times are offset by this, which leaves room for the jobs that came before the agent started.
const ARRIVAL_OFFSET: Duration = Duration::from_secs(1 << 32);

/// The site's unfinished jobs, with the queue and the indexes that are derived from them.
pub(crate) struct JobTable {
    me: SiteId,
    /// The jobs are boxed, because a map that is filled in order leaves half of its slots empty.
    pub(super) jobs: BTreeMap<JobNo, Box<LiveJob>>,
    /// The size of all the jobs together.
    pub(super) bytes: u64,
    pub(super) results_folders: ResultsFolders,
    pub unread_jobs: Option<UnreadJobs>,
    queue: JobQueue,
    config: SiteConfig,
    /// The reservations that are confirmed and have not ended.
    pub(super) reservations: BTreeSet<JobNo>,
    /// Each of those reservations, with each job that waits for it.
    pub(super) reserved: BTreeSet<(JobNo, JobNo)>,
    pub budgeted: BTreeSet<JobNo>,
    pub history: RunTimeHistory,
    /// The latest arrival. None comes before it, whatever the wall clock has done.
    pub(super) arrived: Time,
    pub tickets: TicketIndex,
    /// The landings that the agent has yet to be asked for.
    landings: Vec<LandResults>,
    pub parked_tasks: ParkedTasks,
    /// The suspended tasks. They are not stored, since their sites report them again after a restart.
    pub suspended: BTreeMap<(JobNo, u32), Option<SuspensionCause>>,
    /// Each site, with each job that it is barred from.
    pub(super) barred: BTreeSet<(SiteId, JobNo)>,
    pub(super) site_records_version: u64,
    /// Each unfinished parent with each job that follows it.
    pub(super) children: BTreeSet<(JobNo, JobNo)>,
    /// The jobs whose last parent has just ended.
    pub(super) freed: BTreeSet<JobNo>,
    /// The jobs whose progress has changed since the last batch.
    unsaved: BTreeSet<JobNo>,
    /// The jobs whose last task may just have ended.
    finished: Vec<JobNo>,
    /// Tasks that have entered each [`TaskStage`] since the start.
    pub entered: [u64; 6],
}

impl JobTable {
    pub fn new(me: SiteId, config: SiteConfig) -> Self {
        Self {
            me,
            jobs: BTreeMap::new(),
            unread_jobs: None,
            bytes: 0,
            results_folders: ResultsFolders::default(),
            queue: JobQueue::new(config.order, config.capacity.largest()),
            config,
            reservations: BTreeSet::new(),
            reserved: BTreeSet::new(),
            budgeted: BTreeSet::new(),
            history: RunTimeHistory::default(),
            arrived: Time(0),
            tickets: TicketIndex::default(),
            landings: Vec::new(),
            parked_tasks: ParkedTasks::default(),
            suspended: BTreeMap::new(),
            barred: BTreeSet::new(),
            site_records_version: 0,
            children: BTreeSet::new(),
            freed: BTreeSet::new(),
            unsaved: BTreeSet::new(),
            finished: Vec::new(),
            entered: [0; 6],
        }
    }

    pub fn is_full(&self) -> bool {
        let usage = self.usage();
        usage.jobs >= limits::QUEUED_JOBS || usage.bytes >= limits::QUEUED_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn queue(&self) -> &JobQueue {
        &self.queue
    }

    pub fn get(&self, number: JobNo) -> Option<&LiveJob> {
        self.jobs.get(&number).map(Box::as_ref)
    }

    /// The task that holds a ticket, as a copy to change and [`set`](Self::set).
    pub fn holder(&self, site: SiteId, ticket: Ticket) -> Option<(JobNo, u32, Task)> {
        let (number, index) = self.tickets.holder(site, ticket)?;
        Some((number, index, self.jobs[&number].tasks[&index].clone()))
    }

    pub fn task_size(&self, live: &LiveJob) -> TaskSize {
        live.task_size(&self.history)
    }

    /// The job's waiting tasks that may go anywhere.
    pub fn movable_entry(&self, number: JobNo) -> Option<QueueEntry> {
        self.main_entry(number).filter(|entry| entry.allowed_sites == AllowedSites::Anywhere)
    }

    /// The job's waiting tasks, except those that were given back and must now run at home.
    pub fn main_entry(&self, number: JobNo) -> Option<QueueEntry> {
        let live = self.get(number)?;
        live.entries(&self.history).find(|entry| entry.allowed_sites == live.allowed_sites && entry.tasks > 0)
    }

    /// The job of each attempt that `site` has or may have.
    pub fn jobs_at(&self, site: SiteId) -> impl Iterator<Item = &LiveJob> {
        self.tickets.with_jobs_at(site).filter_map(|(_, number)| self.get(number))
    }

    pub fn load_job(&mut self, now: Now, job: Arc<Job>) {
        self.arrived = self.arrived.max(arrival(now, job.submitted));
        self.add(job, self.arrived);
    }

    pub(super) fn add(&mut self, job: Arc<Job>, arrived: Time) -> &mut LiveJob {
        let job = job.without_sources();
        let allowed_sites = match job.site {
            Some(site) if site != self.me => AllowedSites::Only(site),
            None if job.spec.can_move() && self.config.capacity.allows(job.spec.time_limit) => {
                AllowedSites::Anywhere
            }
            None if job.spec.can_move() => AllowedSites::OtherSites,
            _ => AllowedSites::Home,
        };
        let (number, progress) = (job.spec.number, JobProgress::new(&job));
        let (tasks, waiting, parents, typical, declined, site_records) = Default::default();
        let group = self.config.queues.group(job.queue.as_deref(), job.spec.user.uid);
        let arrived = match self.config.queues.get(group.queue).policy {
            QueueDiscipline::Deadline => {
                arrived + job.deadline.map_or(ARRIVAL_OFFSET, |deadline| deadline - job.submitted)
            }
            _ => arrived,
        };
        let reservation = job.spec.reservation.filter(|reservation| self.reservations.contains(reservation));
        if let Some(reservation) = reservation {
            self.reserved.insert((reservation, number));
        }
        if job.budget.is_some() {
            self.budgeted.insert(number);
        }
        let similarity_keys = SimilarityKeys::of(&job.spec, &job.name, job.guess());
        let bytes = job.bytes();
        let closest_key = self.history.closest(similarity_keys);
        if let Some(unread_jobs) = &mut self.unread_jobs {
            unread_jobs.note(number);
        }
        self.bytes += bytes;
        self.results_folders.insert(&job);
        let live = LiveJob {
            job,
            bytes,
            progress,
            tasks,
            waiting,
            undecided: 0,
            parents,
            allowed_sites,
            group,
            is_reserved: reservation.is_some(),
            arrived,
            similarity_keys,
            closest_key,
            typical,
            declined,
            site_records,
        };
        self.jobs.entry(number).insert_entry(live.into()).into_mut()
    }

    pub fn load_progress(&mut self, number: JobNo, progress: JobProgress) {
        if progress.ended.is_some() {
            self.remove(number);
        } else if let Some(live) = self.jobs.get_mut(&number) {
            live.progress = progress;
            self.follow_parents(number);
        }
    }

    /// Learns from a task that exited after `took`, at this site's speed. Only a success is used to predict other
    /// jobs.
    pub fn learn(&mut self, out: &mut Outbox, number: JobNo, took: Duration, succeeded: bool) {
        let live = self.live(number);
        live.typical.sample(took);
        let (similarity_keys, estimate) = (live.similarity_keys, live.job.guess());
        if !succeeded {
            return;
        }
        let store = |similarity, lesson| match lesson {
            Some(lesson) => out.put(Row::Lesson(similarity, lesson)),
            None => out.delete(RowKey::Lesson(similarity)),
        };
        for similarity in self.history.learn(similarity_keys, estimate, took, store) {
            if let Some(length) = self.history.length(similarity) {
                self.queue.relearn(similarity, length);
            }
        }
    }

    pub fn park(&mut self, number: JobNo, index: u32, parked: ParkedTask) {
        self.parked_tasks.insert(number, index, parked);
        self.requeue_parked(number);
    }

    /// Records that a task which has started is suspended.
    pub fn set_suspended(
        &mut self,
        out: &mut Outbox,
        number: JobNo,
        index: u32,
        mut cause: Option<SuspensionCause>,
    ) {
        // The names come from another site.
        if let Some(SuspensionCause::Reservation { user: name, .. } | SuspensionCause::Queue(name)) =
            &mut cause
        {
            *name = truncate_text(std::mem::take(name));
        }
        if self.suspended.insert((number, index), cause).is_none() {
            // This wakes whoever watches the job.
            self.edit(out, number, |_| ());
        }
    }

    pub fn set_resumed(&mut self, out: &mut Outbox, number: JobNo, index: u32) {
        if self.suspended.remove(&(number, index)).is_some() {
            self.edit(out, number, |_| ());
        }
    }

    pub fn set_declined(&mut self, number: JobNo, site: SiteId, estimate: MoveEstimate) {
        if let Some(live) = self.jobs.get_mut(&number) {
            live.declined = Some(Arc::new((site, estimate)));
        }
    }

    pub fn load_task(&mut self, number: JobNo, index: u32, task: Task) {
        if self.jobs.contains_key(&number) {
            self.index(number, index, task);
            self.requeue(number);
        }
    }

    /// Changes anything about a job but its tasks' rows.
    pub fn edit<T>(&mut self, out: &mut Outbox, number: JobNo, change: impl FnOnce(&mut LiveJob) -> T) -> T {
        let live = self.live(number);
        let before = live.progress.tally;
        let result = change(live);
        let after = live.progress.tally;
        if live.progress.unfinished() == 0 {
            self.finished.push(number);
        }
        for (stage, entered) in self.entered.iter_mut().enumerate() {
            *entered += after[stage].saturating_sub(before[stage]);
        }
        // Its owner may be watching. While more of its tasks wait, another write will soon come.
        if !self.jobs[&number].has_waiting() {
            out.mark_urgent();
        }
        self.unsaved.insert(number);
        out.touch();
        self.requeue(number);
        result
    }

    /// Replaces a task that is unfinished or has no row.
    pub fn set(&mut self, out: &mut Outbox, number: JobNo, index: u32, task: Task) {
        let from = self.unindex(number, index).map(|old| old.stage()).unwrap_or_else(|| {
            let progress = &mut self.live(number).progress;
            if u64::from(index) >= progress.next {
                progress.skipped.insert(index);
            }
            progress.untouched -= 1;
            progress.untouched_task().stage()
        });
        self.put(out, number, index, from, task);
    }

    /// Replaces a task that was in the stage `from`, and is not in memory.
    pub fn put(&mut self, out: &mut Outbox, number: JobNo, index: u32, from: TaskStage, mut task: Task) {
        if let TaskPhase::Ended(end) = task.phase() {
            let progress = &mut self.live(number).progress;
            progress.has_notes |= !end.notes.is_empty();
            progress.displaced += u32::from(end.is_displaced());
            if let (&common::Exit::Evicted(cause), Some((_, site))) = (&end.exit, end.attempt) {
                progress.eviction = Some((site, cause).into());
            }
            task.abandoned.clear();
        } else if from == TaskStage::Failed {
            self.live(number).progress.eviction = None;
        }
        let to = task.stage();
        out.put(Row::Task(number, index, task.clone()));
        self.index(number, index, task);
        self.edit(out, number, |live| live.progress.shift(from, to, 1));
    }

    /// Takes the next task of a queue entry out of the queue, and has `begin` give it a site under `ticket`.
    pub fn begin_attempt(
        &mut self,
        out: &mut Outbox,
        entry: QueueEntry,
        ticket: Ticket,
        begin: impl FnOnce(WaitingTask) -> Task,
    ) -> Attempt {
        let (index, task) = self.next_waiting(entry);
        let task = begin(task.into_waiting().expect("the queue holds only waiting tasks"));
        let attempt = task.attempt(index, ticket);
        self.set(out, entry.job, index, task);
        attempt
    }

    /// The next task of a queue entry. The caller must [`set`](Self::set) it.
    fn next_waiting(&mut self, entry: QueueEntry) -> (u32, Task) {
        let live = self.live(entry.job);
        if let Some(&index) = live.waiting.get(&entry.allowed_sites).and_then(BTreeSet::first) {
            return (index, live.tasks[&index].clone());
        }
        let index = live.progress.untouched_indices(&live.job).next().expect("the queue counts this task");
        live.progress.next = u64::from(index) + 1;
        (index, live.progress.untouched_task())
    }

    /// Ends all of a job's waiting tasks. Those without a row cost nothing. Returns how many.
    pub fn end_waiting(&mut self, out: &mut Outbox, number: JobNo, end: TaskEnd) -> u64 {
        let waiting = self.live(number).waiting();
        for &index in &waiting {
            let task =
                self.jobs[&number].tasks[&index].clone().into_waiting().expect("it is listed as waiting");
            self.set(out, number, index, task.end(end.clone()));
        }
        let untouched = self.edit(out, number, |LiveJob { progress, .. }| {
            let untouched = if progress.rest.is_none() { progress.untouched } else { 0 };
            progress.shift(TaskStage::Pending, end.stage(), untouched);
            progress.rest.get_or_insert(end.into());
            untouched
        });
        waiting.len() as u64 + untouched
    }

    /// Lets go of the jobs whose last task has ended, and frees or ends those that follow them.
    pub fn retire_ended(&mut self, now: WallTime, out: &mut Outbox) {
        while let Some(number) = self.finished.pop() {
            if self.get(number).is_some_and(|live| live.progress.unfinished() > 0) {
                continue;
            }
            let Some(live) = self.remove(number) else { continue };
            self.release_children(out, number, &live.progress);
            out.put(Row::Progress(
                number,
                JobProgress { ended: Some(now), quarantined: false, held: false, ..live.progress },
            ));
            out.emit(Effect::JobEnded(live.job), When::Durable);
        }
        self.ask_for_late_inputs(out);
        for land in self.landings.drain(..) {
            out.emit(Effect::Land(land), When::Durable);
        }
    }

    fn remove(&mut self, number: JobNo) -> Option<LiveJob> {
        let live = *self.jobs.remove(&number)?;
        self.bytes -= live.bytes;
        self.budgeted.remove(&number);
        if let Some(reservation) = live.job.spec.reservation {
            self.reserved.remove(&(reservation, number));
        }
        self.results_folders.remove(&live.job);
        for &site in live.site_records.keys() {
            self.barred.remove(&(site, number));
        }
        Some(live)
    }

    /// Writes each changed job's progress once, however many of its tasks have changed.
    pub fn save_progress(&mut self, out: &mut Outbox) {
        for number in std::mem::take(&mut self.unsaved) {
            if let Some(live) = self.jobs.get(&number) {
                out.put(Row::Progress(number, live.progress.clone()));
            }
        }
    }

    pub fn live(&mut self, number: JobNo) -> &mut LiveJob {
        self.jobs.get_mut(&number).expect("a job stays until the step in which it ended is over")
    }

    fn index(&mut self, number: JobNo, index: u32, task: Task) {
        if let TaskPhase::Ended(_) = task.phase() {
            return;
        }
        if let TaskPhase::Landing(landing) = task.phase() {
            let job = self.jobs[&number].job.clone();
            self.landings.push(LandResults { job, index, attempts: task.attempts, landing: landing.clone() });
        }
        self.tickets.insert(number, index, &task);
        let live = self.live(number);
        if let Some(allowed_sites) = live.allowed_sites_of(&task) {
            live.waiting.entry(allowed_sites).or_default().insert(index);
        }
        live.undecided += usize::from(matches!(task.phase(), TaskPhase::Undecided { .. }));
        live.tasks.insert(index, task);
    }

    fn unindex(&mut self, number: JobNo, index: u32) -> Option<Task> {
        let live = self.live(number);
        let task = live.tasks.remove(&index)?;
        live.undecided -= usize::from(matches!(task.phase(), TaskPhase::Undecided { .. }));
        if let Some(allowed_sites) = live.allowed_sites_of(&task) {
            live.waiting.entry(allowed_sites).or_default().remove(&index);
        }
        self.tickets.remove(&task);
        self.suspended.remove(&(number, index));
        if self.parked_tasks.remove(number, index) {
            self.requeue_parked(number);
        }
        Some(task)
    }

    fn requeue_parked(&mut self, number: JobNo) {
        let (live, movable) =
            (&self.jobs[&number], self.parked_tasks.of(number, None).filter(|(_, it)| it.may_move));
        let entry = live.parked_entry(&self.history, movable.take(limits::BATCH).count() as u64);
        self.queue.set(&live.job.spec.requirements, entry);
    }

    pub(super) fn requeue(&mut self, number: JobNo) {
        if self.config.disk.is_some() {
            let LiveJob { group, progress, .. } = self.live(number);
            group.is_disk = progress.class == Some(JobClass::Disk) && !group.is_in_arrival_order;
        }
        let live = &self.jobs[&number];
        let is_deferred = live.is_reserved || self.is_deferred(number);
        for entry in live.entries(&self.history) {
            self.queue.set(
                &live.job.spec.requirements,
                if is_deferred { QueueEntry { tasks: 0, ..entry } } else { entry },
            );
        }
    }
}

/// The time of a submit, on the clock that orders the queue.
pub(super) fn arrival(now: Now, submitted: WallTime) -> Time {
    now.time + ARRIVAL_OFFSET.saturating_sub(now.wall - submitted)
}
