//! The vocabulary that every other crate shares: ids, jobs, load, terms and wire messages. No I/O.

mod bytes;
mod capacity;
mod credits;
mod detector;
mod environment;
mod free_capacity;
mod ids;
mod indices;
mod job;
pub mod limits;
mod load;
pub mod message;
mod note;
mod process;
mod resources;
mod roster;
mod speed;
mod table;
mod term;
mod time;
pub mod wire;

pub use capacity::{BackendCapabilities, Capacity};
pub use credits::Credits;
pub use detector::{FailureDetector, HeartbeatRate, Rtt};
pub use environment::{Environment, Environments};
pub use free_capacity::{FreeCapacity, RoomReport, TaskSize};
pub use ids::{BadName, JobNo, RunId, SequenceNumber, SiteId, SiteMap, SiteName, Ticket};
pub use indices::{BadIndices, Indices};
pub use job::{
    BadJob, Channel, Digest, Exit, JobClass, JobSpec, Outcome, Output, Place, Program, SlurmStyle, Usage,
    User,
};
pub use load::{ClusterLoad, Level, Load, Thresholds};
pub use note::Note;
pub use process::{ProcessLimit, ProcessResource, ProcessState};
pub use resources::{Labels, Requirements, ResourceKind, Resources};
pub use roster::{Format1Record, Reachability, RosterChange, RosterRecord, Signature, Signer, SiteProfile};
pub use speed::{BackgroundLoad, SiteForecast, Speed, scale};
pub use table::{LoadEntry, LoadTable, LoadTableDelta};
pub use term::{MasterClaim, Term};
pub use time::{Now, Period, Time, WallTime};
