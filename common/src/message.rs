//! Every message that one site sends to another.
//!
//! A message may arrive late, twice or out of order. Heartbeats and election messages may also be lost. Any other
//! message is lost only with its connection, and sites repeat what is still unsettled when they next connect.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::cause::{HoldRefusal, StartDelay, UnfitCause};
use crate::{
    Credits, FreeCapacity, JobNo, JobSpec, Load, LoadTableDelta, MasterClaim, Outcome, Period, Requirements,
    RoomReport, RosterRecord, SequenceNumber, SiteId, TaskSize, Term, Ticket, Time, WallTime,
};

/// A message between two sites, by the part of the protocol that it belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    Heartbeat(Heartbeat),
    Greeting(Greeting),
    Election(ElectionMessage),
    Balance(BalanceMessage),
    Handoff(HandoffMessage),
    Reservation(JobNo, ReservationMessage),
    Market(JobNo, BidMessage),
}

impl Message {
    /// Whether the message is sent as a datagram, which may be lost. Any other is lost only with its connection.
    pub fn is_datagram(&self) -> bool {
        matches!(self, Self::Heartbeat(_) | Self::Election(_))
    }

    /// Whether the message may be exchanged only once the greeting is over.
    pub fn is_work(&self) -> bool {
        !matches!(self, Self::Heartbeat(_) | Self::Greeting(_) | Self::Election(_))
    }
}

/// A heartbeat, sent as a datagram so that nothing queues ahead of it. It carries no load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub kind: HeartbeatKind,
    pub claimed_role: ClaimedRole,
    /// The sender will stop soon, and takes no role.
    pub leaving: bool,
    pub position: StorePosition,
    /// A digest of the sender's roster.
    pub roster: u64,
    /// The version of the sender's copy of the load table.
    pub table: u64,
}

/// A ping, or the answer that echoes the ping's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HeartbeatKind {
    Ping { sent: Time },
    Pong { echo: Time },
}

/// The part that a heartbeat's sender believes that it has in the election.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClaimedRole {
    Leads(MasterClaim),
    Follows(Term),
    /// The sender has no master. This is the last term that it knew.
    Leaderless(Term),
}

/// How far a site's store had come. Peers remember it, to tell the site if it goes back in time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StorePosition {
    /// This rises each time that the store is found to have gone back in time.
    pub generation: u64,
    pub commits: u64,
    /// This rises at each start of the agent.
    pub session: u64,
    pub next_job: JobNo,
    /// In a position that is sent to a peer, this is a code that only its site can make, so that no peer can invent
    /// a position.
    pub seal: u64,
}

/// The exchange that opens each connection. No work is exchanged before it ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Greeting {
    Hello {
        roster: u64,
    },
    /// Answers `Hello`. `records` is the whole roster if the digests differ.
    Welcome {
        records: Vec<RosterRecord>,
        mine: StorePosition,
        yours: StorePosition,
    },
    /// Answers `Welcome`. Unsettled requests may now be repeated.
    Ready,
    /// Carries new roster records, and may be sent at any time.
    Records(Vec<RosterRecord>),
}

/// The messages by which a site checks that the master is gone before it takes over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ElectionMessage {
    /// The sender will make itself master unless someone objects.
    Doubt { round: Time },
    /// The sender has just had an answer from this master.
    Veto { round: Time, claim: MasterClaim },
}

/// The messages by which sites report load, and by which busy sites find others with room.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BalanceMessage {
    /// Tells the master the sender's load.
    Report { term: Term, stamp: SequenceNumber, load: Load },
    /// The master sends changes to its table of loads.
    Table { term: Term, delta: LoadTableDelta },
    /// Asks the master to find room. The request stays open until it is replaced, and `None` withdraws it.
    Ask { term: Term, stamp: SequenceNumber, need: Option<RoomRequest> },
    /// The master asks a lightly loaded site to tell `asker` what room it has.
    Introduce { asker: SiteId },
    /// Asks a site to report its room once, when any of these tasks fits. An empty list withdraws the request.
    Want { stamp: SequenceNumber, task_sizes: Vec<TaskSize> },
    /// Answers `Want` or `Introduce`, and is itself answered by a new `Want`.
    Room(RoomReport),
    /// Asks whether the receiver could run this job, before a task gives up its place in a cluster's queue. The
    /// receiver keeps the room meanwhile.
    Check(Arc<JobSpec>),
    /// Answers `Check` with the room that is left after all earlier offers, or with why the job cannot run.
    Checked { job: Uuid, verdict: Result<FreeCapacity, UnfitCause> },
    /// Asks the master to have `site`, which cannot be dialled, connect to the sender.
    DialBack { site: SiteId },
}

/// A site's waiting work, as coarsely as the master needs it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoomRequest {
    /// When this changes, the master makes its introductions afresh, since any of them may have come to nothing.
    pub episode: SequenceNumber,
    /// The cores that the site's movable tasks ask for in all.
    pub cores: u64,
    /// Kinds of task that could go to any site, narrowest first, and whether each is stranded: it
    /// cannot run at home, or needs something that load reports do not show.
    pub kinds: Vec<(Arc<Requirements>, bool)>,
    /// Sites that tasks are bound to.
    pub pinned: Vec<SiteId>,
}

