//! Tells one boot of the machine from another.

use uuid::Uuid;

/// The id that the kernel makes anew at each boot.
pub fn boot_id() -> Option<Uuid> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().parse().ok()
}
