//! Tells a guest that is filling a disk from one that only holds what it wrote earlier.

/// The history of what one guest holds of one disk's bytes or inodes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Growth {
    /// What it held at the last measurement.
    pub last: u64,
    /// What it held when guests passed their share, for as long as they stay over it.
    baseline: Option<u64>,
}

impl Growth {
    pub fn starting_at(held: u64) -> Self {
        Self { last: held, baseline: None }
    }

    /// Takes in a measurement, of which `recent` is in files that have just changed. Returns how much the guest has
    /// grown while guests were over their share.
    pub fn update(&mut self, held: u64, recent: u64, is_over: bool) -> u64 {
        // The last measurement may be hours old, and the owner may have filled the disk since.
        let before = self.last.max(held.saturating_sub(recent));
        self.baseline = is_over.then(|| self.baseline.unwrap_or(before).min(held));
        self.last = held;
        self.baseline.map_or(0, |baseline| held - baseline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_files_are_no_growth_even_if_they_were_never_measured() {
        assert_eq!(Growth::default().update(900, 4, true), 4);
    }

    #[test]
    fn a_file_that_is_rewritten_in_place_is_no_growth() {
        assert_eq!(Growth::starting_at(900).update(900, 900, true), 0);
    }

    #[test]
    fn slow_growth_adds_up_only_while_guests_are_over_their_share() {
        let mut growth = Growth::starting_at(100);
        assert_eq!([101, 102, 103].map(|held| growth.update(held, 1, true)), [1, 2, 3]);
        assert_eq!(growth.update(104, 1, false), 0);
        assert_eq!(growth.update(105, 1, true), 1);
    }
}