/// The messages by which a task moves from its origin to a receiver, and by which its result comes back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HandoffMessage {
    Offer(Offer),
    /// Asks for an offer's answer, which is a refusal unless it has been given already.
    Withdraw(OfferId),
    Answer {
        offer: Ticket,
        answer: OfferAnswer,
    },
    /// The origin asks the receiver to stop this run.
    Cancel(Ticket),
    /// The origin asks the receiver to give this run back, unless it has started.
    Recall(Ticket),
    /// The origin asks about a run that the receiver accepted. The receiver reports it lost if it does not know it.
    Inquire(Ticket),
    /// The receiver reports what has happened to a run.
    Update(Ticket, RunUpdate),
    /// The receiver is giving this run back unstarted, because of a shortage there or on its owner's word, and asks
    /// for a pause before the next offer.
    Short(Ticket, StartDelay),
    /// The origin has stored this run's result, so the receiver may forget it.
    Confirm(Ticket),
}

/// Identifies an offer, and tells the receiver which earlier answers it may forget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferId {
    /// The offer's first ticket.
    pub number: Ticket,
    /// The origin has settled all its offers to this site below this number.
    pub floor: Ticket,
    /// The generation of the receiver's store when the offer was made.
    pub generation: u64,
}

/// An origin's request that another site run some tasks of one job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub id: OfferId,
    pub spec: Arc<JobSpec>,
    pub task_size: TaskSize,
    /// The offered attempts, in rising order of ticket.
    pub tasks: Vec<Attempt>,
    /// Whether each of the tasks has a retry left.
    pub may_restart: bool,
    /// Whether the job is an array, so that its tasks are known by their indices.
    pub is_array: bool,
    /// Each task's last argument, if the job has one for each.
    pub lines: Vec<String>,
    /// The position of the origin's store with this offer in it. The receiver can then recognise a copy of that
    /// store which lacks the offer.
    pub position: StorePosition,
}

/// One attempt at one task, with the ticket under which it is placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub ticket: Ticket,
    pub index: u32,
    /// Attempts are numbered from 1.
    pub number: u32,
    /// How many earlier attempts were given back before their start.
    pub unstarted: u32,
}

impl Attempt {
    /// The attempt's number as the job sees it, which counts only attempts that may have run.
    pub fn ordinal(self) -> u32 {
        self.number.saturating_sub(self.unstarted)
    }
}

/// The receiver's answer to an offer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OfferAnswer {
    /// The receiver takes the tickets below this one, which may be none, and has no room for the rest.
    Took { below: Ticket },
    /// The receiver can never run this job, for this reason.
    Unfit(UnfitCause),
    /// One of the two stores went back in time, and nobody knows what the answer was.
    Forgotten,
}

/// What has happened to a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunUpdate {
    /// The run is held up in a cluster's own queue, or at its origin by a shortage, for this reason.
    Parked(StartDelay),
    /// The run started at this time. This is also sent when it is resumed.
    Started(WallTime),
    /// The run is suspended. This carries the time of its start, and the cause unless release 0.1.0 suspended it.
    Suspended(WallTime, Option<SuspensionCause>),
    Ended(Outcome),
}

/// Why a run's cores were taken from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SuspensionCause {
    /// A reservation needed them. It is known by the site that asked for it, and by its number there.
    Reservation { asker: SiteId, number: JobNo, user: String },
    /// This queue of the run's site took back cores that it had lent.
    Queue(String),
    /// The run is a guest, and its site's own jobs needed them.
    OwnJobs,
}

/// The messages by which sites agree on one reservation, known by its number at the site that asks for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReservationMessage {
    /// Asks when the receiver could spare this many cores. `now` is the time on the asker's clock.
    Inquire { cores: u32, now: WallTime },
    /// Answers `Inquire` with the periods in which the cores are free, or with why there are none.
    Openings(Result<Vec<Period>, HoldRefusal>),
    /// Asks the receiver to hold cores until the period ends or they are released. A repeat gets the same answer.
    Hold { period: Period, cores: u32, user: String },
    /// Asks the receiver to hold nothing, even if `Hold` has yet to arrive.
    Release,
    /// Answers `Hold` and `Release` once the change is on disk, with the generation of the store or with why
    /// nothing is held.
    Held(Result<u64, HoldRefusal>),
}

/// The messages by which one job with a budget bids for cores. The job is known by its number at its origin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BidMessage {
    /// Places a bid, which lapses unless it is repeated.
    Bid(Bid),
    /// Answers `Bid`.
    Quote(Quote),
    /// Cores are set aside, for a moment, for this many of its tasks.
    Won { tasks: u32, generation: u64 },
}

/// What one job offers to pay for cores at one site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bid {
    pub user: String,
    /// The credits offered for each second.
    pub rate: Credits,
    /// The most that this site may ever charge the job, in all. It never falls, so no repeat can add to it.
    pub allowed: Credits,
    /// What the site has reported charging so far, in case it has since pruned that record.
    pub spent: Credits,
    pub task_size: TaskSize,
    /// How many of the job's waiting tasks would gain by moving to this site.
    pub tasks: u32,
}

/// A site's answer to a bid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    /// The sum of the other jobs' bids at the site, in credits for each second.
    pub others: Credits,
    pub spent: Credits,
    /// The balance of the job's user.
    pub balance: Credits,
}
