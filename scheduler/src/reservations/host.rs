//! The host's side of a reservation: it holds the cores. It alone decides what fits, so it is never overbooked.

use std::collections::BTreeMap;
use std::time::Duration;

use common::cause::HoldRefusal;
use common::message::ReservationMessage;
use common::{JobNo, Now, Period, SiteId, Time, WallTime, limits};
use policy::reservation_placement;
use serde::{Deserialize, Serialize};

use super::{ENDED_RETENTION, MAX_CLOCK_SKEW, MAX_RESERVATION_LENGTH, RESERVATION_HORIZON};
use crate::text::truncate_text;
use crate::{Row, RowKey, Site};

/// Other tasks are suspended this long before a hold begins, so that its cores are free on time.
const SUSPEND_LEAD_TIME: Duration = Duration::from_millis(200);
/// From this long before a hold begins, no task is claimed ahead.
const CLAIM_AHEAD_CUTOFF: Duration = Duration::from_secs(5);

/// One site's part in a reservation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoreHold {
    pub period: Period,
    pub cores: u32,
    pub user: String,
    /// Why nothing is held, if nothing is. That stays on record for the period, so that a repeat changes nothing.
    pub void: Option<HoldRefusal>,
}

/// The holds on this site's cores, by the site that asked and the reservation's number there.
#[derive(Default)]
pub(crate) struct HoldCalendar {
    /// Each hold, with the time at which it was first seen to be over.
    holds: BTreeMap<(SiteId, JobNo), (CoreHold, Option<Time>)>,
    in_force: BTreeMap<(SiteId, JobNo), u32>,
    is_near: bool,
    next_change: Option<Time>,
    version: u64,
}

impl HoldCalendar {
    /// The cores of each hold whose period has come.
    pub fn in_force(&self) -> &BTreeMap<(SiteId, JobNo), u32> {
        &self.in_force
    }

    /// Whether a hold is in force, or about to be.
    pub fn is_near(&self) -> bool {
        self.is_near
    }

    /// When either of those next changes, or one of this site's own reservations begins.
    pub fn next_change(&self) -> Option<Time> {
        self.next_change
    }

    /// Rises whenever the holds that are in force or near change.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn load(&mut self, asker: SiteId, number: JobNo, hold: CoreHold) {
        self.holds.insert((asker, number), (hold, None));
    }

    pub fn get(&self, id: (SiteId, JobNo)) -> Option<&CoreHold> {
        self.holds.get(&id).map(|(hold, _)| hold)
    }

    fn live(&self) -> impl Iterator<Item = ((SiteId, JobNo), &CoreHold)> {
        self.holds.iter().map(|(&id, (hold, _))| (id, hold)).filter(|(_, hold)| hold.void.is_none())
    }

    fn is_full_of(&self, asker: SiteId) -> bool {
        self.holds.range((asker, JobNo(0))..=(asker, JobNo(u64::MAX))).count() >= limits::RESERVATIONS
    }
}

impl Site {
    /// The holds that have not been released, by the site that asked and the reservation's number there.
    pub fn holds(&self) -> impl Iterator<Item = ((SiteId, JobNo), &CoreHold)> {
        self.calendar.live()
    }

    /// Works out which holds are in force or near, and when that next changes.
    pub(crate) fn read_calendar(&mut self) {
        let Now { time, wall } = self.now;
        let ahead = || self.holds().filter(|(_, hold)| wall < hold.period.end);
        let begun = ahead().filter(|(_, hold)| hold.period.start <= wall + SUSPEND_LEAD_TIME);
        let in_force: BTreeMap<_, _> = begun.map(|(id, hold)| (id, hold.cores)).collect();
        let is_near = ahead().any(|(_, hold)| hold.period.start <= wall + CLAIM_AHEAD_CUTOFF);
        let changes = ahead().flat_map(|(_, CoreHold { period, .. })| {
            [(period.start - wall).saturating_sub(SUSPEND_LEAD_TIME), period.end - wall]
        });
        let starts = self.reservations().map(|(_, row)| row.period.start - wall);
        let next = changes.chain(starts).filter(|span| !span.is_zero()).min();
        if (&in_force, is_near) != (&self.calendar.in_force, self.calendar.is_near) {
            self.calendar.version += 1;
        }
        self.calendar.in_force = in_force;
        self.calendar.is_near = is_near;
        self.calendar.next_change = next.map(|span| time + span);
    }

    pub(super) fn on_inquiry(&mut self, asker: SiteId, number: JobNo, cores: u32, theirs: WallTime) {
        let skew = (theirs - self.now.wall).max(self.now.wall - theirs);
        let openings = match skew > MAX_CLOCK_SKEW {
            true => {
                Err(HoldRefusal::ClockSkew { seconds: skew.as_secs(), allowed: MAX_CLOCK_SKEW.as_secs() })
            }
            false => self.openings_for(asker, cores),
        };
        self.send_reservation_message(asker, number, ReservationMessage::Openings(openings));
    }

    pub(super) fn on_hold(&mut self, asker: SiteId, number: JobNo, mut hold: CoreHold) {
        let CoreHold { period, cores, .. } = hold;
        match self.calendar.holds.get(&(asker, number)) {
            // The asker was restored from a copy, and has forgotten the first.
            Some((old, _)) if (old.period, old.cores) != (period, cores) => {
                return self.void_hold(asker, number, HoldRefusal::NumberInUse);
            }
            Some(_) => return self.answer_hold(asker, number),
            None => {}
        }
        // A repeat to a site that has lost the hold may come in the midst of it.
        let rest = Period { start: period.start.max(self.now.wall), ..period };
        let is_sound = cores > 0
            && period.length() <= MAX_RESERVATION_LENGTH
            && period.end <= self.now.wall + RESERVATION_HORIZON + MAX_CLOCK_SKEW;
        hold.void = match self.openings_for(asker, cores) {
            Ok(openings) if is_sound && lies_in(rest, &openings) => None,
            Ok(_) => Some(HoldRefusal::TimeTaken),
            Err(cause) => Some(cause),
        };
        hold.user = truncate_text(hold.user);
        self.record_hold(asker, number, hold);
    }

