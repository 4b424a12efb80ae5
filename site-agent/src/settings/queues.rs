//! The `[queues.NAME]` tables of the config file.

use std::collections::BTreeMap;
use std::time::Duration;

use scheduler::sharing::{BadRules, GUESTS, QueueDiscipline, QueueRules, SharingRules};
use serde::Deserialize;

use super::values;

/// One `[queues.NAME]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QueueSettings {
    members: Vec<String>,
    #[serde(deserialize_with = "values::percentage")]
    quota: u32,
    #[serde(deserialize_with = "values::percentage")]
    limit: u32,
    shareable: bool,
    #[serde(deserialize_with = "values::discipline")]
    policy: QueueDiscipline,
}

impl Default for QueueSettings {
    fn default() -> Self {
        let QueueRules { members, quota, limit, shareable, policy } = QueueRules::default();
        Self { members, quota, limit, shareable, policy }
    }
}

/// Builds the scheduler's sharing rules. An error comes with the config key that caused it.
pub fn rules(
    queues: &BTreeMap<String, QueueSettings>,
    grace: Duration,
) -> Result<SharingRules, (String, BadRules)> {
    let convert = |(name, QueueSettings { members, quota, limit, shareable, policy })| {
        (name, QueueRules { members, quota, limit, shareable, policy })
    };
    SharingRules::new(queues.clone().into_iter().map(convert).collect(), grace).map_err(|error| {
        let key = match &error {
            BadRules::Limit(name) | BadRules::Name(name) | BadRules::NearGuests(name) => {
                format!("queues.{name}")
            }
            BadRules::Guests => format!("queues.{GUESTS}"),
            BadRules::OverFull(_) | BadRules::TooMany => "queues".into(),
        };
        (key, error)
    })
}
