//! The 5% rule: a site tells the master its load only when that has changed enough to matter.

use std::time::Duration;

use common::message::BalanceMessage;
use common::{ClusterLoad, Level, Load, Time};

use crate::Site;

/// A change within this time of a report waits for the end of it, so a burst makes two reports.
const COALESCE: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(crate) struct Reporter {
    /// What the master was last told. Comparing with this, and not the last load, adds up slow drift.
    last: Option<Load>,
    quiet_until: Time,
    deferred: bool,
}

impl Reporter {
    pub fn repeat(&mut self) {
        *self = Self::default();
    }

    pub fn deadline(&self) -> Option<Time> {
        self.deferred.then_some(self.quiet_until)
    }

    /// Whether to report `load` now. A cluster's load does not show what is left of its `share`, so that counts too.
    fn is_due(&mut self, now: Time, load: Load, share: Option<u32>) -> bool {
        let gaps_differ = |last: Load, share| {
            (last.gaps == 0) != (load.gaps == 0) || last.gaps.abs_diff(load.gaps).saturating_mul(20) > share
        };
        let changed = self
            .last
            .is_none_or(|last| differs(last, load) || share.is_some_and(|share| gaps_differ(last, share)));
        self.deferred = changed && now < self.quiet_until;
        if changed && !self.deferred {
            (self.last, self.quiet_until) = (Some(load), now + COALESCE);
        }
        changed && !self.deferred
    }
}

/// More than 5 points, or past 100% more than 5% of the last report.
fn differs(last: Load, load: Load) -> bool {
    let scale = last.capacity.max(last.demand);
    (last.capacity, last.speed) != (load.capacity, load.speed)
        || u128::from(last.demand.abs_diff(load.demand)) * 20 > u128::from(scale)
}

impl Site {
    pub(crate) fn load_now(&self) -> Load {
        let own = self.own_load();
        if !self.config.capacity.backend.is_share {
            return own;
        }
        let (ClusterLoad { cores, demand, wait }, used) = (self.cluster, self.runs.committed_cores());
        let waiting = own.demand.saturating_sub(used * Load::CORE);
        Load {
            capacity: cores.max(1).saturating_mul(Load::CORE),
            demand: demand.max(used).saturating_mul(Load::CORE).saturating_add(waiting),
            gaps: wait
                .map_or(0, |_| u64::from(self.config.capacity.resources.cores).saturating_sub(used) as u32),
            ..own
        }
    }

    /// Whether waiting tasks should look elsewhere. A share or a quota can hold them back at any load.
    pub(crate) fn is_heavy(&self, load: Load) -> bool {
        self.config.thresholds.level(load) == Level::Heavy
            || self.config.capacity.backend.is_share
            || self.is_shared()
    }

    /// Of what the site offers.
    pub(crate) fn own_load(&self) -> Load {
        let capacity = &self.config.capacity;
        let waiting = self.ledger.queue().demand().filter(|(class, _)| class.suits_home(capacity));
        let (used, waiting) = (self.runs.committed_cores(), waiting.map(|(_, cores)| cores).sum::<u64>());
        let (cores, idle) =
            (used.saturating_add(waiting), u64::from(capacity.resources.cores).saturating_sub(used));
        Load {
            capacity: u64::from(capacity.resources.cores) * Load::CORE,
            demand: cores.saturating_mul(Load::CORE).saturating_add(self.background.next),
            speed: self.config.speed,
            gaps: if waiting > 0 { idle as u32 } else { 0 },
        }
    }

    pub(crate) fn report_load(&mut self, load: Load) {
        let is_mute = !self.config.rule.reports(self.config.thresholds.level(load));
        let Some(master) =
            self.role.leader().filter(|&site| !is_mute && (site == self.me || self.out.is_greeted(site)))
        else {
            self.reporter.deferred = false;
            return;
        };
        let share = self.config.capacity.backend.is_share.then_some(self.config.capacity.resources.cores);
        if self.reporter.is_due(self.now.time, load, share) {
            self.counters.load_reports_sent += 1;
            let report = BalanceMessage::Report { term: self.role.term(), stamp: self.stamp(), load };
            self.advise(master, report);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these percentages, a second apart, are reported.
    fn reported(percents: &[u64]) -> Vec<u64> {
        let mut reporter = Reporter::default();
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
        let mut reporter = Reporter::default();
        assert!(reporter.is_due(Time(0), percent(10), None));
        assert!(!reporter.is_due(Time(1), percent(50), None));
        assert!(!reporter.is_due(Time(2), percent(90), None));
        assert!(reporter.is_due(reporter.deadline().unwrap(), percent(90), None));
        assert_eq!(reporter.deadline(), None);
    }
}
