//! Which runs read a standard input, and whose.

use std::sync::Arc;

use common::{JobSpec, RunId, SiteId, Ticket};

use crate::Site;

impl Site {
    /// The runs at this site whose jobs have a standard input.
    pub fn runs_with_stdin(&self) -> Vec<RunId> {
        self.runs.all.keys().copied().filter(|&run| self.runs.spec(run).stdin).collect()
    }

    /// The job of the task that a site holds under this ticket, if it has a standard input.
    pub fn stdin_of(&self, site: SiteId, ticket: Ticket) -> Option<Arc<JobSpec>> {
        let spec = &self.job_table.get(self.job_table.holder(site, ticket)?.0)?.job.spec;
        spec.stdin.then(|| spec.clone())
    }
}
