//! The jobs that were submitted at this site, from submit to their end, wherever they run.

mod admission;
mod backlog;
mod claims;
mod commands;
mod ledger;
mod live;
mod model;
mod parents;
mod parking;
mod progress;
mod repute;
mod sources;
mod standing;
mod stranded;
mod task;
mod task_end;
mod tickets;

pub use self::admission::SubmitError;
pub(crate) use self::backlog::Backlog;
pub use self::backlog::QueueUsage;
pub(crate) use self::ledger::Ledger;
pub(crate) use self::live::LiveJob;
pub use self::model::{InputPath, Job};
pub(crate) use self::parking::{Departure, Parked};
pub use self::progress::JobProgress;
pub(crate) use self::repute::Repute;
pub use self::sources::JobSources;
pub(crate) use self::task::OfferTerms;
pub use self::task::{MoveReason, Task, TaskPhase, TaskStage};
pub use self::task_end::{EndState, Landing, StagedFiles, TaskEnd};
