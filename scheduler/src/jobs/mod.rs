//! The jobs that were submitted at this site, from submit to their end, wherever they run.

mod commands;
mod fate;
mod ledger;
mod model;

pub use commands::SubmitError;
pub(crate) use ledger::{Ledger, Repute};
pub use model::{End, Ending, Job, Phase, Progress, Stage, Task};
