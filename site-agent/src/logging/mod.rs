//! Logs what the scheduler does, so that a job can be followed through the logs of both its sites.
//!
//! Lines are chosen under the scheduler's lock, and written on a thread of their own, since a log can block.

mod jobs;
mod names;
mod queue;
mod rate_limit;
mod suspension;

use common::{JobNo, SiteId, Time};
use scheduler::{Effect, Event, RoleView, Site};

use jobs::JobLog;
pub use names::{job_ref, site_name};
pub use queue::LogQueue;
pub use suspension::describe_suspension_cause;

/// Sees all that goes into the scheduler and comes out of it, and queues the lines that are worth writing.
pub struct SiteLog {
    queue: LogQueue,
    jobs: JobLog,
    /// The roles as they were last logged.
    roles: Option<RoleView>,
}

impl SiteLog {
    pub fn new(own_id: SiteId, queue: LogQueue) -> Self {
        let jobs = JobLog::new(own_id, tracing::enabled!(tracing::Level::DEBUG));
        Self { queue, jobs, roles: None }
    }

    pub fn on_submit(&mut self, now: Time, job: JobNo) {
        self.jobs.on_submit(now, job);
    }

    pub fn on_event(&mut self, now: Time, event: &Event) {
        self.jobs.on_event(now, event);
    }

    pub fn on_effect(&mut self, site: &Site, now: Time, effect: &Effect) {
        self.jobs.on_effect(now, effect);
        if let Effect::Suspend(run, true) = *effect
            && let Some(line) = suspension::log_line(site, run)
        {
            self.queue.push_text(line);
        }
    }

    /// Queues the lines of a step that has just ended, and one for the roles if it has changed those.
    pub fn after_step(&mut self, site: &Site) {
        for line in self.jobs.take_lines() {
            let peer = line.peer.map(|peer| site_name(site, peer));
            self.queue.push_job_line(site_name(site, line.origin), peer, line);
        }
        if let Some(count) = self.jobs.take_skipped_count() {
            self.queue.push_text(format!(
                "too many jobs to log: {count} submits, tasks and ends were left out; GRIDLB_LOG=debug logs them all"
            ));
        }
        self.jobs.forget_finished(site);
        let roles = site.roles();
        if self.roles.replace(roles) != Some(roles) {
            let name = |holder: Option<SiteId>| {
                holder.and_then(|id| site.roster().name(id)).map_or("none".into(), ToString::to_string)
            };
            let (master, backup) = (name(roles.master), name(roles.backup));
            self.queue.push_text(format!("epoch {}: master {master}, backup {backup}", roles.epoch));
        }
    }
}
