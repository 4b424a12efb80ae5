//! Chooses where in a site's calendar a reservation goes. Placing one cuts a free period into a leading and a
//! trailing fragment.

use std::collections::VecDeque;
use std::time::Duration;

use common::{Period, WallTime};
use serde::{Deserialize, Serialize};

const MAX_RECENT_LENGTHS: usize = 100;

/// The rule that chooses among the places where a reservation fits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FitRule {
    /// Chooses the earliest start. No other rule accepts more requests in `gridlb sim --experiment reservations`.
    #[default]
    FirstFit,
    /// Chooses the shortest free period.
    BestFit,
    /// Leaves the shortest leading fragment.
    MinLip,
    /// Leaves the shortest trailing fragment.
    MinTip,
    /// Leaves the fragments of least weight. A fragment weighs its length, times the share of recent requests that
    /// would fit in it.
    Fsb,
    /// Loses the least weight in cutting the free period into fragments.
    Fsw,
}

impl FitRule {
    pub const ALL: [Self; 6] =
        [Self::FirstFit, Self::BestFit, Self::MinLip, Self::MinTip, Self::Fsb, Self::Fsw];
}

impl std::fmt::Display for FitRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The lengths of the latest requests, by which fragments are weighed.
#[derive(Clone, Debug, Default)]
pub struct RecentReservationLengths {
    by_age: VecDeque<Duration>,
    by_length: Vec<Duration>,
}

impl RecentReservationLengths {
    pub fn note(&mut self, length: Duration) {
        if self.by_age.len() == MAX_RECENT_LENGTHS
            && let Some(oldest) = self.by_age.pop_front()
        {
            self.by_length.remove(self.admitted(oldest) - 1);
        }
        self.by_age.push_back(length);
        self.by_length.insert(self.admitted(length), length);
    }

    /// Counts the recent requests that would fit in the fragment.
    fn admitted(&self, fragment: Duration) -> usize {
        self.by_length.partition_point(|&length| length <= fragment)
    }

    /// A fragment's length in milliseconds, times the share of recent requests that would fit in it.
    fn weight(&self, fragment: Duration) -> u128 {
        fragment.as_millis() * self.admitted(fragment) as u128 / self.by_age.len().max(1) as u128
    }
}

/// Returns the longest periods from `now` on, in order, in which `holds` leave `cores` of the site's `all` free.
/// The last has no end, unless a hold has none.
pub fn openings(
    all: u32,
    holds: impl Iterator<Item = (Period, u32)>,
    cores: u32,
    now: WallTime,
) -> Vec<Period> {
    let mut steps = vec![(now, 0)];
    for (period, held) in holds {
        if let Some(Period { start, end }) = period.meet(Period { start: now, end: WallTime::END }) {
            steps.extend([(start, i64::from(held)), (end, -i64::from(held))]);
        }
    }
    steps.sort_unstable_by_key(|&(at, _)| at.0);
    let mut found = Vec::new();
    let mut held = 0;
    let mut since = None;
    for together in steps.chunk_by(|(a, _), (b, _)| a == b) {
        let at = together[0].0;
        held += together.iter().map(|(_, step)| step).sum::<i64>();
        if held + i64::from(cores) <= i64::from(all) {
            since.get_or_insert(at);
        } else if let Some(start) = since.take() {
            found.push(Period { start, end: at });
        }
    }
    if let Some(start) = since
        && start < WallTime::END
    {
        found.push(Period { start, end: WallTime::END });
    }
    found
}

/// The periods that lie in both lists, each of which is in order.
pub fn common_openings(mut first: &[Period], mut second: &[Period]) -> Vec<Period> {
    let mut both = Vec::new();
    while let ([a, rest_a @ ..], [b, rest_b @ ..]) = (first, second) {
        if let Some(overlap) = a.meet(*b) {
            both.push(overlap);
        }
        if a.end < b.end { first = rest_a } else { second = rest_b }
    }
    both
}

/// Chooses a period of `length` within `window` and within one of the `openings`, as early or as late in that
/// opening as the window allows. Ties go to the earliest.
pub fn place(
    fit: FitRule,
    openings: &[Period],
    window: Period,
    length: Duration,
    recent: &RecentReservationLengths,
) -> Option<Period> {
    // With no latest end, only the earliest start makes sense.
    let fit = if window.end == WallTime::END { FitRule::FirstFit } else { fit };
    let candidates = openings.iter().flat_map(|&opening| {
        let slack = opening
            .meet(window)
            .and_then(|usable| Some((usable.start, usable.length().checked_sub(length)?)));
        let starts = slack.into_iter().flat_map(|(first, slack)| [first, first + slack]);
        starts.map(move |start| (opening, Period { start, end: start + length }))
    });
    let cost = |&(opening, placed): &(Period, Period)| {
        let (lead, trail) = (placed.start - opening.start, opening.end - placed.end);
        let left = || recent.weight(lead) + recent.weight(trail);
        let cost = match fit {
            FitRule::FirstFit => 0,
            FitRule::BestFit => opening.length().as_millis(),
            FitRule::MinLip => lead.as_millis(),
            // An endless fragment is no shorter for a later start.
            FitRule::MinTip | FitRule::Fsb if opening.end == WallTime::END => u128::MAX,
            FitRule::MinTip => trail.as_millis(),
            FitRule::Fsb => left(),
            FitRule::Fsw => recent.weight(opening.length()).saturating_sub(left()),
        };
        (cost, placed.start)
    };
    candidates.min_by_key(cost).map(|(_, placed)| placed)
}

#[cfg(test)]
mod tests;
