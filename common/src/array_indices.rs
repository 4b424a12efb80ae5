//! Sets of array indices, kept as ranges so that a million tasks cost as little as one.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::limits;

/// A set of array indices, written as in `1-100`, `1,2,5` or `1-7:2`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u32, u32)>", into = "Vec<(u32, u32)>")]
pub struct Indices {
    /// Maps each range's first index to its last, inclusive. The ranges neither overlap nor touch.
    ranges: BTreeMap<u32, u32>,
}

/// Why some text is not a list of array indices.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadIndices {
    #[error("{0:?} is not an index or a range: write it like 7, 1-100, 1,2,5 or 1-9:2")]
    Syntax(String),
    #[error("the range {0:?} runs backwards: put the smaller index first")]
    Backwards(String),
    #[error("the list has more than {} separate ranges: split it into several jobs", limits::ARRAY_RANGES)]
    TooRagged,
}

impl Indices {
    pub fn one(index: u32) -> Self {
        Self { ranges: [(index, index)].into() }
    }

    pub fn len(&self) -> u64 {
        self.ranges.iter().map(|(first, last)| u64::from(last - first) + 1).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn contains(&self, index: u32) -> bool {
        self.range_of(index).is_some()
    }

    /// The indices from `start` on, in order.
    pub fn iter_from(&self, start: u32) -> impl Iterator<Item = u32> + '_ {
        let from = self.range_of(start).map_or(start, |(first, _)| first);
        self.ranges.range(from..).flat_map(move |(&first, &last)| first.max(start)..=last)
    }

    pub fn insert(&mut self, index: u32) {
        self.insert_range(index, index);
    }

    fn range_of(&self, index: u32) -> Option<(u32, u32)> {
        let (&first, &last) = self.ranges.range(..=index).next_back()?;
        (index <= last).then_some((first, last))
    }

    fn insert_range(&mut self, mut first: u32, mut last: u32) {
        while let Some((&start, &end)) = self.ranges.range(..=last.saturating_add(1)).next_back()
            && end.saturating_add(1) >= first
        {
            self.ranges.remove(&start);
            (first, last) = (first.min(start), last.max(end));
        }
        self.ranges.insert(first, last);
    }
}

impl FromStr for Indices {
    type Err = BadIndices;

    fn from_str(text: &str) -> Result<Self, BadIndices> {
        let mut set = Self::default();
        let mut budget = limits::ARRAY_RANGES;
        for part in text.split(',') {
            let number = |text: &str| text.trim().parse::<u32>().map_err(|_| BadIndices::Syntax(part.into()));
            let (range, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, step) = (number(first)?, number(last)?, number(step)?);
            if first > last {
                return Err(BadIndices::Backwards(part.into()));
            }
            let ranges = match step {
                0 => return Err(BadIndices::Syntax(part.into())),
                1 => 1,
                _ => ((last - first) / step) as usize + 1,
            };
            budget = budget.checked_sub(ranges).ok_or(BadIndices::TooRagged)?;
            if step == 1 {
                set.insert_range(first, last);
            } else {
                for index in (first..=last).step_by(step as usize) {
                    set.insert(index);
                }
            }
        }
        Ok(set)
    }
}

impl fmt::Display for Indices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (first, last)) in self.ranges.iter().enumerate() {
            let comma = if position == 0 { "" } else { "," };
            if first == last { write!(f, "{comma}{first}")? } else { write!(f, "{comma}{first}-{last}")? }
        }
        Ok(())
    }
}

impl From<Vec<(u32, u32)>> for Indices {
    fn from(ranges: Vec<(u32, u32)>) -> Self {
        let mut set = Self::default();
        for (first, last) in ranges {
            set.insert_range(first, last.max(first));
        }
        set
    }
}

impl From<Indices> for Vec<(u32, u32)> {
    fn from(set: Indices) -> Self {
        set.ranges.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn lists_ranges_and_steps_merge() {
        let set: Indices = "5, 1-3,4,10-15:2".parse().unwrap();
        assert_eq!(set.to_string(), "1-5,10,12,14");
        assert_eq!("0-4294967295".parse::<Indices>().unwrap().len(), 1 << 32);
    }

    #[test]
    fn a_malformed_list_names_its_fault() {
        assert_eq!("9-1".parse::<Indices>(), Err(BadIndices::Backwards("9-1".into())));
        assert_eq!("1-4000000000:2".parse::<Indices>(), Err(BadIndices::TooRagged));
        for bad in ["", "1-", "a", "1,,2", "1-5:0", "-1"] {
            assert!(matches!(bad.parse::<Indices>(), Err(BadIndices::Syntax(_))), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn behaves_as_a_plain_set(indices in prop::collection::vec(0..40u32, 0..60), from in 0..40u32) {
            let mut set = Indices::default();
            for &index in &indices { set.insert(index); }
            let model = BTreeSet::from_iter(indices);
            prop_assert_eq!(set.contains(from), model.contains(&from));
            prop_assert_eq!(set.len(), model.len() as u64);
            prop_assert!(set.iter_from(from).eq(model.range(from..).copied()));
        }
    }
}
