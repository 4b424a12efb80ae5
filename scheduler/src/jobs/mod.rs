//! The jobs that were submitted at this site, from submit to their end, wherever they run.

mod admission;
mod backlog;
mod claims;
mod commands;
mod fate;
mod ledger;
mod live;
mod model;
mod parents;
mod parking;
mod repute;
mod results;
mod sources;
mod standing;
mod stranded;
mod tickets;

pub use admission::SubmitError;
pub(crate) use backlog::Backlog;
pub use backlog::QueueUsage;
use claims::Claims;
pub(crate) use ledger::Ledger;
pub(crate) use live::LiveJob;
pub use model::{
    EndState, InputPath, Job, JobProgress, Landing, MoveReason, StagedFiles, Task, TaskEnd, TaskPhase,
    TaskStage,
};
pub(crate) use parking::{Departure, Parked, Parking};
pub(crate) use repute::Repute;
use results::Arrival;
pub use results::{AttemptFiles, FetchedResults, LandedResults};
pub use sources::JobSources;
use tickets::Tickets;