    pub(super) fn void_hold(&mut self, asker: SiteId, number: JobNo, why: HoldRefusal) {
        match self.calendar.holds.get(&(asker, number)).map(|(hold, _)| hold.clone()) {
            Some(hold @ CoreHold { void: None, .. }) => {
                self.record_hold(asker, number, CoreHold { void: Some(why), ..hold })
            }
            Some(_) => self.answer_hold(asker, number),
            None => {}
        }
    }

    /// Records that nothing is held. The asker will not repeat its request, so the record needs no period.
    pub(super) fn release_hold(&mut self, asker: SiteId, number: JobNo, why: HoldRefusal) {
        let released = CoreHold { period: Period::default(), cores: 0, user: String::new(), void: Some(why) };
        match self.calendar.holds.get(&(asker, number)) {
            Some((hold, _)) if *hold == released => self.answer_hold(asker, number),
            _ => self.record_hold(asker, number, released),
        }
    }

    /// Gives up the holds that no longer fit, as the site may have restarted with fewer cores.
    pub(super) fn void_excess_holds(&mut self) {
        let (all, now, mut kept) = (self.config.capacity.resources.cores, self.now.wall, Vec::new());
        let ahead = self.holds().filter(|(_, hold)| now < hold.period.end);
        for ((asker, number), period, cores) in
            ahead.map(|(id, hold)| (id, hold.period, hold.cores)).collect::<Vec<_>>()
        {
            let rest = Period { start: period.start.max(now), ..period };
            if cores <= all
                && lies_in(rest, &reservation_placement::openings(all, kept.iter().copied(), cores, now))
            {
                kept.push((period, cores));
            } else {
                self.void_hold(asker, number, HoldRefusal::CoresReduced);
            }
        }
    }

    pub(super) fn prune_holds(&mut self) {
        let Now { time, wall } = self.now;
        let strangers: Vec<_> = self
            .holds()
            .map(|(id, _)| id)
            .filter(|&(asker, _)| asker != self.me && !self.is_peer(asker))
            .collect();
        for (asker, number) in strangers {
            self.release_hold(asker, number, HoldRefusal::AskerLeft);
        }
        let is_stale = |_: &_, (hold, over): &mut (CoreHold, Option<Time>)| {
            *over = (wall >= hold.period.end).then(|| over.unwrap_or(time));
            over.is_some_and(|since| time - since > ENDED_RETENTION)
        };
        for ((asker, number), _) in self.calendar.holds.extract_if(.., is_stale) {
            self.out.delete(RowKey::Hold(asker, number));
        }
    }

    fn record_hold(&mut self, asker: SiteId, number: JobNo, hold: CoreHold) {
        // Past the limit, each request is refused until long after a repeat could come.
        if self.calendar.holds.contains_key(&(asker, number)) || !self.calendar.is_full_of(asker) {
            self.out.put(Row::Hold(asker, number, hold.clone()));
            self.calendar.load(asker, number, hold);
            self.read_calendar();
        }
        self.answer_hold(asker, number);
    }

    fn answer_hold(&mut self, asker: SiteId, number: JobNo) {
        let answer = match self.calendar.holds.get(&(asker, number)) {
            Some((hold, _)) => hold.void.clone().map_or(Ok(self.own.position.generation), Err),
            None => Err(HoldRefusal::TooManyReservations),
        };
        self.send_reservation_message(asker, number, ReservationMessage::Held(answer));
    }

    /// The periods in which `asker` could have these cores. All other sites together get no more than guests do.
    fn openings_for(&self, asker: SiteId, cores: u32) -> Result<Vec<Period>, HoldRefusal> {
        let all = self.open_capacity().resources.cores;
        let lent = self
            .config
            .capacity_for_guests()
            .largest()
            .cores
            .min((u64::from(all) * u64::from(self.config.accept_up_to) / 100) as u32);
        let most = if asker == self.me { all } else { lent };
        if !self.config.capacity.backend.can_suspend {
            return Err(HoldRefusal::IsCluster);
        } else if all < self.config.capacity.resources.cores {
            return Err(HoldRefusal::Draining);
        } else if cores > most {
            return Err(if most < all {
                HoldRefusal::LendsTooFewCores { most }
            } else {
                HoldRefusal::HasTooFewCores { most }
            });
        } else if self.calendar.is_full_of(asker) {
            return Err(HoldRefusal::TooManyReservations);
        }
        let since = WallTime(self.now.wall.0.saturating_sub(2 * MAX_CLOCK_SKEW.as_millis() as u64));
        let openings = |room, counts: &dyn Fn(SiteId) -> bool| {
            let held = self.holds().filter(|&((asker, _), _)| counts(asker));
            reservation_placement::openings(
                room,
                held.map(|(_, hold)| (hold.period, hold.cores)),
                cores,
                since,
            )
        };
        Ok(reservation_placement::common_openings(
            &openings(all, &|_| true),
            &openings(most, &|other| other != self.me),
        ))
    }
}

fn lies_in(period: Period, openings: &[Period]) -> bool {
    openings.iter().any(|opening| opening.meet(period) == Some(period))
}
