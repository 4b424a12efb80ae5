//! Other sites' tasks at this one, what they have stored here, and the owner's requests about them.

use common::SiteName;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::JobRef;

/// Other sites' tasks at this site, and their cached files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Guests {
    /// The tasks, sorted by id.
    pub guests: Vec<Guest>,
    /// The inputs that are kept here for each other site, sorted by its name.
    pub cached: Vec<CachedInputs>,
}

/// One task of another site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Guest {
    /// The task's id at the site where it was submitted.
    pub id: JobRef,
    /// The user's name, as that site gives it.
    pub user: String,
    pub state: GuestState,
    pub cores: u32,
    /// The memory that it asked for, if it asked for any.
    pub memory_bytes: Option<u64>,
    pub gpus: u32,
    /// When its command started here, if it has.
    pub since: Option<Timestamp>,
    /// The disk space of its output so far, and of its files once it has ended.
    pub stored_bytes: u64,
}

/// What a guest is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum GuestState {
    /// It waits for its inputs, for a core, or in Slurm's queue.
    Waiting,
    Running,
    Suspended,
    Stopping,
    /// It has ended, and its site has yet to fetch the result.
    Ended,
}

/// The inputs of one other site's jobs that are kept here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CachedInputs {
    pub site: SiteName,
    pub bytes: u64,
}

/// Some of a site's guests. Give exactly one of the fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GuestChoice {
    /// One task, or all of one job's. The id must name the job's site.
    pub id: Option<JobRef>,
    /// All that come from this site.
    pub site: Option<SiteName>,
    pub all: bool,
}

/// A request to end some guests.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EndGuests {
    pub guests: GuestChoice,
    /// Whether to delete their files too. Otherwise those go home.
    #[serde(default)]
    pub clear: bool,
}

/// What was done to some guests.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct GuestChange {
    /// How many tasks were told to stop, or were given back before their start.
    pub ended: u64,
    /// How many tasks' output and files were deleted.
    pub cleared: u64,
    /// The disk space of the cached inputs that were deleted.
    pub cache_bytes: u64,
    /// What is left, and why.
    pub notices: Vec<String>,
}
