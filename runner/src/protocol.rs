//! What agent and keeper say to each other: one JSON value a line.
//!
//! The keeper opens with a [`KeeperHello`], and then sends [`KeeperEvent`]s. A keeper outlives upgrades, so an agent
//! must go on understanding every earlier version, and asking it to cancel, suspend and forget. Launches go only
//! to a keeper of the agent's own binary.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use common::cause::{StartDelay, StartFailure};
use common::{Outcome, RunId, WallTime};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Launch, sandbox};

pub(crate) const VERSION: u32 = 2;

/// The first line that a keeper sends to an agent that connects.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct KeeperHello<T> {
    pub version: u32,
    /// The [`binary_identity`] of the keeper's program. Version 1 does not send it.
    #[serde(default)]
    pub binary: String,
    pub snapshot: T,
}

/// Tells one installed program from another. While a keeper runs a file, no other can get its inode.
///
/// A keeper that began before the system allowed a full sandbox may never get one, as under AppArmor. So it counts as
/// another program, and new runs go to a new keeper.
pub(crate) fn binary_identity(exe: &Path) -> io::Result<String> {
    let file = exe.metadata()?;
    let sandbox = if sandbox::is_known_to_be_full() { ":full" } else { "" };
    Ok(format!("{}:{}:{}{sandbox}", file.dev(), file.ino(), file.len()))
}

/// Every run that the keeper has accepted and has not been told to forget.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KeeperSnapshot {
    /// This id stays the same for as long as no record of a start can have been lost.
    #[serde(rename = "lineage")]
    pub journal_id: Uuid,
    /// The journal ids of the site's other keepers, whose runs are listed too. Those keepers start no more runs.
    #[serde(skip)]
    pub older: Vec<Uuid>,
    /// The runs that wait in Slurm's queue.
    pub waiting: Vec<RunId>,
    pub running: Vec<(RunId, WallTime)>,
    pub ended: Vec<(RunId, Outcome)>,
}

impl KeeperSnapshot {
    pub fn runs(&self) -> impl Iterator<Item = RunId> {
        let (running, ended) = (self.running.iter().map(|run| run.0), self.ended.iter().map(|run| run.0));
        self.waiting.iter().copied().chain(running).chain(ended)
    }
}

/// What has happened since the snapshot. A run that never began, or was very short, ends without a `Started`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeeperEvent {
    /// Slurm keeps the run waiting, for this reason.
    Parked(RunId, StartDelay),
    /// The site is short of something that its start needs, as this says. The start will be tried again.
    Short(RunId, StartDelay),
    Started(RunId, WallTime),
    Ended(RunId, Outcome),
}

/// What an agent asks of a keeper.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum KeeperRequest {
    Start(Launch),
    /// This takes the place of a launch that could not be encoded or decoded, so that the run still ends.
    Reject(RunId, StartFailure),
    Cancel(RunId),
    Withdraw(RunId),
    Suspend(RunId, bool),
    Forget(RunId),
}

impl KeeperRequest {
    pub fn encode(&self, buffer: &mut Vec<u8>) {
        if let (Err(error), Self::Start(launch)) = (push_line(buffer, self), self) {
            Self::Reject(launch.run, StartFailure::System { error: error.to_string() }).encode(buffer);
        }
    }

    /// Returns `None` for a request that this version does not know. A launch with a field that it does not know is
    /// rejected, since the job would run without what that field asks for.
    pub fn decode(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        enum RequestOutline {
            Start { run: RunId },
        }
        let mut unknown = None;
        let mut parser = serde_json::Deserializer::from_slice(line);
        let decoded = serde_ignored::deserialize(&mut parser, |field| unknown = Some(field.to_string()));
        let fault = match (decoded, unknown) {
            (Ok(request), None) => return Some(request),
            (Ok(_), Some(field)) => format!("it does not know the field {}", field.replace("?.", "")),
            (Err(error), _) => error.to_string(),
        };
        let RequestOutline::Start { run } = serde_json::from_slice(line).ok()?;
        Some(Self::Reject(run, StartFailure::KeeperTooOld { error: fault }))
    }
}

/// Appends a whole line or nothing.
pub(crate) fn push_line(buffer: &mut Vec<u8>, value: &impl Serialize) -> serde_json::Result<()> {
    let length = buffer.len();
    serde_json::to_writer(&mut *buffer, value).inspect_err(|_| buffer.truncate(length))?;
    buffer.push(b'\n');
    Ok(())
}
