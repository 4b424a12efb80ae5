//! The receiver reports on each run to its origin, and keeps the result until the origin confirms it.

use common::cause::{LossCause, StartDelay};
use common::message::{HandoffMessage, RunUpdate};
use common::{Exit, Outcome, RunId, SiteId};

use super::{send_handoff, send_handoff_when};
use crate::outbox::When;
use crate::{Effect, Site};

impl Site {
    /// Tells the origin the present state of a run, unless it only waits for its turn.
    pub(crate) fn report_run(&mut self, id: RunId) {
        let Some(update) = self.runs.update_on(id) else { return };
        let when = match update {
            // With tasks queued, the next batch of them is about to be written anyway.
            RunUpdate::Ended(_) if self.runs.held_cores() > self.config.capacity.resources.cores => {
                When::DurableUnhurried
            }
            RunUpdate::Ended(_) | RunUpdate::Parked(_) => When::Durable,
            // The run's claim was durable before it started, so this waits for nothing.
            RunUpdate::Started(_) | RunUpdate::Suspended(..) => When::Now,
        };
        send_handoff_when(&mut self.out, id.origin, HandoffMessage::Update(id.ticket, update), when);
    }

    /// A run cannot start for a shortage here. A task of this site waits for that to end. A guest goes back, since it
    /// may do better elsewhere.
    pub(crate) fn run_short(&mut self, id: RunId, cause: StartDelay) {
        if id.origin == self.me {
            self.run_parked(id, cause);
        } else if self.runs.is_claimed(id) {
            send_handoff(&mut self.out, id.origin, HandoffMessage::Short(id.ticket, cause));
            self.withdraw_run(id);
        }
    }

    /// The origin believes that this site has the run. If it does not, it reports the run as lost.
    pub(super) fn on_inquire(&mut self, id: RunId) {
        if !self.runs.has(id) {
            let outcome = Outcome::bare(Exit::lost(LossCause::UnknownToSite));
            send_handoff(
                &mut self.out,
                id.origin,
                HandoffMessage::Update(id.ticket, RunUpdate::Ended(outcome)),
            );
        }
    }

    /// The origin has the run's result, or has left the grid, so an ended run can be dropped.
    pub(crate) fn forget_run(&mut self, id: RunId) {
        if self.runs.remove_ended(&mut self.out, id) {
            self.out.emit(Effect::Forget(id), When::DurableUnhurried);
        }
    }

    pub(crate) fn repeat_to_origin(&mut self, origin: SiteId) {
        for id in self.runs.of(origin) {
            self.report_run(id);
        }
    }
}
