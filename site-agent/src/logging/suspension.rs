//! What a task was suspended for, in words for its user and for the site's log.

use api::JobRef;
use common::RunId;
use common::message::SuspensionCause;
use scheduler::Site;

use super::site_name;

/// Returns the words that complete the sentence "its cores have gone".
pub fn describe_suspension_cause(site: &Site, cause: Option<&SuspensionCause>) -> String {
    match cause {
        Some(SuspensionCause::Reservation { asker, number, user }) => {
            let id = JobRef { site: Some(site_name(site, *asker)), number: *number, task: None };
            format!("to reservation {id} of {user}")
        }
        Some(SuspensionCause::Queue(queue)) => format!("back to the queue {queue}, which had lent them"),
        Some(SuspensionCause::OwnJobs) => "to the jobs of the site where it runs, which come first".into(),
        // Release 0.1.0 did not record the cause.
        None => "to a reservation, or back to the queue that lent them".into(),
    }
}

/// Returns the line to log, if the run is suspended at this site.
pub fn log_line(site: &Site, run: RunId) -> Option<String> {
    let (number, index, cause) = site.suspension_of(run)?;
    let id = JobRef { site: Some(site_name(site, run.origin)), number, task: Some(index) };
    // The user's name comes from another site, and must not start a line of its own.
    Some(format!(
        "suspended {id}: its cores have gone {}",
        describe_suspension_cause(site, Some(cause)).escape_debug()
    ))
}
