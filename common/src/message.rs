//! Everything that one site says to another.
//!
//! A message may arrive late, twice or out of order. Heartbeats may also vanish. Any other message
//! is lost only with its connection, and sites repeat what is open when they next connect.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    Credits, FreeCapacity, JobNo, JobSpec, Load, LoadTableDelta, MasterClaim, Outcome, Period, Requirements,
    RoomReport, RosterRecord, SequenceNumber, SiteId, TaskSize, Term, Ticket, Time, WallTime,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    Beat(Heartbeat),
    Greeting(Greeting),
    Election(ElectionMessage),
    Balance(BalanceMessage),
    Handoff(HandoffMessage),
    Booking(JobNo, ReservationMessage),
    Market(JobNo, BidMessage),
}

impl Message {
    /// A datagram may be lost. Any other message is lost only with its connection.
    pub fn is_datagram(&self) -> bool {
        matches!(self, Self::Beat(_) | Self::Election(_))
    }

    /// Whether it may pass only once the greeting is over.
    pub fn is_work(&self) -> bool {
        !matches!(self, Self::Beat(_) | Self::Greeting(_) | Self::Election(_))
    }
}

/// A heartbeat, sent as a datagram so that nothing queues ahead of it. It carries no load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub kind: HeartbeatKind,
    pub stance: ClaimedRole,
    /// The sender will stop soon, and takes no role.
    pub leaving: bool,
    pub position: StorePosition,
    /// A digest of the sender's roster.
    pub roster: u64,
    /// The version of the sender's copy of the load table.
    pub table: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HeartbeatKind {
    Ping { sent: Time },
    Pong { echo: Time },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClaimedRole {
    Leads(MasterClaim),
    Follows(Term),
    /// Has no master. This is the last term that it knew.
    Leaderless(Term),
}

/// How far a site's store had come. Peers remember it, to tell the site if it goes back in time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StorePosition {
    /// Rises each time that the site is found behind.
    pub generation: u64,
    pub commits: u64,
    /// Rises at each start of the agent.
    pub session: u64,
    pub next_job: JobNo,
    /// On a mark that is sent out: a code that only its site can make, so that no peer can invent one.
    pub seal: u64,
}

