//! The one seam between the daemon's rule for balancing load and the published rule that the simulator compares it with.
//!
//! The rest of the crate calls a [`BalanceStrategy`], and never asks which one it has.

use std::time::Duration;

use common::LoadLevel;
use master::{Introduction, Master};
use policy::{AllowedSites, QueueEntry};

use super::room_lender::RoomLender;
use super::room_requests::{QueueChange, RequestAudience, RoomRequests};
use crate::outbox::Outbox;
use crate::{Job, Site};

/// Which rule a site balances load by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BalanceRule {
    /// Requests for room stay open, and a task moves only if it should end sooner.
    Predictive,
    /// Each request is answered once, and a task takes the first room that fits. Only the simulator offers this.
    Published,
}

impl BalanceRule {
    pub(crate) fn strategy(self) -> &'static dyn BalanceStrategy {
        match self {
            Self::Predictive => &PredictiveStrategy,
            Self::Published => &PublishedStrategy,
        }
    }
}

/// The steps at which the two rules differ.
pub(crate) trait BalanceStrategy {
    /// Whether a site at this level of load reports it to the master.
    fn reports_at(&self, level: LoadLevel) -> bool;

    /// Whether the entry's tasks should be kept at home unless a move would end them sooner.
    fn must_gain_by_moving(&self, site: &Site, entry: &QueueEntry, job: &Job) -> bool;

    /// How long after asking for room a site waits for a better lender than those that have answered.
    fn wait_for_better_lender(&self, site: &Site) -> Duration;

    /// A busy site is about to work out its requests. Returns who must hear of `change`.
    fn before_asking(&self, requests: &mut RoomRequests, change: QueueChange) -> RequestAudience;

    /// The master is about to send these introductions.
    fn before_introducing(&self, _master: &mut Master, _introductions: &mut Vec<Introduction>) {}

    /// A lender has told askers of its room.
    fn after_lending(&self, _lender: &mut RoomLender, _out: &Outbox) {}

    /// An attempt of one of the site's own tasks has ended.
    fn after_attempt(&self, _requests: &mut RoomRequests) {}
}

struct PredictiveStrategy;

impl BalanceStrategy for PredictiveStrategy {
    fn reports_at(&self, _: LoadLevel) -> bool {
        true
    }

    fn must_gain_by_moving(&self, site: &Site, entry: &QueueEntry, job: &Job) -> bool {
        entry.allowed_sites == AllowedSites::Anywhere && site.open_capacity().covers(&job.spec.requirements)
    }

    fn wait_for_better_lender(&self, site: &Site) -> Duration {
        site.wait_for_better_lender()
    }

    fn before_asking(&self, _: &mut RoomRequests, change: QueueChange) -> RequestAudience {
        RequestAudience { all_lenders: change.classes, master: true }
    }
}

/// How many of the lightest sites the master names at once, under the published rule.
const PUBLISHED_INTRODUCTIONS: usize = 3;

struct PublishedStrategy;

impl BalanceStrategy for PublishedStrategy {
    fn reports_at(&self, level: LoadLevel) -> bool {
        matches!(level, LoadLevel::Light | LoadLevel::Medium)
    }

    fn must_gain_by_moving(&self, _: &Site, _: &QueueEntry, _: &Job) -> bool {
        false
    }

    fn wait_for_better_lender(&self, _: &Site) -> Duration {
        Duration::ZERO
    }

    /// Nobody keeps a request, so each change to the queue makes it afresh.
    fn before_asking(&self, requests: &mut RoomRequests, change: QueueChange) -> RequestAudience {
        let owes_answers = requests.forget_requests();
        let is_new = change.any && !owes_answers;
        RequestAudience { all_lenders: is_new, master: is_new }
    }

    fn before_introducing(&self, master: &mut Master, introductions: &mut Vec<Introduction>) {
        introductions.truncate(PUBLISHED_INTRODUCTIONS);
        master.forget_requests();
    }

    fn after_lending(&self, lender: &mut RoomLender, out: &Outbox) {
        lender.forget_when_idle(|asker| out.is_greeted(asker));
    }

    /// Nobody will say that there is room again, so the site must ask.
    fn after_attempt(&self, requests: &mut RoomRequests) {
        requests.invalidate();
    }
}
