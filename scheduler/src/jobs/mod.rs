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
pub use backlog::Volume;
use claims::Claims;
pub(crate) use ledger::Ledger;
pub(crate) use live::LiveJob;
pub use model::{End, Ending, Input, Job, Landing, Move, Phase, Progress, Stage, Staged, Task};
pub(crate) use parking::{Departure, Parked, Parking};
pub(crate) use repute::Repute;
use results::Arrival;
pub use results::{Fetched, Files, Landed};
pub use sources::Sources;
use tickets::Tickets;
