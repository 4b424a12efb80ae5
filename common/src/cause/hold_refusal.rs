//! Why a site holds no cores for a reservation.

use serde::{Deserialize, Serialize};

use super::CauseText;

/// Why a site cannot hold its part of a reservation, or no longer does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(remote = "Self")]
pub enum HoldRefusal {
    #[error("its clock is {seconds} s from this site's, where {allowed} are allowed")]
    ClockSkew { seconds: u64, allowed: u64 },
    #[error("it is a cluster, where only Slurm's admins can reserve")]
    IsCluster,
    #[error("it is draining")]
    Draining,
    #[error("it has only {most} cores")]
    HasTooFewCores { most: u32 },
    #[error("it lends only {most} cores")]
    LendsTooFewCores { most: u32 },
    #[error("it now has fewer cores")]
    CoresReduced,
    #[error("it has too many reservations on record")]
    TooManyReservations,
    #[error("another reservation took the time first")]
    TimeTaken,
    /// The asker was restored from a copy, and has given two reservations one number.
    #[error("its number was in use")]
    NumberInUse,
    #[error("its owner cancelled it")]
    CancelledByOwner,
    #[error("it was released")]
    Released,
    #[error("its site has left the grid")]
    AskerLeft,
    /// Release 0.1.0 recorded this sentence.
    #[error("{0}")]
    Text(CauseText),
}

impl HoldRefusal {
    /// The name by which programs know this kind of cause.
    pub fn code(&self) -> &'static str {
        match self {
            Self::ClockSkew { .. } => "clock-skew",
            Self::IsCluster => "site-is-cluster",
            Self::Draining => "site-draining",
            Self::HasTooFewCores { .. } | Self::LendsTooFewCores { .. } | Self::CoresReduced => {
                "too-few-cores"
            }
            Self::TooManyReservations => "too-many-reservations",
            Self::TimeTaken => "cores-taken",
            Self::NumberInUse => "number-in-use",
            Self::CancelledByOwner => "cancelled-by-host",
            Self::Released => "released",
            Self::AskerLeft => "site-left",
            Self::Text(_) => super::TEXT_CODE,
        }
    }
}
