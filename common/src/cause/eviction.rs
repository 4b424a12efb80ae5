//! Why a site ended a guest.

use serde::{Deserialize, Serialize};

/// Why a site ended another site's task, which had done nothing to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum EvictionCause {
    #[error("the site's owner ended it")]
    Owner,
    #[error("the site was drained of its guests")]
    Drained,
    /// The keeper finds this by itself, with no word from the agent.
    #[error("guests passed their share of the site's disk")]
    DiskShare,
    /// The command had succeeded.
    #[error("the site's owner deleted its results before they had come home")]
    Cleared,
}

impl EvictionCause {
    /// The name by which programs know this kind of cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Owner | Self::Cleared => "evicted-by-owner",
            Self::Drained => "evicted-by-drain",
            Self::DiskShare => "evicted-for-disk",
        }
    }
}
