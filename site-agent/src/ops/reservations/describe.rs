//! Reservations and their refusals, as users see them.

use std::time::SystemTime;

use api::{JobRef, Reservation, ReservationState};
use common::{JobNo, Period, SiteId, WallTime};
use scheduler::{CoreHold, ReservationPhase, ReservationRefusal, Site};

use crate::ops::describe::advice::WithAdvice;
use crate::ops::describe::reasons::refusal_code;
use crate::ops::describe::{job_ref, site_name, timestamp};

/// Describes a reservation that was made at this site. It is `None` until a period has been proposed.
pub fn describe_local(site: &Site, number: JobNo) -> Option<Reservation> {
    let row = site.reservation(number).filter(|row| !row.sites.is_empty())?;
    let (state, refusal) = match &row.state {
        ReservationPhase::Inquiring(_) => return None,
        ReservationPhase::Proposed => (ReservationState::Proposed, None),
        ReservationPhase::Confirmed => (state_of(row.period), None),
        ReservationPhase::Withdrawn(refusal) => (ReservationState::Cancelled, Some(refusal)),
    };
    let mut sites: Vec<_> = row.sites.iter().map(|&at| site_name(site, at)).collect();
    sites.sort();
    let (start, end) = (timestamp(row.period.start), timestamp(row.period.end));
    Some(Reservation {
        id: job_ref(site, number),
        user: row.user.name.clone(),
        cores: row.cores,
        sites,
        start,
        end,
        state,
        reason: refusal.map(|refusal| describe_refusal(site, refusal)),
        reason_code: refusal.map(|refusal| refusal_code(refusal).into()),
    })
}

/// Describes the part of another site's reservation that is held here.
pub fn describe_remote(site: &Site, (asker, number): (SiteId, JobNo), hold: &CoreHold) -> Reservation {
    Reservation {
        id: JobRef { site: Some(site_name(site, asker)), number, task: None },
        user: hold.user.clone(),
        cores: hold.cores,
        sites: vec![site_name(site, site.id())],
        start: timestamp(hold.period.start),
        end: timestamp(hold.period.end),
        state: state_of(hold.period),
        reason: None,
        reason_code: None,
    }
}

fn state_of(period: Period) -> ReservationState {
    match WallTime::from(SystemTime::now()) {
        now if now < period.start => ReservationState::Booked,
        now if now < period.end => ReservationState::Active,
        _ => ReservationState::Ended,
    }
}

pub fn describe_refusal(site: &Site, refusal: &ReservationRefusal) -> String {
    match refusal {
        ReservationRefusal::NoRoom(Some(start)) => {
            let (at, wait) = (
                timestamp(WallTime(start.0.div_ceil(1_000) * 1_000)),
                *start - WallTime::from(SystemTime::now()),
            );
            let wait = api::duration::show(wait.as_secs_f64());
            format!(
                "the cores are taken in that window. The earliest start that fits is in {wait}: \
                 try another --site, or move --by and ask again with --from {at}"
            )
        }
        ReservationRefusal::NoRoom(None) => {
            "the cores are taken for the whole year ahead: ask for fewer, or for less time".into()
        }
        ReservationRefusal::Unable(at, cause) => format!(
            "{} cannot take part, as {}: ask for fewer --cores, or at another --site",
            site_name(site, *at),
            cause.with_advice()
        ),
        ReservationRefusal::Unheld(at, cause) => {
            format!("{} does not hold its part, as {}", site_name(site, *at), cause.with_advice())
        }
        ReservationRefusal::Silent(at) => {
            format!("{} did not answer, or has left the grid: see `gridlb status`", site_name(site, *at))
        }
        ReservationRefusal::Interrupted => "the agent stopped before all sites had agreed: ask again".into(),
        ReservationRefusal::Cancelled => "it was cancelled".into(),
    }
}
