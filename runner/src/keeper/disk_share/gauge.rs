//! Estimates, between two measurements, how much guests hold of one disk's bytes or inodes.

use files::tree::usage::DiskAmount;
use rustix::fs::StatVfs;

/// One of the two things that a disk can run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unit {
    Bytes,
    Inodes,
}

impl Unit {
    pub const ALL: [Self; 2] = [Self::Bytes, Self::Inodes];

    pub fn of(self, amount: DiskAmount) -> u64 {
        match self {
            Self::Bytes => amount.bytes,
            Self::Inodes => amount.inodes,
        }
    }

    /// Growth by less than this is no reason to stop a guest.
    pub fn least_growth(self) -> u64 {
        self.of(DiskAmount { bytes: 1 << 20, inodes: 100 })
    }

    /// What a fast writer takes in a millisecond.
    pub fn per_millisecond(self) -> u64 {
        self.of(DiskAmount { bytes: 4 << 20, inodes: 200 })
    }
}

/// What a disk says of its bytes or its inodes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    pub used: u64,
    /// What an ordinary account can still take.
    pub free: u64,
}

impl Reading {
    /// Returns `None` if the file system does not count this unit.
    pub fn of(disk: &StatVfs, unit: Unit) -> Option<Self> {
        let (size, unused, free, scale) = match unit {
            Unit::Bytes => (disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_frsize),
            Unit::Inodes => (disk.f_files, disk.f_ffree, disk.f_favail, 1),
        };
        let used = size.saturating_sub(unused).saturating_mul(scale);
        (size > 0).then_some(Self { used, free: free.saturating_mul(scale) })
    }
}

/// What is known of guests' part in one unit of one disk.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Gauge {
    pub reading: Reading,
    /// What guests held at the last measurement, unless that is too old to trust.
    pub measured: Option<u64>,
    /// What they hold in deleted files, which no walk finds. The next measurement includes it.
    pub unlinked: u64,
    /// The sum of all falls in the free amount since the last measurement began.
    pub taken: u64,
    /// What has been promised to inputs that are being written.
    pub reserved: u64,
}

impl Gauge {
    pub fn update(&mut self, reading: Reading) {
        self.taken = self.taken.saturating_add(self.reading.free.saturating_sub(reading.free));
        self.reading = reading;
    }

    /// The most that guests can be holding.
    pub fn held(&self) -> u64 {
        let used = self.reading.used;
        self.measured.map_or(used, |measured| measured.saturating_add(self.taken).min(used))
    }

    /// The most that guests may hold.
    pub fn share(&self, percent: u8) -> u64 {
        percent_of(self.held().saturating_add(self.reading.free), percent)
    }

    /// How much more guests can certainly take.
    pub fn room(&self, percent: u8) -> u64 {
        self.share(percent).saturating_sub(self.held())
    }

    pub fn may_be_over(&self, percent: u8) -> bool {
        self.held() > self.share(percent)
    }

    /// By how much guests were over their share at the last measurement.
    pub fn excess(&self, percent: u8) -> u64 {
        let then = Self {
            taken: 0,
            reading: Reading { free: self.reading.free.saturating_add(self.taken), ..self.reading },
            ..*self
        };
        if self.measured.is_some() { then.held().saturating_sub(then.share(percent)) } else { 0 }
    }
}

pub(super) fn percent_of(amount: u64, percent: u8) -> u64 {
    (u128::from(amount) * u128::from(percent.min(100)) / 100) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gauge(used: u64, measured: Option<u64>) -> Gauge {
        Gauge { reading: Reading { used, free: 1000 - used }, measured, ..Gauge::default() }
    }

    #[test]
    fn a_disk_that_is_emptier_than_the_share_needs_no_measurement() {
        assert!(!gauge(500, None).may_be_over(50));
        assert!(gauge(501, None).may_be_over(50));
        assert_eq!(gauge(501, None).excess(50), 0);
        assert!(!gauge(1000, None).may_be_over(100));
    }

    #[test]
    fn the_share_is_of_what_would_be_free_without_guests() {
        let gauge = gauge(700, Some(100));
        assert_eq!((gauge.share(50), gauge.room(50), gauge.excess(50)), (200, 100, 0));
        assert_eq!((gauge.share(10), gauge.room(10), gauge.excess(10)), (40, 0, 60));
    }

    #[test]
    fn space_that_the_owner_frees_does_not_hide_what_was_taken_before() {
        let mut gauge = gauge(700, Some(100));
        gauge.update(Reading { used: 850, free: 150 });
        assert!(gauge.may_be_over(50));
        assert_eq!(gauge.excess(50), 0);
        gauge.update(Reading { used: 700, free: 300 });
        assert_eq!(gauge.held(), 250);
    }
}
