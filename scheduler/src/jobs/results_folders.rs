//! The results folders of unfinished jobs, in an order that keeps those under one folder together.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;

use super::Job;
use crate::Site;

#[derive(Default)]
pub(crate) struct ResultsFolders(BTreeSet<ResultsFolder>);

/// A job, ordered by the bytes of its results folder's path. It shares the job, so that no path is kept twice.
struct ResultsFolder(Arc<Job>);

impl ResultsFolders {
    pub fn insert(&mut self, job: &Arc<Job>) {
        if job.results.is_some() {
            self.0.insert(ResultsFolder(job.clone()));
        }
    }

    pub fn remove(&mut self, job: &Job) {
        let Some(dir) = job.claimed_dir() else { return };
        // Release 0.1.0 let a retry take another job's folder.
        if self.get(dir).is_some_and(|job_with_results_in| job_with_results_in.spec.number == job.spec.number)
        {
            self.0.remove(dir.as_os_str());
        }
    }

    fn get(&self, dir: &Path) -> Option<&Arc<Job>> {
        self.0.get(dir.as_os_str()).map(|folder| &folder.0)
    }
}

impl Site {
    /// The unfinished job whose results go to `dir`.
    pub fn job_with_results_in(&self, dir: &Path) -> Option<&Arc<Job>> {
        self.job_table.results_folders.get(dir)
    }

    /// The unfinished jobs whose results go to a folder somewhere below `dir`.
    pub fn jobs_with_results_below(&self, dir: &Path) -> impl Iterator<Item = &Arc<Job>> + use<'_> {
        // Joining nothing adds the separator, without which `out` would take in `out2`.
        let start = dir.join("").into_os_string();
        let rest =
            self.job_table.results_folders.0.range::<OsStr, _>((Bound::Included(&*start), Bound::Unbounded));
        rest.take_while(move |folder| folder.dir().as_encoded_bytes().starts_with(start.as_encoded_bytes()))
            .map(|folder| &folder.0)
    }
}

impl ResultsFolder {
    fn dir(&self) -> &OsStr {
        self.0.claimed_dir().map_or(OsStr::new(""), Path::as_os_str)
    }
}

impl Borrow<OsStr> for ResultsFolder {
    fn borrow(&self) -> &OsStr {
        self.dir()
    }
}

impl Ord for ResultsFolder {
    fn cmp(&self, other: &Self) -> Ordering {
        self.dir().cmp(other.dir())
    }
}

impl PartialOrd for ResultsFolder {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ResultsFolder {
    fn eq(&self, other: &Self) -> bool {
        self.dir() == other.dir()
    }
}

impl Eq for ResultsFolder {}
