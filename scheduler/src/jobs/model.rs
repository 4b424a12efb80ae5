//! A job and its tasks, as their origin stores them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use common::message::Attempt;
use common::{Credits, Exit, Indices, JobClass, JobNo, JobSpec, Note, SiteId, Ticket, Usage, WallTime};
use policy::MoveEstimate;
use serde::{Deserialize, Serialize};

use super::JobSources;
use crate::BudgetShare;

/// Fixed at submit, but for its late inputs and the files that a retry replaces.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub spec: Arc<JobSpec>,
    pub name: String,
    /// A plain job has the one task 1.
    pub tasks: Indices,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_array: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub estimate: Option<Duration>,
    /// The only site where it may run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub site: Option<SiteId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u32,
    pub submitted: WallTime,
    /// Where the files that it creates go.
    #[serde(default, skip_serializing_if = "is_default")]
    pub results: Option<PathBuf>,
    /// `results` without its links, if it had any at submit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub real_results: Option<Box<Path>>,
    /// The most tasks that may have a site at once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub at_once: Option<u32>,
    /// The priority that it starts with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    /// `None` at a site without queues.
    #[serde(default, skip_serializing_if = "is_default")]
    pub queue: Option<Box<str>>,
    /// When its owner wants it to have ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deadline: Option<WallTime>,
    /// The most that it may spend on bids, over all sites.
    #[serde(default, skip_serializing_if = "is_default")]
    pub budget: Option<Credits>,
    /// As its owner gave it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub class: Option<JobClass>,
    /// Whether it starts on hold.
    #[serde(rename = "paused", default, skip_serializing_if = "is_default")]
    pub held: bool,
    /// Earlier jobs that must all succeed first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Vec<JobNo>,
    /// Inputs that those will make.
    #[serde(default, skip_serializing_if = "is_default")]
    pub late_inputs: Vec<InputPath>,
    /// The size of the inputs that are stored.
    #[serde(default, skip_serializing_if = "is_default")]
    pub input_bytes: u64,
    /// Each task's last argument, from task 1 on. They can be many, so the store keeps them apart.
    #[serde(skip)]
    pub lines: Arc<[String]>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_lines: bool,
    /// `None` if it has no files, if release 0.1.0 stored it, and mostly in memory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sources: Option<Box<JobSources>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputPath {
    pub source: PathBuf,
    /// Its path within the job's directory.
    pub name: PathBuf,
}

impl Job {
    /// Roughly the memory that it takes.
    pub(crate) fn bytes(&self) -> u64 {
        let lines: usize = self.lines.iter().map(|line| line.len() + size_of::<String>()).sum();
        (common::wire::size(self) + lines) as u64
    }

    /// Its owner's idea of its length. A limit leaves a margin.
    pub(crate) fn guess(&self) -> Option<Duration> {
        self.estimate.or(self.spec.time_limit.map(|limit| limit / 2))
    }

    /// The job whose default folder, `gridlb-SITE-NUMBER`, has the name of this one's results folder.
    pub fn default_folder_of(&self) -> Option<JobNo> {
        let name = self.results.as_ref().and_then(|dir| dir.file_name()?.to_str()?.strip_prefix("gridlb-"));
        name.and_then(|name| name.rsplit('-').next()?.parse().ok()).map(JobNo)
    }

    /// Its results folder, by the one name that all spellings of it share.
    pub fn claimed_dir(&self) -> Option<&Path> {
        self.real_results.as_deref().or(self.results.as_deref())
    }

    pub fn line(&self, index: u32) -> Option<&String> {
        self.lines.get((index as usize).checked_sub(1)?)
    }
}

/// The small part of a job that changes as its tasks do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobProgress {
    /// Tasks from this index on have no row yet, unless they are in `skipped`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) next: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) skipped: Indices,
    /// How many tasks have no row.
    #[serde(default, skip_serializing_if = "is_default")]
    pub untouched: u64,
    /// How those ended, if they all did at once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rest: Option<Box<TaskEnd>>,
    /// Tasks by [`TaskStage`].
    pub(crate) tally: [u64; 6],
    /// The store went back in time, so its waiting tasks may have run. Only the owner can release it.
    #[serde(rename = "held", default, skip_serializing_if = "is_default")]
    pub quarantined: bool,
    /// Its owner has put it on hold.
    #[serde(rename = "paused", default, skip_serializing_if = "is_default")]
    pub held: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended: Option<WallTime>,
    /// Its owner's word, or else what its first task to end showed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub class: Option<JobClass>,
    /// The parts of its budget that have been given to sites.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stakes: Box<[BudgetShare]>,
    /// It follows other jobs, has a reservation or a budget, or has taken the name of a later one's results folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) tied: bool,
    /// Whether any of its tasks has ended with a note.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_notes: bool,
    /// Tasks that have succeeded, but whose files are not in the folder where they belong.
    #[serde(default, skip_serializing_if = "is_default")]
    pub displaced: u32,
}

