//! The names by which users know sites and jobs.

use api::JobRef;
use common::{JobNo, SiteId, SiteName};
use scheduler::Site;

/// A site's name, or else its id. The roster remembers every site that a job has been to, unless the store
/// has gone back in time.
pub fn site_name(site: &Site, id: SiteId) -> SiteName {
    site.roster().name(id).cloned().unwrap_or_else(|| id.to_string().parse().expect("hex digits make a name"))
}

/// The id, such as `lab-7`, of one of this site's own jobs.
pub fn job_ref(site: &Site, number: JobNo) -> JobRef {
    JobRef { site: Some(site_name(site, site.id())), number, task: None }
}
