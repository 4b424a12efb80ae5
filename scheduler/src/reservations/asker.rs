//! The asker's side of a reservation: it finds a period that suits every site, and has them all agree to it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use common::cause::HoldRefusal;
use common::message::ReservationMessage;
use common::{JobNo, Now, Period, SiteId, Time, User, WallTime, limits};
use policy::reservation_placement;
use policy::reservation_placement::{FitRule, RecentReservationLengths};
use serde::{Deserialize, Serialize};

use super::{ENDED_RETENTION, MAX_CLOCK_SKEW, MAX_RESERVATION_LENGTH, RESERVATION_HORIZON};
use crate::{Row, RowKey, Site};

/// How long all sites together have to agree.
const AGREEMENT_TIMEOUT: Duration = Duration::from_secs(15);

/// A reservation, as the site that asked for it stores it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    pub user: User,
    /// The cores that are held at each of the sites.
    pub cores: u32,
    pub sites: BTreeSet<SiteId>,
    /// The reserved period. Until one is proposed, this is the window in which it must lie.
    pub period: Period,
    pub state: ReservationPhase,
}

/// How far the sites have come in agreeing to a reservation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReservationPhase {
    /// The sites are being asked for openings of this length. This is not stored, as nothing is held yet.
    Inquiring(Duration),
    Proposed,
    Confirmed,
    Withdrawn(ReservationRefusal),
}

/// Why a reservation was withdrawn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReservationRefusal {
    /// No period suits every site. This is the earliest start that would, if there is one.
    NoRoom(Option<WallTime>),
    /// This site cannot take part, for this reason.
    Unable(SiteId, HoldRefusal),
    /// This site did not hold the cores that it had offered, or no longer does.
    Unheld(SiteId, HoldRefusal),
    Silent(SiteId),
    /// The agent stopped before all had agreed.
    Interrupted,
    Cancelled,
}

/// What is wrong with a request for a reservation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadReservation {
    #[error("a reservation holds at least 1 core, at 1 to {} sites", limits::RESERVED_SITES)]
    Size,
    #[error("a reservation lasts from a second to {} days", limits::RESERVED_DAYS)]
    Length,
    #[error("that window lies in the past")]
    Past,
    #[error("the window is shorter than the reservation")]
    Narrow,
    #[error("a reservation ends within {} days", limits::RESERVED_AHEAD_DAYS)]
    Distant,
    #[error("this site has {} reservations on record", limits::RESERVATIONS)]
    TooMany,
}

/// The reservations that were asked for at this site.
#[derive(Default)]
pub(crate) struct OwnReservations {
    pub(super) all: BTreeMap<JobNo, ReservationAgreement>,
    recent: RecentReservationLengths,
    /// For each job and site that has refused it, until when it is not offered there, and how long that pause is.
    pub(super) refusal_pauses: BTreeMap<(JobNo, SiteId), (Time, Duration)>,
}

/// A reservation, with what its sites have answered so far.
pub(super) struct ReservationAgreement {
    pub row: Reservation,
    /// The sites that have yet to answer what the state asks of them.
    pending: BTreeSet<SiteId>,
    /// The openings that all answers so far have in common.
    openings: Vec<Period>,
    /// The store generation of each site that holds it, for offers to quote.
    pub generations: BTreeMap<SiteId, u64>,
    /// When it was asked for, or last seen not to be over.
    since: Time,
}

impl ReservationAgreement {
    fn new(now: Time, row: Reservation) -> Self {
        let openings = vec![Period { start: WallTime(0), end: WallTime::END }];
        Self { pending: row.sites.clone(), row, openings, generations: BTreeMap::new(), since: now }
    }
}

impl OwnReservations {
    /// Gives a site no tasks until it has confirmed its holds again, since its store may not be the one that
    /// agreed.
    pub fn require_reconfirmation(&mut self, site: SiteId) {
        for agreement in self.all.values_mut() {
            agreement.generations.remove(&site);
        }
    }

    /// The sites that owe an answer, or whose cores are about to be used.
    pub fn partners(&self, me: SiteId, now: WallTime) -> impl Iterator<Item = SiteId> + '_ {
        let open = self.all.values().filter(move |agreement| now < agreement.row.period.end);
        let is_near = move |row: &Reservation| {
            row.state == ReservationPhase::Confirmed && row.period.start <= now + MAX_CLOCK_SKEW
        };
        open.flat_map(
            move |agreement| if is_near(&agreement.row) { &agreement.row.sites } else { &agreement.pending },
        )
        .copied()
        .filter(move |&site| site != me)
    }
}

