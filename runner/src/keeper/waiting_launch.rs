//! A launch that the keeper has not begun, and how its start is retried after a shortage.

use std::time::{Duration, Instant};

use policy::QueuedStart;

use common::cause::StartDelay;

use super::shortage::StartShortage;
use crate::Launch;

/// How often a full disk is looked at again.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A start that fails may have copied many inputs first, so the pause after it doubles, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A launch that waits for cores, or for the end of a shortage.
pub(super) struct WaitingLaunch {
    pub launch: Launch,
    pub retry: StartRetry,
}

/// What a launch keeps from one attempt at its start to the next.
pub(super) struct StartRetry {
    /// The launch's patience counts from its arrival, however many attempts fail.
    give_back_at: Option<Instant>,
    next_pause: Duration,
    /// The shortage that the agent was last told of.
    reported_cause: Option<StartDelay>,
    /// The disk space that the launch's inputs were found to need.
    pub needed_bytes: u64,
}

impl WaitingLaunch {
    pub fn new(launch: Launch) -> Self {
        let retry = StartRetry {
            give_back_at: launch.patience.and_then(|patience| Instant::now().checked_add(patience)),
            next_pause: RETRY_INTERVAL,
            reported_cause: None,
            needed_bytes: 0,
        };
        Self { launch, retry }
    }

    pub fn into_queued(self, paused_until: Option<Instant>) -> QueuedStart<Self, Instant> {
        QueuedStart {
            run: self.launch.run,
            size: self.launch.spec.requirements.resources,
            room: self.launch.room,
            give_back_at: self.retry.give_back_at,
            paused_until,
            request: self,
        }
    }
}

impl StartRetry {
    /// Records a start that has failed, and returns when to try again.
    pub fn back_off(&mut self, shortage: &StartShortage) -> Instant {
        let retry_at = Instant::now() + self.next_pause;
        self.next_pause = LONGEST_PAUSE.min(self.next_pause * 2);
        self.needed_bytes = shortage.needed_bytes;
        retry_at
    }

    /// Records why the launch waits. Returns whether that differs from what the agent was last told.
    pub fn update_cause(&mut self, cause: &StartDelay) -> bool {
        let is_new = self.reported_cause.as_ref() != Some(cause);
        if is_new {
            self.reported_cause = Some(cause.clone());
        }
        is_new
    }
}