impl JobProgress {
    pub(crate) fn new(job: &Job) -> Self {
        let (tasks, priority) = (job.tasks.len(), job.priority);
        let mut tally = [0; 6];
        tally[TaskStage::Pending as usize] = tasks;
        Self {
            next: 0,
            skipped: Indices::default(),
            untouched: tasks,
            rest: None,
            tally,
            quarantined: false,
            held: job.held,
            priority,
            ended: None,
            class: job.class,
            stakes: Box::default(),
            tied: !job.after.is_empty()
                || job.spec.reservation.is_some()
                || job.budget.is_some()
                || job.default_folder_of() > Some(job.spec.number),
            has_notes: false,
            displaced: 0,
        }
    }

    /// Whether a site can work for a while without knowing of the job.
    pub fn is_plain(&self) -> bool {
        !self.tied && !self.goes_first()
    }

    /// Whether it has had its turn, or is ahead of all plain jobs.
    pub(crate) fn goes_first(&self) -> bool {
        self.touched() > 0 || self.priority > 0
    }

    pub fn count(&self, stage: TaskStage) -> u64 {
        self.tally[stage as usize]
    }

    pub(crate) fn unfinished(&self) -> u64 {
        self.count(TaskStage::Pending) + self.count(TaskStage::Running)
    }

    /// How many tasks have a row.
    pub fn touched(&self) -> u64 {
        self.tally.iter().sum::<u64>() - self.untouched
    }

    pub fn has_succeeded(&self) -> bool {
        self.count(TaskStage::Succeeded) == self.tally.iter().sum::<u64>()
    }

    pub(crate) fn shift(&mut self, from: TaskStage, to: TaskStage, tasks: u64) {
        self.tally[from as usize] -= tasks;
        self.tally[to as usize] += tasks;
    }

    /// Whether the task exists, and nothing has happened to it alone.
    pub fn is_untouched(&self, job: &Job, index: u32) -> bool {
        u64::from(index) >= self.next && job.tasks.contains(index) && !self.skipped.contains(index)
    }

