//! Tells tasks that wait for the disk from those that compute.

use common::{JobClass, ResourceUsage};

/// Says when a task counts as disk-bound. A site that has these rules runs a mix of the two classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskClassRules {
    /// The disk's rate, in bytes a second.
    pub rate: u64,
    /// A task is disk-bound if it uses more than this percentage of `rate`.
    pub share: u32,
}

impl DiskClassRules {
    /// Classifies a task. `usage` is the command's own, so the time for fetching its inputs is left out.
    pub fn class_of(self, usage: ResourceUsage) -> JobClass {
        let threshold = self.rate as f64 * f64::from(self.share) / 100.0 * usage.elapsed.as_secs_f64();
        if usage.disk_bytes as f64 > threshold { JobClass::Disk } else { JobClass::Cpu }
    }
}
