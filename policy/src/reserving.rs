//! Where in a site's calendar a reservation goes. Placing one cuts a free period into a leading and a trailing fragment.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use common::{Period, Wall};
use serde::{Deserialize, Serialize};

/// Requests whose lengths are remembered.
const RECENT: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fit {
    /// The earliest start.
    #[default]
    FirstFit,
    /// The tightest free period.
    BestFit,
    /// The least leading fragment.
    MinLip,
    /// The least trailing fragment.
    MinTip,
    /// Leaves the least weight of fragments behind.
    Fsb,
    /// Destroys the least weight.
    Fsw,
}

impl Fit {
    pub const ALL: [Self; 6] =
        [Self::FirstFit, Self::BestFit, Self::MinLip, Self::MinTip, Self::Fsb, Self::Fsw];
}

impl std::fmt::Display for Fit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// The lengths of the latest requests, by which fragments are weighed.
#[derive(Clone, Debug, Default)]
pub struct Recent(VecDeque<Duration>);

impl Recent {
    pub fn note(&mut self, length: Duration) {
        self.0.truncate(RECENT - 1);
        self.0.push_front(length);
    }

    /// Its length in milliseconds, times the share of requests that it could still admit.
    fn weight(&self, fragment: Duration) -> u128 {
        let admitted = self.0.iter().filter(|&&length| length <= fragment).count();
        fragment.as_millis() * admitted as u128 / self.0.len().max(1) as u128
    }
}

/// The longest periods from `now` on, in order, in which `cores` of `all` are free of `holds`. The last has no end.
pub fn openings(all: u32, holds: impl Iterator<Item = (Period, u32)>, cores: u32, now: Wall) -> Vec<Period> {
    let mut steps = BTreeMap::from([(now, 0i64)]);
    for (Period { start, end }, held) in holds.filter(|(period, _)| period.end > now) {
        *steps.entry(start.max(now)).or_default() += i64::from(held);
        *steps.entry(end).or_default() -= i64::from(held);
    }
    let (mut found, mut held, mut since) = (Vec::new(), 0, None);
    for (at, step) in steps {
        held += step;
        if held + i64::from(cores) <= i64::from(all) {
            since.get_or_insert(at);
        } else {
            found.extend(since.take().map(|start| Period { start, end: at }));
        }
    }
    found.extend(since.map(|start| Period { start, end: Wall::END }));
    found
}

/// The periods that lie in both lists, each of which is in order.
pub fn common_openings(mut first: &[Period], mut second: &[Period]) -> Vec<Period> {
    let mut both = Vec::new();
    while let ([a, rest_a @ ..], [b, rest_b @ ..]) = (first, second) {
        both.extend(a.meet(*b));
        if a.end < b.end { first = rest_a } else { second = rest_b }
    }
    both
}

/// A period of `length` within `window` and one of the `openings`. Ties go to the earliest.
pub fn place(
    fit: Fit,
    openings: &[Period],
    window: Period,
    length: Duration,
    recent: &Recent,
) -> Option<Period> {
    // With no latest end, only the earliest start makes sense.
    let fit = if window.end == Wall::END { Fit::FirstFit } else { fit };
    let candidates = openings.iter().flat_map(|&opening| {
        let slack = opening
            .meet(window)
            .and_then(|usable| Some((usable.start, usable.length().checked_sub(length)?)));
        let starts = slack.into_iter().flat_map(|(first, slack)| [first, first + slack]);
        starts.map(move |start| (opening, Period { start, end: start + length }))
    });
    let cost = |&(opening, placed): &(Period, Period)| {
        let (lead, trail) = (placed.start - opening.start, opening.end - placed.end);
        let left = recent.weight(lead) + recent.weight(trail);
        let cost = match fit {
            Fit::FirstFit => 0,
            Fit::BestFit => opening.length().as_millis(),
            Fit::MinLip => lead.as_millis(),
            // An endless fragment is no shorter for a later start.
            Fit::MinTip | Fit::Fsb if opening.end == Wall::END => u128::MAX,
            Fit::MinTip => trail.as_millis(),
            Fit::Fsb => left,
            Fit::Fsw => recent.weight(opening.length()).saturating_sub(left),
        };
        (cost, placed.start)
    };
    candidates.min_by_key(cost).map(|(_, placed)| placed)
}