/// Opens each connection. No work is exchanged before it ends.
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
    /// Answers `Welcome`: whatever is open may now be repeated.
    Ready,
    /// News for the roster, at any time.
    Records(Vec<RosterRecord>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ElectionMessage {
    /// The sender will make itself master unless someone objects.
    Doubt { round: Time },
    /// The sender has just had an answer from this master.
    Veto { round: Time, claim: MasterClaim },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BalanceMessage {
    /// To the master.
    Report { term: Term, stamp: SequenceNumber, load: Load },
    /// From the master.
    Table { term: Term, delta: LoadTableDelta },
    /// To the master. It stays open until replaced; `None` withdraws it.
    Ask { term: Term, stamp: SequenceNumber, need: Option<RoomRequest> },
    /// From the master to a light site: tell `asker` what room you have.
    Introduce { asker: SiteId },
    /// To a site that may have room: say so once, when any of these fits. No shapes withdraws it.
    Want { stamp: SequenceNumber, task_sizes: Vec<TaskSize> },
    /// Answers `Want` or `Introduce`, and is itself answered by a new `Want`.
    Room(RoomReport),
    /// Could you run this? Asked before a task gives up its place in a cluster's queue. The room is kept meanwhile.
    Check(Arc<JobSpec>),
    /// With the room that there is now, behind all earlier offers.
    Checked { job: Uuid, verdict: Result<FreeCapacity, String> },
    /// To the master: have `site`, which cannot be dialled, connect to the sender.
    DialBack { site: SiteId },
}

/// A site's waiting work, as coarsely as the master needs it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoomRequest {
    /// A new one has the master make its introductions afresh, as any of them may have come to nothing.
    pub episode: SequenceNumber,
    /// Cores that its movable tasks ask for in all.
    pub cores: u64,
    /// Kinds of task that could go to any site, narrowest first, and whether each is stranded: it
    /// cannot run at home, or needs something that load reports do not show.
    pub kinds: Vec<(Arc<Requirements>, bool)>,
    /// Sites that tasks are bound to.
    pub pinned: Vec<SiteId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HandoffMessage {
    Offer(Offer),
    /// Asks for an offer's answer, which is a refusal unless it has been given already.
    Withdraw(OfferId),
    Answer {
        offer: Ticket,
        answer: OfferAnswer,
    },
    /// Origin to receiver: stop this.
    Cancel(Ticket),
    /// Origin to receiver: give this back, unless it has started.
    Recall(Ticket),
    /// Origin to receiver: you accepted this, so report it lost if you do not know it.
    Inquire(Ticket),
    /// Receiver to origin.
    News(Ticket, RunUpdate),
    /// Receiver to origin: this task is coming back unstarted, for a shortage here, so pause before the next offer.
    Short(Ticket, String),
    /// Origin to receiver: this result is safe at home, so forget it.
    Confirm(Ticket),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferId {
    /// The offer's first ticket.
    pub number: Ticket,
    /// The origin has settled all its offers to this site below this number.
    pub floor: Ticket,
    /// The generation of the receiver's store when the offer was made.
    pub generation: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub id: OfferId,
    pub spec: Arc<JobSpec>,
    pub task_size: TaskSize,
    /// In rising order of ticket.
    pub tasks: Vec<Attempt>,
    /// Each of them has a retry left.
    pub may_restart: bool,
    /// Each task's last argument, if the job has one for each.
    pub lines: Vec<String>,
    /// How far the store had come with this offer in it. Whoever takes a task can then tell a copy that lacks it.
    pub position: StorePosition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub ticket: Ticket,
    pub index: u32,
    /// From 1.
    pub number: u32,
    /// Earlier attempts that were given back before their start.
    pub unstarted: u32,
}

impl Attempt {
    /// Its number as the job sees it, which counts only attempts that may have run.
    pub fn ordinal(self) -> u32 {
        self.number.saturating_sub(self.unstarted)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OfferAnswer {
    /// Takes the tickets below this one, and has no room for the rest. It may be none of them.
    Took { below: Ticket },
    /// Can never run this job, for this reason.
    Unfit(String),
    /// One of the two stores went back in time, and nobody knows what the answer was.
    Forgotten,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunUpdate {
    /// It is held up in a cluster's own queue, or at home by a shortage, for this reason.
    Parked(String),
    /// Also said when it is resumed.
    Started(WallTime),
    /// With the time of its start, and the cause unless release 0.1.0 suspended it.
    Suspended(WallTime, Option<SuspensionCause>),
    Ended(Outcome),
}

/// What a run's cores were taken for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SuspensionCause {
    /// By the site that asked for it, and its number there.
    Reservation { asker: SiteId, number: JobNo, user: String },
    /// A queue of the run's site, which had lent them.
    Queue(String),
}

/// About one reservation, by its number at the site that asks for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReservationMessage {
    /// When could you spare these cores? With the asker's clock.
    Inquire {
        cores: u32,
        now: WallTime,
    },
    Openings(Result<Vec<Period>, String>),
    /// Hold them, until the period ends or you are released. A repeat gets the same answer.
    Hold {
        period: Period,
        cores: u32,
        user: String,
    },
    /// Hold nothing, even if `Hold` has yet to arrive.
    Release,
    /// Answers both, once it is on disk: with the generation of the store, or with why nothing is held.
    Held(Result<u64, String>),
}

/// About one job with a budget, by its number at its origin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BidMessage {
    /// It lapses unless it is repeated.
    Bid(Bid),
    /// Answers `Bid`.
    Quote(Quote),
    /// Cores are set aside, for a moment, for this many of its tasks.
    Won { tasks: u32, generation: u64 },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bid {
    pub user: String,
    /// For each second.
    pub rate: Credits,
    /// The most that this site may ever charge the job, in all. It never falls, so no repeat can add to it.
    pub allowed: Credits,
    /// What the site has said that it charged, in case it has pruned that.
    pub spent: Credits,
    pub task_size: TaskSize,
    /// Those that wait, and would gain by coming.
    pub tasks: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    /// The other jobs' bids there, for each second.
    pub others: Credits,
    pub spent: Credits,
    /// Of the job's user.
    pub balance: Credits,
}
