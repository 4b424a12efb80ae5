//! The types that every other crate shares: ids, jobs, load, terms and the messages between sites. This crate does
//! no I/O.

mod array_indices;
mod attempt_note;
mod bytes;
mod capacity;
pub mod cause;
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
mod outcome;
mod process_state;
mod resources;
mod roster;
mod sandbox;
mod site_forecast;
mod speed;
mod term;
mod time;
pub mod wire;

pub use array_indices::{BadIndices, Indices};
pub use attempt_note::{NetworkLimit, Note};
pub use capacity::{BackendCapabilities, Capacity};
pub use credits::Credits;
pub use environment::{Environment, EnvironmentInterner};
pub use failure_detector::{FailureDetector, HeartbeatRate, Rtt};
pub use free_capacity::{FreeCapacity, RoomReport, TaskSize};
pub use ids::{BadName, JobNo, RunId, SequenceNumber, SiteId, SiteMap, SiteName, Ticket};
pub use job::{BadJob, Digest, JobClass, JobSpec, Program, SlurmStyle, User, WorkingDirectory};
pub use load::{ClusterLoad, Load, LoadLevel, LoadThresholds};
pub use load_table::{LoadEntry, LoadTable, LoadTableDelta};
pub use outcome::{Channel, Exit, Outcome, Output, ResourceUsage};
pub use process_state::{InheritedSettings, ProcessLimit, ProcessResource};
pub use resources::{Labels, Requirements, ResourceKind, Resources};
pub use roster::{Format1Record, Reachability, RosterChange, RosterRecord, Signature, Signer, SiteProfile};
pub use sandbox::{Sandbox, SandboxKind, SandboxProfile};
pub use site_forecast::{BackgroundLoad, SiteForecast};
pub use speed::{Speed, scale};
pub use term::{MasterClaim, Term};
pub use time::{Now, Period, Time, WallTime};
