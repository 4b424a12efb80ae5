//! One quantity over time, in a fixed number of slots for each span. Nothing is done while it stands still.

use std::collections::VecDeque;

use api::{LookbackPeriod, SLOTS};
use common::Time;

/// A count or a level over time, kept at one resolution for each span.
#[derive(Clone, Debug, Default)]
pub struct TimeSeries {
    /// For each span, the slots that hold something, oldest first.
    tiers: [VecDeque<TimeBucket>; LookbackPeriod::ALL.len()],
}

#[derive(Clone, Copy, Debug)]
struct TimeBucket {
    number: u64,
    sum: f64,
    /// Microseconds for which a value was held.
    held: u64,
}

impl TimeSeries {
    /// Counts something that happened at one moment.
    pub fn add(&mut self, at: Time, amount: u64) {
        for span in LookbackPeriod::ALL {
            self.slot(span, at.0 / width(span)).sum += amount as f64;
        }
    }

    /// Notes a value that lasted from one moment to another.
    pub fn hold(&mut self, from: Time, to: Time, value: f64) {
        for span in LookbackPeriod::ALL {
            let width = width(span);
            for number in (from.0 / width).max(oldest(span, to))..=to.0 / width {
                let held = to.0.min((number + 1) * width).saturating_sub(from.0.max(number * width));
                let slot = self.slot(span, number);
                slot.sum += value * held as f64;
                slot.held += held;
            }
        }
    }

    /// Returns the sum of all that was added within the span.
    pub fn total(&self, span: LookbackPeriod, now: Time) -> u64 {
        self.within(span, now).map(|slot| slot.sum as u64).sum()
    }

    /// Returns the mean of the values held in each slot, oldest first. The last slot is the one that `now`
    /// falls in.
    pub fn means(&self, span: LookbackPeriod, now: Time) -> [Option<f64>; SLOTS] {
        let mut means = [None; SLOTS];
        for slot in self.within(span, now).filter(|slot| slot.held > 0) {
            let age = (now.0 / width(span)).saturating_sub(slot.number) as usize;
            means[SLOTS - 1 - age] = Some(slot.sum / slot.held as f64);
        }
        means
    }

    fn within(&self, span: LookbackPeriod, now: Time) -> impl Iterator<Item = &TimeBucket> {
        self.tiers[span as usize].iter().filter(move |slot| slot.number >= oldest(span, now))
    }

    fn slot(&mut self, span: LookbackPeriod, number: u64) -> &mut TimeBucket {
        let tier = &mut self.tiers[span as usize];
        if tier.back().is_none_or(|last| last.number < number) {
            if tier.len() == SLOTS {
                tier.pop_front();
            }
            tier.push_back(TimeBucket { number, sum: 0.0, held: 0 });
        }
        let last = tier.len() - 1;
        &mut tier[last]
    }
}

/// How long before `now` the first of a span's slots began.
pub fn covered_time(span: LookbackPeriod, now: Time) -> std::time::Duration {
    span.slot() * (SLOTS as u32 - 1) + (now - Time(now.0 - now.0 % width(span)))
}

fn width(span: LookbackPeriod) -> u64 {
    span.slot().as_micros() as u64
}

fn oldest(span: LookbackPeriod, now: Time) -> u64 {
    (now.0 / width(span)).saturating_sub(SLOTS as u64 - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(second: u64) -> Time {
        Time(second * 1_000_000)
    }

    #[test]
    fn a_slot_holds_the_mean_of_what_was_known_in_it() {
        let mut series = TimeSeries::default();
        series.hold(second(0), second(3), 1.0);
        series.hold(second(3), second(4), 0.0);
        series.hold(second(7), second(9), 4.0);
        let means = series.means(LookbackPeriod::Minutes, second(9));
        assert_eq!(means[SLOTS - 6..], [None, Some(1.0), Some(0.5), None, Some(4.0), Some(4.0)]);
        assert_eq!(series.means(LookbackPeriod::Hour, second(9))[SLOTS - 1], Some(11.0 / 6.0));
    }

    #[test]
    fn counts_leave_each_span_in_turn() {
        let mut series = TimeSeries::default();
        series.add(second(1), 5);
        series.add(second(200), 2);
        let totals = |at| LookbackPeriod::ALL.map(|span| series.total(span, second(at)));
        assert_eq!([200, 400, 4_000, 90_000].map(totals), [[7, 7, 7], [2, 7, 7], [0, 0, 7], [0, 0, 0]]);
    }

    #[test]
    fn a_year_takes_no_more_room_than_a_day() {
        let mut series = TimeSeries::default();
        let year = second(365 * 86_400);
        series.hold(second(0), second(86_400), 0.25);
        series.hold(second(86_400), year, 0.5);
        assert!(series.tiers.iter().all(|tier| tier.len() == SLOTS));
        assert_eq!(series.means(LookbackPeriod::Day, year)[..SLOTS - 1], [Some(0.5); SLOTS - 1]);
    }
}
