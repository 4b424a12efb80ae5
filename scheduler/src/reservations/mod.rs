//! Reservations: cores that are kept at one site or several, for one period, all or nothing and without the master.
//!
//! 1. The asker learns each site's openings, and picks a period that lies in all.
//! 2. It records its proposal, and asks each site to hold the cores.
//! 3. A site records its answer, and only then sends it. It keeps a hold until it is released or the period ends.
//! 4. The asker records that all have agreed, and only then tells its user. A refusal, a silence or a restart before
//!    that withdraws the proposal, and the asker then releases each site until that has confirmed it.

mod asker;
mod host;
mod reserved_jobs;
mod site_choice;

use std::time::Duration;

use common::cause::HoldRefusal;
use common::message::{Message, ReservationMessage};
use common::{JobNo, SiteId, limits};

use crate::outbox::When;
use crate::{Effect, Site};

pub(crate) use self::asker::OwnReservations;
pub use self::asker::{BadReservation, Reservation, ReservationPhase, ReservationRefusal};
pub use self::host::CoreHold;
pub(crate) use self::host::HoldCalendar;
pub use self::site_choice::{SiteChoiceError, choose_sites};

const MAX_CLOCK_SKEW: Duration = Duration::from_secs(limits::CLOCK_SKEW_SECONDS);
const DAY: Duration = Duration::from_secs(24 * 3_600);
const MAX_RESERVATION_LENGTH: Duration = DAY.saturating_mul(limits::RESERVED_DAYS as u32);
const RESERVATION_HORIZON: Duration = DAY.saturating_mul(limits::RESERVED_AHEAD_DAYS as u32);
/// How long a reservation that is over stays on record. This goes by the monotonic clock, so a jump of the wall
/// clock drops nothing.
const ENDED_RETENTION: Duration = Duration::from_secs(3_600);

impl Site {
    pub(crate) fn on_reservation_message(
        &mut self,
        from: SiteId,
        number: JobNo,
        message: ReservationMessage,
    ) {
        match message {
            ReservationMessage::Inquire { cores, now } => self.on_inquiry(from, number, cores, now),
            ReservationMessage::Hold { period, cores, user } => {
                self.on_hold(from, number, CoreHold { period, cores, user, void: None })
            }
            ReservationMessage::Release => self.release_hold(from, number, HoldRefusal::Released),
            ReservationMessage::Openings(openings) => self.on_openings(from, number, openings),
            ReservationMessage::Held(answer) => self.on_held(from, number, answer),
        }
    }

    /// Sends a message once it is durable. One to this site itself is handled at once, and shares a write with its
    /// answer.
    fn send_reservation_message(&mut self, to: SiteId, number: JobNo, message: ReservationMessage) {
        if to == self.me {
            self.on_reservation_message(to, number, message);
        } else if self.out.is_greeted(to) {
            self.out.emit(Effect::Send(to, Message::Reservation(number, message)), When::Durable);
        } else if self.is_peer(to) {
            self.ping_if_due(to);
        }
    }
}
