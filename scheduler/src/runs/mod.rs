//! The runs at this site. A run is one attempt of a task, be it this site's own or a guest.

mod claim_ahead;
mod guests;
mod keeper_events;
mod occupancy;
mod own_first;
mod run_table;
mod sharing;
mod start;
mod stdin;

pub(crate) use self::claim_ahead::CLAIM_AHEAD_TIMEOUT;
pub use self::guests::{GuestStage, GuestView};
pub(crate) use self::run_table::{RunPhase, RunRow, RunTable};
pub use self::sharing::{QueueView, QuotaWait};
