//! A job, as its origin stores it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use common::{Credits, Indices, JobClass, JobNo, JobSpec, SiteId, WallTime};
use serde::{Deserialize, Serialize};

use super::JobSources;

/// A submitted job. It is fixed at submit, except for its late inputs and the files that a retry replaces.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub spec: Arc<JobSpec>,
    pub name: String,
    /// The indices of its tasks. A job that is not an array has only task 1.
    pub tasks: Indices,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_array: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub estimate: Option<Duration>,
    /// The only site where it may run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub site: Option<SiteId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u32,
    pub submitted: WallTime,
    /// Where the files that it creates go.
    #[serde(default, skip_serializing_if = "is_default")]
    pub results: Option<PathBuf>,
    /// `results` without its links, if it had any at submit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub real_results: Option<Box<Path>>,
    /// The most tasks that may have a site at once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub at_once: Option<u32>,
    /// The priority that it starts with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    /// The name of its queue, or `None` at a site without queues.
    #[serde(default, skip_serializing_if = "is_default")]
    pub queue: Option<Box<str>>,
    /// When its owner wants it to have ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deadline: Option<WallTime>,
    /// The most that it may spend on bids, over all sites.
    #[serde(default, skip_serializing_if = "is_default")]
    pub budget: Option<Credits>,
    /// The class that its owner gave it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub class: Option<JobClass>,
    /// Whether it starts on hold.
    #[serde(rename = "paused", default, skip_serializing_if = "is_default")]
    pub held: bool,
    /// Earlier jobs that must all succeed first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Vec<JobNo>,
    /// The inputs that those jobs will make.
    #[serde(default, skip_serializing_if = "is_default")]
    pub late_inputs: Vec<InputPath>,
    /// The size of the inputs that are stored.
    #[serde(default, skip_serializing_if = "is_default")]
    pub input_bytes: u64,
    /// Each task's last argument, from task 1 on. They can be many, so the store keeps them apart.
    #[serde(skip)]
    pub lines: Arc<[String]>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_lines: bool,
    /// Where its files came from. This is `None` if it has none or release 0.1.0 stored it, and is seldom kept in
    /// memory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sources: Option<Box<JobSources>>,
}

/// A file or folder that is sent with a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputPath {
    pub source: PathBuf,
    /// Its path within the job's directory.
    pub name: PathBuf,
}

impl Job {
    /// Roughly the memory that it takes.
    pub(crate) fn bytes(&self) -> u64 {
        let lines: usize = self.lines.iter().map(|line| line.len() + size_of::<String>()).sum();
        (common::wire::size(self) + lines) as u64
    }

    /// The run time that its owner expects. A time limit is taken to leave a margin, and counts half.
    pub(crate) fn guess(&self) -> Option<Duration> {
        self.estimate.or(self.spec.time_limit.map(|limit| limit / 2))
    }

    /// The job whose default folder, `gridlb-SITE-NUMBER`, has the name of this one's results folder.
    pub fn default_folder_of(&self) -> Option<JobNo> {
        let name = self.results.as_ref().and_then(|dir| dir.file_name()?.to_str()?.strip_prefix("gridlb-"));
        name.and_then(|name| name.rsplit('-').next()?.parse().ok()).map(JobNo)
    }

    /// Its results folder, by the one name that all spellings of it share.
    pub fn claimed_dir(&self) -> Option<&Path> {
        self.real_results.as_deref().or(self.results.as_deref())
    }

    pub fn line(&self, index: u32) -> Option<&String> {
        self.lines.get((index as usize).checked_sub(1)?)
    }
}

/// Most fields of most rows have their default, and leaving those out keeps the store small and quick to read.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
