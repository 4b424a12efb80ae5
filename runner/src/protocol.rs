//! What agent and keeper say to each other: one JSON value a line.
//!
//! The keeper opens with a [`Hello`], and then sends [`Event`]s. A keeper outlives upgrades, so an agent
//! must go on speaking every earlier version, and new fields need defaults.

use common::{Outcome, RunId, Wall};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Launch;

pub(crate) const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello<T> {
    pub version: u32,
    pub snapshot: T,
}

/// Every run that the keeper has accepted and has not been told to forget.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Stays the same for as long as no record of a start can have been lost.
    pub lineage: Uuid,
    /// In Slurm's queue.
    pub waiting: Vec<RunId>,
    pub running: Vec<(RunId, Wall)>,
    pub ended: Vec<(RunId, Outcome)>,
}

/// What has happened since the snapshot. A run that never began, or was very short, ends without a `Started`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// Slurm holds it up, for this reason.
    Parked(RunId, String),
    Started(RunId, Wall),
    Ended(RunId, Outcome),
}

#[derive(Debug, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "half of all requests are the large one")]
pub(crate) enum Request {
    Start(Launch),
    /// Stands in for a launch that could not be put into words, so that the run still ends.
    Reject(RunId, String),
    Cancel(RunId),
    Suspend(RunId, bool),
    Forget(RunId),
}

impl Request {
    pub fn encode(&self, buffer: &mut Vec<u8>) {
        if let (Err(error), Self::Start(launch)) = (push_line(buffer, self), self) {
            Self::Reject(launch.run, error.to_string()).encode(buffer);
        }
    }

    /// `None` for a request that this version does not know.
    pub fn decode(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        enum Outline {
            Start { run: RunId },
        }
        match serde_json::from_slice(line) {
            Ok(request) => Some(request),
            Err(error) => {
                let Outline::Start { run } = serde_json::from_slice(line).ok()?;
                Some(Self::Reject(run, format!("the keeper is too old for this job: {error}")))
            }
        }
    }
}

/// Appends a whole line or nothing.
pub(crate) fn push_line(buffer: &mut Vec<u8>, value: &impl Serialize) -> serde_json::Result<()> {
    let length = buffer.len();
    serde_json::to_writer(&mut *buffer, value).inspect_err(|_| buffer.truncate(length))?;
    buffer.push(b'\n');
    Ok(())
}
