//! A launch that the keeper has not begun: it waits for cores, or for the end of a shortage.

use std::time::{Duration, Instant};

use super::shortage::StartShortage;
use crate::Launch;

/// How often a full disk is looked at again.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A start that fails may have copied many inputs first, so the pause after it doubles, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) struct Held {
    pub launch: Launch,
    pub wait: Wait,
}

/// What a launch keeps from one attempt at its start to the next.
pub(super) struct Wait {
    since: Instant,
    retry_at: Option<Instant>,
    pause: Duration,
    /// What the agent was last told.
    cause: String,
    needed_bytes: u64,
}

impl Held {
    pub fn new(launch: Launch) -> Self {
        let since = Instant::now();
        let wait =
            Wait { since, retry_at: None, pause: RETRY_INTERVAL, cause: String::new(), needed_bytes: 0 };
        Self { launch, wait }
    }

    pub fn is_paused(&self) -> bool {
        self.wait.retry_at.is_some()
    }

    /// The room that its inputs were found to need.
    pub fn needed_bytes(&self) -> u64 {
        self.wait.needed_bytes
    }

    /// When [`Self::advance`] next has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.returns_at().into_iter().chain(self.wait.retry_at).min()
    }

    /// Ends a pause that is over. Returns whether the launch has used up its patience.
    pub fn advance(&mut self, now: Instant) -> bool {
        self.wait.retry_at.take_if(|at| now >= *at);
        self.returns_at().is_some_and(|at| now >= at)
    }

    /// For a shortage that was found before the start was tried. Returns the cause if it is news.
    pub fn pause(&mut self, cause: String) -> Option<String> {
        self.pause_for(RETRY_INTERVAL, cause)
    }

    /// For a start that has failed. Returns the cause if it is news.
    pub fn back_off(&mut self, StartShortage { cause, needed_bytes }: StartShortage) -> Option<String> {
        let pause = self.wait.pause;
        (self.wait.pause, self.wait.needed_bytes) = (LONGEST_PAUSE.min(pause * 2), needed_bytes);
        self.pause_for(pause, cause)
    }

    fn pause_for(&mut self, pause: Duration, cause: String) -> Option<String> {
        self.wait.retry_at = Some(Instant::now() + pause);
        if self.wait.cause == cause {
            return None;
        }
        self.wait.cause.clone_from(&cause);
        Some(cause)
    }

    fn returns_at(&self) -> Option<Instant> {
        self.wait.since.checked_add(self.launch.patience?)
    }
}