impl Site {
    /// Asks for a reservation. Tell the user the outcome once it is [known](Self::reservation) and the
    /// [barrier](Self::barrier) is durable.
    pub fn reserve(
        &mut self,
        now: Now,
        user: User,
        (cores, sites): (u32, BTreeSet<SiteId>),
        (window, length): (Period, Duration),
    ) -> Result<JobNo, BadReservation> {
        // A start of "now" has passed by the time that it arrives.
        let start = if window.start + MAX_CLOCK_SKEW < now.wall { now.wall } else { window.start };
        let faults = [
            (cores == 0 || !(1..=limits::RESERVED_SITES).contains(&sites.len()), BadReservation::Size),
            (!(Duration::from_secs(1)..=MAX_RESERVATION_LENGTH).contains(&length), BadReservation::Length),
            (
                window.end <= now.wall || window.end == WallTime::END && window.start + length <= now.wall,
                BadReservation::Past,
            ),
            (start + length > window.end, BadReservation::Narrow),
            (start + length > now.wall + RESERVATION_HORIZON, BadReservation::Distant),
            (self.reservations.all.len() >= limits::RESERVATIONS, BadReservation::TooMany),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|&(is_so, _)| is_so) {
            return Err(fault);
        }
        self.advance(now);
        let number = self.own.position.next_job;
        self.own.position.next_job.0 += 1;
        self.out.touch();
        self.reservations.recent.note(length);
        let row = Reservation {
            user,
            cores,
            sites,
            period: Period { start, ..window },
            state: ReservationPhase::Inquiring(length),
        };
        self.reservations.all.insert(number, ReservationAgreement::new(now.time, row));
        self.ask_all(number);
        self.settle();
        Ok(number)
    }

    pub fn reservation(&self, number: JobNo) -> Option<&Reservation> {
        self.reservations.all.get(&number).map(|agreement| &agreement.row)
    }

    pub fn reservations(&self) -> impl Iterator<Item = (JobNo, &Reservation)> {
        self.reservations.all.iter().map(|(&number, agreement)| (number, &agreement.row))
    }

    /// Cancels a reservation that was asked for here. For another site's, it gives up this site's part, and so all
    /// of it.
    pub fn cancel_reservation(&mut self, now: Now, asker: SiteId, number: JobNo) {
        self.advance(now);
        if asker == self.me {
            self.withdraw(number, ReservationRefusal::Cancelled);
        } else {
            self.void_hold(asker, number, HoldRefusal::CancelledByOwner);
        }
        self.settle();
    }

    pub(crate) fn load_reservation(&mut self, number: JobNo, row: Reservation) {
        if row.state == ReservationPhase::Confirmed && self.now.wall < row.period.end {
            self.job_table.open_reservation(number);
        }
        self.reservations.all.insert(number, ReservationAgreement::new(self.now.time, row));
    }

    /// Takes up the stored reservations after a restart. Proposals are withdrawn, as nobody waits for their outcome
    /// any more.
    pub(crate) fn resume_reservations(&mut self) {
        for number in self.numbers(|row| row.state == ReservationPhase::Proposed) {
            self.withdraw(number, ReservationRefusal::Interrupted);
        }
        self.void_excess_holds();
        self.repeat_reservations(self.me);
        self.read_calendar();
    }

    /// Repeats each open request to a site. That includes holds, since the site may have lost one, or its owner
    /// cancelled it.
    pub(crate) fn repeat_reservations(&mut self, site: SiteId) {
        for number in self.numbers(|row| row.sites.contains(&site) && self.now.wall < row.period.end) {
            self.ask(site, number);
        }
    }

    /// Withdraws the reservations whose sites are silent or gone, and forgets those that have long been over.
    pub(crate) fn review_reservations(&mut self) {
        let Now { time, wall } = self.now;
        for number in self.numbers(|_| true) {
            let Some(agreement) = self.reservations.all.get(&number) else { continue };
            let gone =
                agreement.row.sites.iter().copied().find(|&site| site != self.me && !self.is_peer(site));
            let is_overdue = time - agreement.since > AGREEMENT_TIMEOUT;
            let silent = if is_overdue { agreement.pending.first().copied() } else { None };
            let has_ended = wall >= agreement.row.period.end;
            let is_over = match (&agreement.row.state, gone, silent) {
                (ReservationPhase::Withdrawn(_), ..) => {
                    has_ended || agreement.pending.iter().all(|&site| !self.is_peer(site))
                }
                (ReservationPhase::Confirmed, ..) if has_ended => true,
                (_, Some(site), _)
                | (ReservationPhase::Inquiring(_) | ReservationPhase::Proposed, _, Some(site)) => {
                    self.withdraw(number, ReservationRefusal::Silent(site));
                    continue;
                }
                (ReservationPhase::Confirmed, ..) => false,
                _ => continue,
            };
            if !is_over {
                self.reservations.all.entry(number).and_modify(|agreement| agreement.since = time);
            } else if time - agreement.since > ENDED_RETENTION {
                self.reservations.all.remove(&number);
                self.out.delete(RowKey::Reservation(number));
            }
            if has_ended {
                self.job_table.close_reservation(number);
            }
        }
        self.prune_holds();
        self.review_reserved_jobs();
    }

