//! Telling tasks that wait for the disk from those that compute.

use common::{JobClass, Usage};

/// A site with this mixes the two classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskClassRules {
    /// Bytes a second.
    pub rate: u64,
    /// The percentage of that from which a task counts as disk-bound.
    pub share: u32,
}

impl DiskClassRules {
    /// The usage is the command's own, so the time for fetching its inputs is left out.
    pub fn class_of(self, usage: Usage) -> JobClass {
        let threshold = self.rate as f64 * f64::from(self.share) / 100.0 * usage.elapsed.as_secs_f64();
        if usage.disk_bytes as f64 > threshold { JobClass::Disk } else { JobClass::Cpu }
    }
}
