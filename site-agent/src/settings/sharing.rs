//! The `[classes]` and `[reservations]` tables of the config file.

use scheduler::FitRule;
use scheduler::sharing::DiskClassRules;
use serde::Deserialize;

use super::values;

/// The `[classes]` table.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClassSettings {
    /// The disk's rate, in bytes a second.
    #[serde(deserialize_with = "values::size")]
    disk_rate: u64,
    #[serde(deserialize_with = "values::percentage")]
    disk_share: u32,
}

impl Default for ClassSettings {
    fn default() -> Self {
        Self { disk_rate: 200 << 20, disk_share: 10 }
    }
}

impl ClassSettings {
    pub fn disk(self) -> DiskClassRules {
        DiskClassRules { rate: self.disk_rate, share: self.disk_share }
    }
}

/// The `[reservations]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReservationSettings {
    #[serde(deserialize_with = "values::fit")]
    pub fit: FitRule,
    /// Who may reserve, besides the site's owner.
    pub users: Vec<String>,
    /// Whether other sites' reservations may suspend the tasks that were submitted here.
    pub others_may_suspend: bool,
}
