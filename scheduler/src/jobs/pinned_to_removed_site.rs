//! Jobs whose `--site` has left the grid. A site never comes back, so they could only wait for ever.

use std::ops::RangeBounds;

use common::cause::{LossCause, StartFailure};
use common::{Exit, JobNo};
use policy::AllowedSites;

use super::TaskEnd;
use crate::Site;

impl Site {
    /// Ends the waiting tasks of those among `jobs`. It looks at the jobs and not at the queue, which lacks the ones
    /// that are held or wait for a parent, a reservation or their turn to be read.
    pub(crate) fn fail_stranded_jobs(&mut self, jobs: impl RangeBounds<JobNo>) {
        let mut stranded = Vec::new();
        for (&number, live) in self.job_table.jobs.range(jobs) {
            if matches!(live.allowed_sites, AllowedSites::Only(site) if !self.is_peer(site))
                && live.has_waiting()
            {
                stranded.push((number, live.progress.quarantined));
            }
        }
        for (number, may_have_run) in stranded {
            let exit = if may_have_run {
                Exit::lost(LossCause::PinnedSiteLeft)
            } else {
                Exit::not_started(StartFailure::PinnedSiteLeft)
            };
            self.job_table.end_waiting(&mut self.out, number, TaskEnd::new(exit));
        }
    }
}
