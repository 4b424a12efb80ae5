//! The 5% rule: a site tells the master its load only when that has changed enough to matter.
//!
//! Load is demand over capacity. A site reports once its load is more than 5 points from its last report, and past
//! 100% once it differs by more than 5% of that report. It also reports a change of capacity or speed, and once to
//! each new master. So a steady site sends nothing. The site applies the rule after every event.

use std::time::Duration;

use common::message::BalanceMessage;
use common::{Load, Time};

use crate::Site;

/// A change of load is reported once it is more than this percentage of the capacity, or of a demand beyond that.
const REPORT_THRESHOLD_PERCENT: u128 = 5;
/// A change within this time of a report waits for the end of it, so a burst makes two reports.
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// Decides when a report is due.
#[derive(Debug, Default)]
pub(crate) struct LoadReporter {
    /// What the master was last told. Comparing with this, and not the last load, adds up slow drift.
    last: Option<Load>,
    quiet_until: Time,
    /// Whether a change waits for `quiet_until`.
    deferred: bool,
}

impl LoadReporter {
    /// Forgets the last report, so that the next load is reported whatever it is.
    pub fn repeat(&mut self) {
        *self = Self::default();
    }

    pub fn deadline(&self) -> Option<Time> {
        self.deferred.then_some(self.quiet_until)
    }

    /// Whether to report `load` now. A cluster's load does not show what is left of its `share`, so that counts too.
    fn is_due(&mut self, now: Time, load: Load, share: Option<u32>) -> bool {
        let has_changed = self.last.is_none_or(|last| {
            load_differs(last, load) || share.is_some_and(|share| gaps_differ(last, load, share))
        });
        self.deferred = has_changed && now < self.quiet_until;
        if !has_changed || self.deferred {
            return false;
        }
        self.last = Some(load);
        self.quiet_until = now + MIN_REPORT_INTERVAL;
        true
    }
}

fn load_differs(last: Load, load: Load) -> bool {
    (last.capacity, last.speed) != (load.capacity, load.speed)
        || exceeds_threshold(last.demand.abs_diff(load.demand), last.capacity.max(last.demand))
}

/// Whether the free part of a `share` of a cluster has run out, come back, or changed by enough.
fn gaps_differ(last: Load, load: Load, share: u32) -> bool {
    (last.backfill_cores == 0) != (load.backfill_cores == 0)
        || exceeds_threshold(last.backfill_cores.abs_diff(load.backfill_cores).into(), share.into())
}

fn exceeds_threshold(change: u64, whole: u64) -> bool {
    u128::from(change) * 100 > u128::from(whole) * REPORT_THRESHOLD_PERCENT
}

impl Site {
    pub(crate) fn report_load(&mut self, load: Load) {
        let reports = self.config.rule.strategy().reports_at(self.config.thresholds.level(load));
        let Some(master) =
            self.role.leader().filter(|&site| reports && (site == self.me || self.out.is_greeted(site)))
        else {
            self.reporter.deferred = false;
            return;
        };
        let share = self.config.capacity.backend.is_share.then_some(self.config.capacity.resources.cores);
        if self.reporter.is_due(self.now.time, load, share) {
            self.counters.load_reports_sent += 1;
            let report = BalanceMessage::Report { term: self.role.term(), stamp: self.stamp(), load };
            self.send_advice(master, report);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these percentages, a second apart, are reported.
    fn reported(percents: &[u64]) -> Vec<u64> {
        let mut reporter = LoadReporter::default();
        let due =
            |&(second, demand): &(u64, u64)| reporter.is_due(Time(second * 1_000_000), percent(demand), None);
        (0..).zip(percents.iter().copied()).filter(due).map(|(_, percent)| percent).collect()
    }

    fn percent(demand: u64) -> Load {
        Load { capacity: 100, demand, ..Load::default() }
    }

    #[test]
    fn exactly_five_points_send_nothing_and_six_send_one() {
        assert_eq!(reported(&[30, 35, 25, 30, 36, 36]), [30, 36]);
    }

    #[test]
    fn slow_drift_adds_up() {
        assert_eq!(reported(&[0, 2, 4, 6, 8, 10, 12]), [0, 6, 12]);
    }

    #[test]
    fn past_full_the_step_is_relative() {
        assert_eq!(reported(&[1000, 1050, 950, 1051]), [1000, 1051]);
    }

    #[test]
    fn a_burst_is_reported_at_its_start_and_its_end() {
        let mut reporter = LoadReporter::default();
        assert!(reporter.is_due(Time(0), percent(10), None));
        assert!(!reporter.is_due(Time(1), percent(50), None));
        assert!(!reporter.is_due(Time(2), percent(90), None));
        assert!(reporter.is_due(reporter.deadline().unwrap(), percent(90), None));
        assert_eq!(reporter.deadline(), None);
    }
}
