//! One site's protocol: roster, election, load reports, handoff and the states of jobs. No I/O.
//!
//! A driver, which is the daemon or the simulator, owns a [`Site`] and keeps to this contract:
//!
//! 1. Give it each [`Event`] with [`Site::handle`], and [`Event::Tick`] once [`Site::deadline`] has come.
//!    Users' commands are methods, such as [`Site::submit`].
//! 2. After any call, carry out what [`Site::poll_effect`] returns, in order.
//! 3. Write each [`WriteBatch`] from [`Site::take_batch`] atomically, one at a time, and then send
//!    [`Event::Synced`]. The site holds back every effect that depends on a write until then.
//! 4. After a crash, pass the stored rows to [`Site::restore`].
//!
//! # Layout
//!
//! The parts are listed from the top down. Each calls only the parts below it, with the exceptions that follow.
//!
//! | Part | Holds |
//! | --- | --- |
//! | `driver/`, `restore` | The contract above: events, timers, the steps that follow them, and starting from a store. |
//! | `commands/`, `view`, `wait_reason` | What users do to jobs and to the grid, and what they are shown. |
//! | `reservations/`, `bids/` | Cores that are kept for a period, and cores that are paid for. |
//! | `balance/` | Finding room at other sites. The 5% rule is `five_percent_rule.rs`. |
//! | `handoff/` | Moving a task to another site, and bringing its result home. |
//! | `prediction/` | Whether a move would end a task sooner. |
//! | `runs/` | The tasks that run here, whoever submitted them. |
//! | `jobs/` | The jobs that were submitted here, wherever they run. |
//! | `election/` | Which site is master. The takeover is `takeover.rs`. |
//! | `grid/` | The roster, and the links to its members. |
//! | `outbox`, `rows`, `event`, `config` | Write-before-send, and the types that cross the crate's edge. |
//!
//! - A public command, in whichever part, begins with `advance` and ends with `settle`, both in `driver/`.
//! - `runs/` has `handoff/` report, give back or forget a run, and has `bids/accounts.rs` award and charge for cores.
//! - `election/` tells `balance/` of a new master.
//! - `rollback` stands beside them all: any part may ask it for the store's position, and it holds jobs and runs.
//! - Any part may use the methods of another's state type, such as `JobTable`, and the site's `BalanceStrategy`.
//!
//! Two results are cached: the plan of what to start, and the requests for room. Each records the versions of all
//! that it was worked out from (`PlanInputs`, `RequestConditions`), and is redone when one of those differs.

mod balance;
mod bids;
mod commands;
mod config;
mod driver;
mod election;
mod event;
mod grid;
mod handoff;
mod jobs;
mod outbox;
mod prediction;
mod reservations;
mod restore;
mod rollback;
mod rows;
mod runs;
mod text;
mod view;
mod wait_reason;

use std::collections::BTreeMap;
use std::sync::Arc;

use common::message::StorePosition;
use common::{BackgroundLoad, ClusterLoad, Now, Signer, SiteId, Ticket, Time};

use crate::balance::{LoadReporter, RoomLender, RoomRequests};
use crate::bids::{Accounts, Bidder};
use crate::election::ElectionRole;
use crate::grid::PeerLinks;
use crate::handoff::{EndedAttempt, OfferAnswers, Preflights};
use crate::jobs::JobTable;
use crate::outbox::Outbox;
use crate::prediction::SiteShortages;
use crate::reservations::{HoldCalendar, OwnReservations};
use crate::rollback::RollbackCheck;
use crate::runs::RunTable;

pub use balance::BalanceRule;
pub use bids::{BudgetShare, CreditAccount, CreditEntry, CreditEntryId, TooManyAccounts};
pub use commands::{
    Invitation, JoinDenial, MembershipError, SiteScope, SubmitError, UnmetRequirement, founding_rows,
    joining_rows,
};
pub use config::SiteConfig;
pub use event::{CollectResults, Effect, Event, KeeperState, LandResults, StartRun};
pub use grid::{Member, Roster};
pub use handoff::{AttemptFiles, FetchedResults, GuestSelection, LandedResults};
pub use jobs::{
    EndState, InputPath, Job, JobProgress, JobSources, Landing, MoveReason, QueueUsage, StagedFiles, Task,
    TaskEnd, TaskPhase, TaskStage,
};
pub use policy::{
    MoveEstimate, QueueOrder, StartForecast, planner::Algorithm, reservation_placement::FitRule, sharing,
};
pub use reservations::{
    BadReservation, CoreHold, Reservation, ReservationPhase, ReservationRefusal, SiteChoiceError,
    choose_sites,
};
pub use restore::OmittedRows;
pub use rows::{Row, RowKey, SiteRow, WriteBatch};
pub use runs::{GuestStage, GuestView, QueueView, QuotaWait};
pub use view::{GridRevision, LinkQuality, MemberView, RoleView, SiteCounters, TaskTraffic, WorkloadTotals};
pub use wait_reason::{SiteObstacle, WaitReason};

/// The whole state of one site's scheduler, as a state machine that does no I/O.
///
/// A site plays two parts at once. It is the origin of the jobs that were submitted to it, and owns them until they
/// end. It is also the receiver of the tasks that run on its cores, both its own and other sites' guests. The
/// [crate's documentation](crate) says how to drive it.
pub struct Site {
    me: SiteId,
    config: SiteConfig,
    signer: Arc<dyn Signer>,
    now: Now,
    /// The row that every batch rewrites.
    own: SiteRow,
    /// The position of the store as this process found it.
    loaded: StorePosition,
    /// The last position that was sealed for peers.
    sealed: StorePosition,
    out: Outbox,
    /// The sites of one simulation share one roster, until it changes.
    roster: Arc<Roster>,
    /// The open invitations, by the hash of their secret.
    invitations: BTreeMap<[u8; 32], Invitation>,
    peers: PeerLinks,
    role: ElectionRole,
    /// Whether the agent is about to stop.
    leaving: bool,
    rollback_check: RollbackCheck,
    reporter: LoadReporter,
    room_requests: RoomRequests,
    room_lender: RoomLender,
    /// The unfinished jobs that were submitted here, wherever they run.
    job_table: JobTable,
    /// The answers that this site gave to other sites' offers.
    offer_answers: OfferAnswers,
    /// The ended attempts of this site's tasks whose outcomes have yet to be recorded.
    ended_attempts: BTreeMap<(SiteId, Ticket), EndedAttempt>,
    shortages: SiteShortages,
    preflights: Preflights,
    /// Tasks that run here, wherever they were submitted.
    runs: RunTable,
    /// The reservations that were asked for here.
    reservations: OwnReservations,
    /// The reservations that hold cores here.
    calendar: HoldCalendar,
    /// The bids of this site's own jobs.
    bidder: Bidder,
    /// The bids for this site's cores, and the accounts that pay for them.
    accounts: Accounts,
    background: BackgroundLoad,
    cluster: ClusterLoad,
    counters: SiteCounters,
    /// How many sequence numbers have been given out since the agent started.
    stamps: u64,
    /// When the periodic checks next run.
    next_periodic_check: Time,
    /// The time since which heartbeats have been paused, if they are.
    heartbeats_paused: Option<Time>,
}
