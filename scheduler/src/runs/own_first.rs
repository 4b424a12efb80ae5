//! Takes cores from guests for this site's own waiting tasks, as [`policy::sharing`] decides. The sharing policy
//! resumes those guests, like any other suspended run.

use common::Time;
use common::message::SuspensionCause;

use super::run_table::Preemption;
use crate::Site;

/// What came of putting the site's own tasks first.
#[derive(Default)]
pub(super) struct OwnFirstOutcome {
    pub has_suspended: bool,
    /// When the grace ends of a guest whose cores are wanted.
    pub again: Option<Time>,
}

impl Site {
    /// Whether this site's own tasks take guests' cores. Only a cluster's admin can suspend a job there.
    pub fn suspends_guests(&self) -> bool {
        self.config.suspend_guests && self.config.capacity.backend.can_suspend
    }

    pub(super) fn put_own_first(&mut self) -> OwnFirstOutcome {
        let mut outcome = OwnFirstOutcome::default();
        self.runs.promised.clear();
        // Each round but the last suspends a guest, and none resumes one, so this loop ends.
        while self.may_want_guests_cores() {
            let occupancy = self.occupancy();
            // A reservation that lacks cores has the first claim on any that are freed.
            if occupancy.kept(|_| true) > self.idle().cores {
                break;
            }
            let snapshot = self.snapshot(&occupancy);
            let decision =
                self.runs.sharing_policy.put_own_first(self.now.time, &self.config.queues, &snapshot);
            if decision.suspend.is_empty() {
                for at in decision.give_back {
                    self.withdraw_run(occupancy.runs[at]);
                }
                self.runs.promised = decision.promised;
                outcome.again = decision.again;
                break;
            }
            for at in decision.suspend {
                self.preempt(occupancy.runs[at], Some(Preemption::Suspended), Some(SuspensionCause::OwnJobs));
            }
            for at in decision.resume {
                self.preempt(occupancy.runs[at], None, None);
            }
            for entry in decision.start {
                self.place_here(entry);
            }
            self.start_queued();
            outcome.has_suspended = true;
        }
        outcome
    }

    /// This is asked at every start and end of a task, so it must stay cheap.
    fn may_want_guests_cores(&self) -> bool {
        if !self.suspends_guests() || !self.runs.has_claimed_guests(self.me) || !self.may_plan() {
            return false;
        }
        let capacity = self.open_capacity();
        self.job_table.queue().demand().any(|(class, _)| class.suits_home(capacity))
            || self.runs.suspended.iter().any(|id| id.origin == self.me)
    }
}
