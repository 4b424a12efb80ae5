//! What a site keeps on disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::message::{Answer, Mark};
use common::{JobNo, JobSpec, Output, Record, RunId, Signature, SiteId, Term, Ticket};
use policy::{Habit, Lesson};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::grid::PeerRow;
use crate::runs::RunRow;
use crate::{Account, Entry, EntryId, Hold, Invitation, Job, Progress, Reservation, Task, Volume};

/// One atomic write.
#[derive(Clone, Debug)]
pub struct Batch {
    pub site: SiteRow,
    /// `None` deletes.
    pub changes: BTreeMap<Key, Option<Row>>,
}

/// The one row that every batch rewrites.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteRow {
    /// The founder's id.
    pub grid: SiteId,
    pub mark: Mark,
    /// The last term that this site led or followed.
    pub term: Term,
    /// The last epoch that it led. It never leads one twice.
    pub led: u64,
    pub next_ticket: Ticket,
    /// The unfinished jobs, so that their limits hold before all have been read.
    pub queued: Volume,
    /// The store went back in time, and some jobs before this one have yet to be read and held.
    pub holding: Option<JobNo>,
}

/// Ordered so that a row comes after those that it refers to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Key {
    Record(Signature),
    Invitation([u8; 32]),
    Peer(SiteId),
    Lesson(Habit),
    Reservation(JobNo),
    Hold(SiteId, JobNo),
    Account(String),
    Entry(EntryId),
    Job(JobNo),
    Progress(JobNo),
    Task(JobNo, u32),
    Output { job: JobNo, index: u32, attempt: u32 },
    Spec(SiteId, Uuid),
    Run(RunId),
    Answer(SiteId, Ticket),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Row {
    Record(Record),
    /// By the hash of its secret.
    Invitation([u8; 32], Invitation),
    Peer(SiteId, PeerRow),
    Lesson(Habit, Lesson),
    /// One that was asked for here.
    Reservation(JobNo, Reservation),
    /// This site's part in one, by the site that asked.
    Hold(SiteId, JobNo, Hold),
    /// By `user@origin`.
    Account(String, Account),
    Entry(EntryId, Entry),
    Job(Arc<Job>),
    Progress(JobNo, Progress),
    /// An array's task has no row until something happens to it.
    Task(JobNo, u32, Task),
    /// What an attempt printed. It is written for users to read, and never loaded.
    Output {
        job: JobNo,
        index: u32,
        attempt: u32,
        output: Output,
    },
    /// A job with runs here, by its origin.
    Spec(SiteId, Arc<JobSpec>),
    Run(RunId, RunRow),
    /// What this site answered to an offer.
    Answer(SiteId, Ticket, Answer),
}

impl Row {
    pub fn key(&self) -> Key {
        match *self {
            Self::Record(ref record) => Key::Record(record.signature.clone()),
            Self::Invitation(hash, _) => Key::Invitation(hash),
            Self::Peer(site, _) => Key::Peer(site),
            Self::Lesson(habit, _) => Key::Lesson(habit),
            Self::Reservation(number, _) => Key::Reservation(number),
            Self::Hold(asker, number, _) => Key::Hold(asker, number),
            Self::Account(ref name, _) => Key::Account(name.clone()),
            Self::Entry(id, _) => Key::Entry(id),
            Self::Job(ref job) => Key::Job(job.spec.number),
            Self::Progress(number, _) => Key::Progress(number),
            Self::Task(number, index, _) => Key::Task(number, index),
            Self::Output { job, index, attempt, .. } => Key::Output { job, index, attempt },
            Self::Spec(origin, ref spec) => Key::Spec(origin, spec.uuid),
            Self::Run(id, _) => Key::Run(id),
            Self::Answer(origin, offer, _) => Key::Answer(origin, offer),
        }
    }
}
