//! How each other site has done with a job. A site that refuses the job, or keeps failing it, is barred from it.

use common::cause::{CauseText, StartFailure, UnfitCause};
use common::{Exit, JobNo, SiteId};
use policy::{AllowedSites, QueueEntry};

use super::job_table::JobTable;
use super::{EndState, TaskEnd, TaskStage};
use crate::Site;

/// A site that fails this many of a job's tasks, and has had no success with it, is barred from the job.
const FAILURES_BEFORE_BAR: u32 = 5;

/// How one site has done with one job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum JobHistoryAtSite {
    /// A task has succeeded there.
    Proven,
    /// It has failed this many tasks, and finished none.
    Failing(u32),
    /// It gets no more of them, for this reason.
    Barred(Box<StartFailure>),
}

impl JobTable {
    /// Rises whenever the sites that are barred from some job may have changed.
    pub fn site_records_version(&self) -> u64 {
        self.site_records_version
    }

    /// Gives `site` another chance with every job.
    pub fn forgive(&mut self, site: SiteId) {
        self.site_records_version += 1;
        for (_, number) in self.barred.extract_if((site, JobNo(0))..=(site, JobNo(u64::MAX)), |_| true) {
            if let Some(live) = self.jobs.get_mut(&number) {
                live.site_records.remove(&site);
            }
        }
    }

    /// Gives every site another chance with this job.
    pub fn clear_site_records(&mut self, number: JobNo) {
        self.site_records_version += 1;
        self.live(number).site_records.clear();
    }

    /// Records that `site` gets no more of the job's tasks.
    pub fn bar(&mut self, number: JobNo, site: SiteId, cause: Box<StartFailure>) {
        self.set_site_record(number, site, JobHistoryAtSite::Barred(cause));
    }

    fn set_site_record(&mut self, number: JobNo, site: SiteId, record: JobHistoryAtSite) {
        if let JobHistoryAtSite::Barred(_) = record {
            self.barred.insert((site, number));
            self.site_records_version += 1;
        }
        self.live(number).site_records.insert(site, record);
    }
}

impl Site {
    /// Counts an attempt's end for or against its site. A site that fails each task at once would otherwise use up
    /// a whole array.
    pub(crate) fn update_site_record(&mut self, number: JobNo, site: SiteId, ending: EndState) {
        if site == self.me {
            return;
        }
        let Some(live) = self.job_table.get(number) else { return };
        let has_choice = live.progress.count(TaskStage::Succeeded) > 0 || self.could_run_at_home(number);
        let record = match (ending, live.site_records.get(&site)) {
            (EndState::Succeeded, None | Some(JobHistoryAtSite::Failing(_))) => JobHistoryAtSite::Proven,
            (EndState::Failed, None) => JobHistoryAtSite::Failing(1),
            (EndState::Failed, Some(&JobHistoryAtSite::Failing(count)))
                if count + 1 < FAILURES_BEFORE_BAR =>
            {
                JobHistoryAtSite::Failing(count + 1)
            }
            (EndState::Failed, Some(JobHistoryAtSite::Failing(_)))
                if has_choice && live.allowed_sites == AllowedSites::Anywhere =>
            {
                return self.bar(number, site, UnfitCause::EveryTaskFailed);
            }
            _ => return,
        };
        if record == JobHistoryAtSite::Proven && live.has_waiting() {
            // It may now be given batches.
            self.room_requests.repeat_to(site);
        }
        self.job_table.set_site_record(number, site, record);
    }

    /// Offers the job to `site` no more. With nowhere left to run, its waiting tasks fail.
    pub(crate) fn bar(&mut self, number: JobNo, site: SiteId, cause: UnfitCause) {
        self.job_table.bar(number, site, Box::new(cause.clone().into()));
        if self.could_run_at_home(number) {
            return;
        }
        let Some(live) = self.job_table.get(number) else { return };
        let mut able =
            self.roster.iter().filter(|&(site, member)| live.class().suits(site, &member.profile.capacity));
        if !able.any(|(site, _)| {
            self.can_connect(site)
                && !matches!(live.site_records.get(&site), Some(JobHistoryAtSite::Barred(_)))
        }) {
            let failure = StartFailure::NoSiteLeft { site: CauseText::of(self.name_of(site)), cause };
            self.job_table.end_waiting(&mut self.out, number, TaskEnd::new(Exit::not_started(failure)));
        }
    }

    /// Whether `site` is not barred from the entry's job.
    pub(crate) fn is_allowed_at(&self, job: &QueueEntry, site: SiteId) -> bool {
        !matches!(
            self.job_table.get(job.job).and_then(|live| live.site_records.get(&site)),
            Some(JobHistoryAtSite::Barred(_))
        )
    }

    pub(crate) fn could_run_at_home(&self, number: JobNo) -> bool {
        self.job_table.get(number).is_some_and(|live| live.class().suits_home(&self.config.capacity))
    }
}
