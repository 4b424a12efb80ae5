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

mod balance;
mod booking;
mod config;
mod driver;
mod durable;
mod election;
mod event;
mod grid;
mod handoff;
mod jobs;
mod market;
mod outbox;
mod prediction;
mod restore;
mod rollback;
mod runs;
mod text;
mod view;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;

use common::message::StorePosition;
use common::{BackgroundLoad, ClusterLoad, Now, Signer, SiteId, Ticket, Time};

use crate::balance::{Asking, Lending, Reporter};
use crate::booking::{Bookings, Calendar};
use crate::election::Role;
use crate::grid::Peers;
use crate::handoff::{Arrival, Inbox, Preflights};
use crate::jobs::Ledger;
use crate::market::{Bidder, Teller};
use crate::outbox::Outbox;
use crate::prediction::Shortages;
use crate::rollback::Probation;
use crate::runs::Runs;

pub use balance::BalanceRule;
pub use booking::{BadReservation, CoreHold, Reservation, ReservationPhase, ReservationRefusal};
pub use config::SiteConfig;
pub use durable::{Row, RowKey, SiteRow, WriteBatch};
pub use event::{CollectResults, Effect, Event, KeeperState, LandResults, StartRun};
pub use grid::{Invitation, JoinDenial, Member, MembershipError, Roster, founding_rows, joining_rows};
pub use handoff::{AttemptFiles, FetchedResults, LandedResults};
pub use jobs::{
    EndState, InputPath, Job, JobProgress, JobSources, Landing, MoveReason, QueueUsage, StagedFiles,
    SubmitError, Task, TaskEnd, TaskPhase, TaskStage,
};
pub use market::{BudgetShare, CreditAccount, CreditEntry, CreditEntryId, LedgerFull};
pub use policy::{MoveEstimate, QueueOrder, StartForecast, planner::Algorithm, reserving::FitRule, sharing};
pub use restore::OmittedRows;
pub use runs::{QueueView, QuotaWait};
pub use view::{GridRevision, LinkQuality, MemberView, RoleView, SiteCounters, TaskTraffic, WorkloadTotals};
pub use waiting::{SiteObstacle, WaitReason};

pub struct Site {
    me: SiteId,
    config: SiteConfig,
    signer: Arc<dyn Signer>,
    now: Now,
    own: SiteRow,
    /// The mark of the store as this process found it.
    loaded: StorePosition,
    /// The last mark that was given out.
    sealed: StorePosition,
    out: Outbox,
    /// Shared, until it changes, by the sites of one simulation.
    roster: Arc<Roster>,
    invitations: BTreeMap<[u8; 32], Invitation>,
    peers: Peers,
    role: Role,
    leaving: bool,
    probation: Probation,
    reporter: Reporter,
    asking: Asking,
    lending: Lending,
    /// Jobs that were submitted here, wherever they run.
    ledger: Ledger,
    /// Offers that other sites made to this one.
    inbox: Inbox,
    /// The ended attempts of this site's tasks whose outcomes have yet to be recorded.
    arrivals: BTreeMap<(SiteId, Ticket), Arrival>,
    shortages: Shortages,
    preflights: Preflights,
    /// Tasks that run here, wherever they were submitted.
    runs: Runs,
    /// Reservations that were asked for here, and those that hold cores here.
    bookings: Bookings,
    calendar: Calendar,
    /// This site's jobs with a budget, and the bids and accounts that it keeps for all.
    bidder: Bidder,
    teller: Teller,
    background: BackgroundLoad,
    cluster: ClusterLoad,
    counters: SiteCounters,
    /// Stamps given out since the agent started.
    stamps: u64,
    next_round: Time,
    /// Since when heartbeats have been off.
    dozing: Option<Time>,
}
