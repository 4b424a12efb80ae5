//! The rows that a site keeps on disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::message::{OfferAnswer, StorePosition};
use common::{JobNo, JobSpec, Output, RosterRecord, RunId, Signature, SiteId, Term, Ticket};
use policy::{LearnedRunTime, SimilarityKey};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::grid::PeerRow;
use crate::runs::RunRow;
use crate::{
    CoreHold, CreditAccount, CreditEntry, CreditEntryId, Invitation, Job, JobProgress, QueueUsage,
    Reservation, Task,
};

/// One atomic write.
#[derive(Clone, Debug)]
pub struct WriteBatch {
    pub site: SiteRow,
    /// The rows to write. A key with `None` is deleted.
    pub changes: BTreeMap<RowKey, Option<Row>>,
}

/// The one row that every batch rewrites.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SiteRow {
    /// The grid's id, which is that of its founder.
    pub grid: SiteId,
    #[serde(rename = "mark")]
    pub position: StorePosition,
    /// The last term that this site led or followed.
    pub term: Term,
    /// The last epoch that this site led. It never leads one twice.
    pub led: u64,
    pub next_ticket: Ticket,
    /// The number and size of the unfinished jobs, so that their limits hold before all have been read.
    pub queued: QueueUsage,
    /// If this is set, the store went back in time, and some jobs before this one have yet to be read and
    /// quarantined.
    pub holding: Option<JobNo>,
}

/// Identifies a [`Row`]. The order puts a row after those that it refers to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum RowKey {
    Record(Signature),
    Invitation([u8; 32]),
    Peer(SiteId),
    Lesson(SimilarityKey),
    Reservation(JobNo),
    Hold(SiteId, JobNo),
    Account(String),
    Entry(CreditEntryId),
    Job(JobNo),
    Progress(JobNo),
    Task(JobNo, u32),
    Output { job: JobNo, index: u32, attempt: u32 },
    Spec(SiteId, Uuid),
    Run(RunId),
    Answer(SiteId, Ticket),
}

/// One stored record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Row {
    Record(RosterRecord),
    /// An invitation, by the hash of its secret.
    Invitation([u8; 32], Invitation),
    Peer(SiteId, PeerRow),
    Lesson(SimilarityKey, LearnedRunTime),
    /// A reservation that was asked for here.
    Reservation(JobNo, Reservation),
    /// This site's part in a reservation, by the site that asked.
    Hold(SiteId, JobNo, CoreHold),
    /// A user's credits, by `user@origin`.
    Account(String, CreditAccount),
    Entry(CreditEntryId, CreditEntry),
    Job(Arc<Job>),
    Progress(JobNo, JobProgress),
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
    Answer(SiteId, Ticket, OfferAnswer),
}

impl Row {
    pub fn key(&self) -> RowKey {
        match *self {
            Self::Record(ref record) => RowKey::Record(record.signature.clone()),
            Self::Invitation(hash, _) => RowKey::Invitation(hash),
            Self::Peer(site, _) => RowKey::Peer(site),
            Self::Lesson(similarity, _) => RowKey::Lesson(similarity),
            Self::Reservation(number, _) => RowKey::Reservation(number),
            Self::Hold(asker, number, _) => RowKey::Hold(asker, number),
            Self::Account(ref name, _) => RowKey::Account(name.clone()),
            Self::Entry(id, _) => RowKey::Entry(id),
            Self::Job(ref job) => RowKey::Job(job.spec.number),
            Self::Progress(number, _) => RowKey::Progress(number),
            Self::Task(number, index, _) => RowKey::Task(number, index),
            Self::Output { job, index, attempt, .. } => RowKey::Output { job, index, attempt },
            Self::Spec(origin, ref spec) => RowKey::Spec(origin, spec.uuid),
            Self::Run(id, _) => RowKey::Run(id),
            Self::Answer(origin, offer, _) => RowKey::Answer(origin, offer),
        }
    }
}

impl SiteRow {
    /// Gives out a ticket that this site has never used.
    pub(crate) fn take_ticket(&mut self) -> Ticket {
        let ticket = self.next_ticket;
        self.next_ticket.0 += 1;
        ticket
    }
}
