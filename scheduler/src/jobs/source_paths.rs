//! Where a job's files came from, so that a retry can tell whether they have changed.

use std::path::PathBuf;
use std::sync::Arc;

use common::JobNo;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{InputPath, Job};
use crate::{Row, Site};

/// The paths that a job's files were read from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobSources {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub script: Option<PathBuf>,
    /// The file of `--each-line`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lines: Option<PathBuf>,
    /// The inputs on this site's disk, those that parents make included.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<InputPath>,
    /// The names of the inputs that came within the request, and so cannot change.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inline: Vec<PathBuf>,
    /// The UUID of the submit, once a retry has replaced the job's files and with them its UUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submitted_as: Option<Uuid>,
}

impl Job {
    /// The job as it is kept in memory. Only a retry needs the sources, and that reads them from the store.
    pub(super) fn without_sources(mut self: Arc<Self>) -> Arc<Self> {
        // A job with late inputs is stored once more, from memory.
        if self.sources.is_some() && self.late_inputs.is_empty() {
            Arc::make_mut(&mut self).sources = None;
        }
        self
    }
}

impl Site {
    /// Stores an ended job anew, with other files. Follow it at once with [`retry`](Self::retry), to share one write.
    ///
    /// The job must have a new UUID, since sites keep what they have been told of a job under that.
    pub fn replace_ended_job(&mut self, job: Arc<Job>) {
        if !self.is_unfinished(job.spec.number) {
            self.out.put(Row::Job(job));
        }
    }

    /// Whether the job is unfinished, and no retry has replaced its files since it had this UUID.
    pub fn is_current(&self, job: JobNo, uuid: Uuid) -> bool {
        self.job_table.get(job).is_some_and(|live| live.job.spec.uuid == uuid)
    }
}
