//! Cores that are kept for a period.

use common::SiteName;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::JobRef;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewReservation {
    /// At each of the sites.
    #[schema(minimum = 1)]
    pub cores: u32,
    #[schema(minimum = 1)]
    pub seconds: u64,
    /// The earliest start. By default, now.
    #[serde(default)]
    pub from: Option<Timestamp>,
    /// The latest end. Without one, it starts as early as it can.
    #[serde(default)]
    pub by: Option<Timestamp>,
    /// By default this site alone. At another, that site's own running tasks end first, unless its owner lets them be suspended.
    #[serde(default)]
    pub sites: Vec<SiteName>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Reservations {
    /// Those asked for here, and other sites' that hold cores here, by their start.
    pub reservations: Vec<Reservation>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Reservation {
    /// It takes a number from its site's jobs.
    pub id: JobRef,
    pub user: String,
    pub cores: u32,
    /// Of another site's reservation, only this site is known.
    pub sites: Vec<SiteName>,
    pub start: Timestamp,
    pub end: Timestamp,
    pub state: ReservationState,
    /// Why it was cancelled.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReservationState {
    /// Not every site has agreed yet.
    Proposed,
    Booked,
    Active,
    Ended,
    Cancelled,
}