    pub(super) fn on_openings(
        &mut self,
        from: SiteId,
        number: JobNo,
        openings: Result<Vec<Period>, HoldRefusal>,
    ) {
        let OwnReservations { all, recent, .. } = &mut self.reservations;
        let Some(agreement) = all.get_mut(&number).filter(|agreement| agreement.pending.contains(&from))
        else {
            return;
        };
        let ReservationPhase::Inquiring(length) = agreement.row.state else { return };
        match openings {
            Ok(openings) => {
                agreement.openings = reservation_placement::common_openings(&agreement.openings, &openings)
            }
            Err(cause) => {
                return self.withdraw(number, ReservationRefusal::Unable(from, cause));
            }
        }
        agreement.pending.remove(&from);
        if !agreement.pending.is_empty() {
            return;
        }
        let (window, last) = (agreement.row.period, self.now.wall + RESERVATION_HORIZON);
        let place = |fit, window| {
            reservation_placement::place(fit, &agreement.openings, window, length, recent)
                .filter(|period| period.end <= last)
        };
        let bounded =
            if window.end == WallTime::END { window } else { Period { end: window.end.min(last), ..window } };
        match place(self.config.fit, bounded) {
            Some(period) => {
                agreement.row.period = period;
                self.enter_state(number, ReservationPhase::Proposed);
                self.ask_all(number);
            }
            None => {
                let earliest = place(FitRule::FirstFit, Period { end: WallTime::END, ..window });
                self.withdraw(number, ReservationRefusal::NoRoom(earliest.map(|period| period.start)));
            }
        }
    }

    pub(super) fn on_held(&mut self, from: SiteId, number: JobNo, answer: Result<u64, HoldRefusal>) {
        let Some(agreement) =
            self.reservations.all.get_mut(&number).filter(|agreement| agreement.row.sites.contains(&from))
        else {
            return;
        };
        match (&agreement.row.state, answer) {
            (ReservationPhase::Inquiring(_), _) | (ReservationPhase::Withdrawn(_), Ok(_)) => {}
            (ReservationPhase::Withdrawn(_), Err(_)) => {
                agreement.pending.remove(&from);
            }
            (_, Err(cause)) => self.withdraw(number, ReservationRefusal::Unheld(from, cause)),
            (state, Ok(generation)) => {
                agreement.generations.insert(from, generation);
                agreement.pending.remove(&from);
                if agreement.pending.is_empty() && *state == ReservationPhase::Proposed {
                    self.enter_state(number, ReservationPhase::Confirmed);
                    self.job_table.open_reservation(number);
                    self.read_calendar();
                }
            }
        }
    }

    fn withdraw(&mut self, number: JobNo, why: ReservationRefusal) {
        let Some(agreement) = self.reservations.all.get_mut(&number) else { return };
        match agreement.row.state {
            ReservationPhase::Withdrawn(_) => {}
            // Nothing is held, so it need only stay until its user has been told.
            ReservationPhase::Inquiring(_) => {
                agreement.row.state = ReservationPhase::Withdrawn(why);
                agreement.row.sites.clear();
                agreement.pending.clear();
            }
            ReservationPhase::Proposed | ReservationPhase::Confirmed => {
                self.enter_state(number, ReservationPhase::Withdrawn(why));
                self.job_table.close_reservation(number);
                self.ask_all(number);
            }
        }
    }

    /// Drops a reservation that was refused before anything was held.
    pub fn forget_refusal(&mut self, number: JobNo) {
        if self.reservation(number).is_some_and(|row| row.sites.is_empty()) {
            self.reservations.all.remove(&number);
        }
    }

    fn enter_state(&mut self, number: JobNo, state: ReservationPhase) {
        let Some(agreement) = self.reservations.all.get_mut(&number) else { return };
        if state != ReservationPhase::Confirmed {
            agreement.pending.clone_from(&agreement.row.sites);
        }
        agreement.row.state = state;
        agreement.openings = Vec::new();
        self.out.put(Row::Reservation(number, agreement.row.clone()));
        self.out.mark_urgent();
    }

    fn ask_all(&mut self, number: JobNo) {
        let sites = self.reservation(number).map(|row| row.sites.clone()).unwrap_or_default();
        for site in sites {
            self.ask(site, number);
        }
    }

    fn ask(&mut self, site: SiteId, number: JobNo) {
        let Some(&Reservation { cores, period, ref user, ref state, ref sites }) = self.reservation(number)
        else {
            return;
        };
        let message = match state {
            _ if !sites.contains(&site) => return,
            ReservationPhase::Inquiring(_) => ReservationMessage::Inquire { cores, now: self.now.wall },
            ReservationPhase::Proposed | ReservationPhase::Confirmed => {
                ReservationMessage::Hold { period, cores, user: user.name.clone() }
            }
            ReservationPhase::Withdrawn(_) => ReservationMessage::Release,
        };
        self.send_reservation_message(site, number, message);
    }

    fn numbers(&self, chosen: impl Fn(&Reservation) -> bool) -> Vec<JobNo> {
        self.reservations().filter(|(_, row)| chosen(row)).map(|(number, _)| number).collect()
    }
}
