//! The vocabulary that every other crate shares: ids, jobs, load, terms and wire messages. No I/O.

mod array_indices;
mod attempt_note;
mod bytes;
mod capacity;
mod credits;
mod environment;
mod failure_detector;
mod free_capacity;
mod ids;
mod job;
pub mod limits;
mod load;
mod load_table;
pub mod message;
mod process_state;
mod resources;
mod roster;
mod speed;
mod term;
mod time;
pub mod wire;

pub use array_indices::{BadIndices, Indices};
pub use attempt_note::Note;
pub use capacity::{BackendCapabilities, Capacity};
pub use credits::Credits;
pub use environment::{Environment, Environments};
pub use failure_detector::{FailureDetector, HeartbeatRate, Rtt};
pub use free_capacity::{FreeCapacity, RoomReport, TaskSize};
pub use ids::{BadName, JobNo, RunId, SequenceNumber, SiteId, SiteMap, SiteName, Ticket};
pub use job::{
    BadJob, Channel, Digest, Exit, JobClass, JobSpec, Outcome, Output, Place, Program, SlurmStyle, Usage,
    User,
};
pub use load::{ClusterLoad, Level, Load, Thresholds};
pub use load_table::{LoadEntry, LoadTable, LoadTableDelta};
pub use process_state::{ProcessLimit, ProcessResource, ProcessState};
pub use resources::{Labels, Requirements, ResourceKind, Resources};
pub use roster::{Format1Record, Reachability, RosterChange, RosterRecord, Signature, Signer, SiteProfile};
pub use speed::{BackgroundLoad, SiteForecast, Speed, scale};
pub use term::{MasterClaim, Term};
pub use time::{Now, Period, Time, WallTime};