    /// The tasks that have no row, in order.
    pub fn untouched_indices<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = u32> + 'a {
        let rest = u32::try_from(self.next).into_iter().flat_map(|next| job.tasks.iter_from(next));
        rest.filter(|&index| !self.skipped.contains(index))
    }

    /// What a task without a row looks like.
    pub fn untouched_task(&self) -> Task {
        let phase =
            self.rest.as_deref().cloned().map_or(TaskPhase::Waiting { homebound: false }, TaskPhase::Ended);
        Task {
            phase,
            attempts: 0,
            unstarted: 0,
            retries_used: 0,
            stale: Vec::new(),
            moved: None,
            weighed: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskStage {
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub(crate) phase: TaskPhase,
    /// Attempts that have been given a site. A refused offer does not count.
    pub attempts: u32,
    /// Those of them that were given back or cancelled before their start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unstarted: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries_used: u32,
    /// Earlier attempts that were given up while their site was out of reach.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stale: Vec<(SiteId, Attempt)>,
    /// Why the latest attempt was offered to another site, if it was.
    #[serde(default, skip_serializing_if = "is_default")]
    pub moved: Option<MoveReason>,
    /// The prediction on which it went to this site, or stayed at home though this site had room.
    #[serde(default, skip_serializing_if = "is_default")]
    pub weighed: Option<Arc<(SiteId, MoveEstimate)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MoveReason {
    Pinned,
    Reserved,
    HomeBusy,
    HomeDraining,
    HomeUnfit,
    /// It was given back, and then claimed at home.
    Spent,
}

/// Only a waiting task can be offered or placed, and only the site's own word that it never
/// started, or a new attempt, makes a task wait again. So an attempt starts once and moves once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskPhase {
    /// `homebound` if it has been abroad and was given back: its move is spent.
    Waiting {
        homebound: bool,
    },
    /// The other site may or may not have it. Only its answer can tell.
    Offered {
        site: SiteId,
        ticket: Ticket,
        offer: Ticket,
        generation: u64,
        cancelling: bool,
    },
    /// Accepted by another site, or claimed at this one.
    Placed {
        site: SiteId,
        ticket: Ticket,
        started: Option<WallTime>,
        cancelling: bool,
    },
    /// Its latest attempt has ended like this, without success, but one that was given up may still succeed.
    Undecided(Box<TaskEnd>),
    /// How it ends is settled, and its files are being put in their place.
    Landing(Box<Landing>),
    Ended(TaskEnd),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landing {
    pub end: TaskEnd,
    pub staged: Option<StagedFiles>,
    /// The task's other attempts that had not been concluded. Nothing of theirs is kept.
    pub losers: Vec<Attempt>,
}

/// An attempt's files, whole and on disk in a hidden folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagedFiles {
    pub path: PathBuf,
    /// The folder's inode number, which finds it again if the agent dies just after renaming it.
    pub inode: u64,
    pub dest: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskEnd {
    pub ending: EndState,
    /// The attempt whose result stands, and its site. `None` if the task was waiting.
    pub attempt: Option<(u32, SiteId)>,
    pub exit: Exit,
    pub started: Option<WallTime>,
    pub usage: Usage,
    /// What its sandbox seems to have denied it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub denied: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub notes: Vec<Note>,
    /// When the files of an attempt that did not succeed were in their place. A retry knows them by that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub landed: Option<WallTime>,
    /// Where the files that it created are.
    #[serde(default, skip_serializing_if = "is_default")]
    pub results: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndState {
    Succeeded,
    Failed,
    Cancelled,
    Lost,
}

impl EndState {
    pub(crate) fn of(exit: &Exit) -> Self {
        match exit {
            Exit::Code(0) => Self::Succeeded,
            Exit::Cancelled | Exit::Orphaned(_) => Self::Cancelled,
            Exit::Lost(_) => Self::Lost,
            _ => Self::Failed,
        }
    }
}

impl TaskEnd {
    pub(crate) fn new(exit: Exit) -> Self {
        let ending = EndState::of(&exit);
        Self {
            ending,
            attempt: None,
            exit,
            started: None,
            usage: Usage::default(),
            denied: None,
            notes: Vec::new(),
            landed: None,
            results: None,
        }
    }

    pub(crate) fn add_note(&mut self, note: Note) {
        note.add_to(&mut self.notes, &mut self.exit);
        self.ending = EndState::of(&self.exit);
    }

    /// Whether it has succeeded, and a script that looks for its files where they belong would not find them.
    pub fn is_displaced(&self) -> bool {
        self.ending == EndState::Succeeded
            && self.notes.iter().any(|note| matches!(note, Note::ResultsDisplaced { .. }))
    }

    pub(crate) fn stage(&self) -> TaskStage {
        match self.ending {
            EndState::Succeeded => TaskStage::Succeeded,
            EndState::Failed => TaskStage::Failed,
            EndState::Cancelled => TaskStage::Cancelled,
            EndState::Lost => TaskStage::Lost,
        }
    }
}

impl Task {
    pub fn phase(&self) -> &TaskPhase {
        &self.phase
    }

    /// How the task ended, if it has.
    pub fn end(&self) -> Option<&TaskEnd> {
        match &self.phase {
            TaskPhase::Ended(end) => Some(end),
            _ => None,
        }
    }

    /// The current one.
    pub fn attempt(&self, index: u32, ticket: Ticket) -> Attempt {
        Attempt { ticket, index, number: self.attempts, unstarted: self.unstarted }
    }

    /// The attempt that has this ticket, be it the current one or one that was given up.
    pub(crate) fn attempt_under(&self, index: u32, ticket: Ticket) -> Attempt {
        let stale = self.stale.iter().map(|&(_, attempt)| attempt).find(|attempt| attempt.ticket == ticket);
        stale.unwrap_or(self.attempt(index, ticket))
    }

    /// The number of the attempt whose output is the task's: the one that stands, or until one does, the latest.
    pub fn standing_attempt(&self) -> u32 {
        let end = match &self.phase {
            TaskPhase::Ended(end) => end,
            TaskPhase::Landing(landing) => &landing.end,
            _ => return self.attempts,
        };
        end.attempt.map_or(self.attempts, |(number, _)| number)
    }

    /// The sites on whose word its end depends.
    pub fn awaited_sites(&self) -> impl Iterator<Item = SiteId> + '_ {
        let stale = if let TaskPhase::Undecided(_) = self.phase { &self.stale[..] } else { &[] };
        stale.iter().map(|&(site, _)| site).chain(self.placing().map(|(site, _)| site))
    }

    pub fn stage(&self) -> TaskStage {
        match &self.phase {
            TaskPhase::Placed { started: Some(_), .. } | TaskPhase::Undecided(_) | TaskPhase::Landing(_) => {
                TaskStage::Running
            }
            TaskPhase::Ended(end) => end.stage(),
            _ => TaskStage::Pending,
        }
    }

    /// Where the current attempt is, or may be.
    pub fn placing(&self) -> Option<(SiteId, Ticket)> {
        match self.phase {
            TaskPhase::Offered { site, ticket, .. } | TaskPhase::Placed { site, ticket, .. } => {
                Some((site, ticket))
            }
            TaskPhase::Waiting { .. }
            | TaskPhase::Undecided(_)
            | TaskPhase::Landing(_)
            | TaskPhase::Ended(_) => None,
        }
    }

    pub fn is_cancelling(&self) -> bool {
        matches!(
            self.phase,
            TaskPhase::Offered { cancelling: true, .. } | TaskPhase::Placed { cancelling: true, .. }
        )
    }

    pub(crate) fn tickets(&self) -> impl Iterator<Item = (SiteId, Ticket)> + '_ {
        self.stale.iter().map(|(site, attempt)| (*site, attempt.ticket)).chain(self.placing())
    }
}

/// Most fields of most rows are, and leaving them out keeps the store small and quick to read.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
