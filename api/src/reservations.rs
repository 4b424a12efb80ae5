//! Reservations, which keep cores for a period.

use common::SiteName;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::JobRef;

/// A request to reserve cores.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewReservation {
    /// How many cores to reserve at each of the sites.
    #[schema(minimum = 1)]
    pub cores: u32,
    #[schema(minimum = 1)]
    pub seconds: u64,
    /// The earliest start. By default, now.
    #[serde(default)]
    pub from: Option<Timestamp>,
    /// The latest end. Without one, the reservation starts as early as it can.
    #[serde(default)]
    pub by: Option<Timestamp>,
    /// The sites at which to reserve. By default, this site alone. At another site, that site's own running tasks
    /// end first, unless its owner lets them be suspended.
    #[serde(default)]
    pub sites: Vec<SiteName>,
}

/// The reservations that this site knows of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Reservations {
    /// The reservations that were asked for here, and those of other sites that hold cores here, sorted by their
    /// start.
    pub reservations: Vec<Reservation>,
}

/// Cores that are kept for one user, for a period.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Reservation {
    /// The reservation's id. Reservations and jobs take their numbers from the same sequence.
    pub id: JobRef,
    pub user: String,
    pub cores: u32,
    /// The sites at which cores are kept. For another site's reservation, only this site is listed.
    pub sites: Vec<SiteName>,
    pub start: Timestamp,
    pub end: Timestamp,
    pub state: ReservationState,
    /// Why the reservation was cancelled.
    pub reason: Option<String>,
    /// Names the kind of `reason` for programs, such as `cores-taken`.
    pub reason_code: Option<String>,
}

/// The state of a reservation.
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
