//! Making, listing and cancelling reservations.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use api::{JobRef, NewReservation, ProblemKind, Reservation, ReservationState, Reservations};
use axum::Json;
use axum::extract::{Path, State};
use common::{JobNo, Period, SiteId, User, WallTime};
use scheduler::{CoreHold, ReservationPhase, ReservationRefusal, Site};

use super::ServerState;
use super::body::JsonBody;
use super::caller::Caller;
use super::describe::{job_ref, name, timestamp};
use super::jobs::JobIdParam;
use super::reply::{JsonReply, RequestError, invalid};
use super::sites::find_site;
use crate::agent::Agent;

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// Tries when another reservation takes the chosen time first.
const MAX_TRIES: usize = 5;

/// Reserve cores
///
/// The answer comes once every site has its part on disk. A refusal leaves nothing held, and names the earliest start that would fit.
#[utoipa::path(post, path = "/reservations", request_body = NewReservation, responses((status = OK, body = Reservation)))]
pub async fn reserve(
    State(server): ServerState,
    caller: Caller,
    JsonBody(request): JsonBody<NewReservation>,
) -> JsonReply<Reservation> {
    let (agent, user) = (&server.agent, server.agent.trust.user(caller.uid).await);
    if !caller.is_owner && !agent.settings.reservations.users.contains(&user.name) {
        let message = "a reservation suspends others' jobs: ask the site's owner to add you to `users` under [reservations]";
        return Err(ProblemKind::Forbidden.because(message).into());
    }
    let sites = agent.view(|site| chosen_sites(site, &request))?;
    negotiate(agent, &user, &request, sites).await?.map(Json).map_err(|refusal| {
        ProblemKind::Conflict
            .because(format!("nothing is reserved: {}", agent.view(|site| describe_refusal(site, &refusal))))
            .into()
    })
}

/// List reservations
#[utoipa::path(get, path = "/reservations", responses((status = OK, body = Reservations)))]
pub async fn list_reservations(State(server): ServerState, _: Caller) -> JsonReply<Reservations> {
    let mut reservations: Vec<_> = server.agent.view(|site| {
        let local = site.reservations().filter_map(|(number, _)| describe_local(site, number));
        local
            .chain(
                site.holds()
                    .filter(|((asker, _), _)| *asker != site.id())
                    .map(|(id, hold)| describe_remote(site, id, hold)),
            )
            .collect()
    });
    reservations.sort_by_key(|reservation| reservation.start);
    Ok(Json(Reservations { reservations }))
}

/// Cancel a reservation, at all of its sites
///
/// A site's owner can also cancel another site's that holds cores here.
#[utoipa::path(delete, path = "/reservations/{id}", params(("id" = JobRef, Path)), responses((status = OK, body = Reservation)))]
pub async fn cancel_reservation(
    State(server): ServerState,
    caller: Caller,
    id: JobIdParam,
) -> JsonReply<Reservation> {
    let (agent, Path(id)) = (&server.agent, id?);
    let cancelled = agent.change(|site, now| {
        let asker = id.site.as_ref().map_or(Some(site.id()), |name| site.roster().find(name));
        let hold = site
            .holds()
            .find(|&((from, number), _)| from != site.id() && (Some(from), number) == (asker, id.number));
        let (asker, shown) = match hold {
            Some((key, hold)) => {
                caller.require_owner().map(|()| (key.0, describe_remote(site, key, hold)))?
            }
            None => (site.id(), find(site, caller, &id)?),
        };
        site.cancel_reservation(now, asker, id.number);
        Ok::<_, RequestError>(Reservation { state: ReservationState::Cancelled, ..shown })
    })?;
    agent.durable().await?;
    Ok(Json(cancelled))
}

/// One that was asked for here, if it is the caller's.
pub fn find(site: &Site, caller: Caller, id: &JobRef) -> Result<Reservation, RequestError> {
    let is_here = id.task.is_none() && id.site.as_ref().is_none_or(|given| *given == name(site, site.id()));
    let Some((row, shown)) =
        site.reservation(id.number).zip(describe_local(site, id.number)).filter(|_| is_here)
    else {
        let message = format!(
            "no reservation {id} was made at this site: use it where it was made, or see `gridlb reserve list`"
        );
        return Err(ProblemKind::NotFound.because(message).into());
    };
    if caller.is_owner || row.user.uid == caller.uid {
        Ok(shown)
    } else {
        Err(ProblemKind::Forbidden
            .because(format!("{id} is another user's reservation: make your own"))
            .into())
    }
}

/// Another site's cores are held only if the request names it.
fn chosen_sites(site: &Site, request: &NewReservation) -> Result<BTreeSet<SiteId>, RequestError> {
    if request.sites.is_empty() {
        return Ok([site.id()].into());
    }
    let named: BTreeSet<_> =
        request.sites.iter().map(|name| find_site(site, name)).collect::<Result<_, _>>()?;
    if let Some(down) = site.members().find(|view| !view.up && named.contains(&view.site)) {
        let message =
            format!("nothing is reserved: {} is out of reach: try again once it is back", down.member.name);
        return Err(ProblemKind::Conflict.because(message).into());
    }
    Ok(named)
}

async fn negotiate(
    agent: &Arc<Agent>,
    user: &User,
    request: &NewReservation,
    sites: BTreeSet<SiteId>,
) -> Result<Result<Reservation, ReservationRefusal>, RequestError> {
    let wall = |moment: jiff::Timestamp| WallTime(moment.as_millisecond().max(0) as u64);
    let mut tries = 0;
    loop {
        let number = agent.change(|site, now| {
            let period = Period {
                start: request.from.map_or(now.wall, wall),
                end: request.by.map_or(WallTime::END, wall),
            };
            site.reserve(
                now,
                user.clone(),
                (request.cores, sites.clone()),
                (period, Duration::from_secs(request.seconds)),
            )
        });
        let number = number.map_err(invalid)?;
        let outcome = loop {
            match agent.view(|site| {
                (site.reservation(number).map(|row| row.state.clone()), describe_local(site, number))
            }) {
                (Some(ReservationPhase::Confirmed), Some(made)) => break Ok(made),
                (Some(ReservationPhase::Withdrawn(refusal)), _) => break Err(refusal),
                (None, _) => break Err(ReservationRefusal::Interrupted),
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        };
        if let Err(full) = agent.durable().await {
            agent.change(|site, now| site.cancel_reservation(now, agent.id, number));
            return Err(full.into());
        }
        agent.change(|site, _| site.forget_refusal(number));
        tries += 1;
        if tries == MAX_TRIES || !matches!(outcome, Err(ReservationRefusal::Unheld(..))) {
            return Ok(outcome);
        }
    }
}

/// `None` until a period has been proposed.
fn describe_local(site: &Site, number: JobNo) -> Option<Reservation> {
    let row = site.reservation(number).filter(|row| !row.sites.is_empty())?;
    let (state, reason) = match &row.state {
        ReservationPhase::Inquiring(_) => return None,
        ReservationPhase::Proposed => (ReservationState::Proposed, None),
        ReservationPhase::Confirmed => (state_of(row.period), None),
        ReservationPhase::Withdrawn(refusal) => {
            (ReservationState::Cancelled, Some(describe_refusal(site, refusal)))
        }
    };
    let mut sites: Vec<_> = row.sites.iter().map(|&at| name(site, at)).collect();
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
        reason,
    })
}

fn describe_remote(site: &Site, (asker, number): (SiteId, JobNo), hold: &CoreHold) -> Reservation {
    Reservation {
        id: JobRef { site: Some(name(site, asker)), number, task: None },
        user: hold.user.clone(),
        cores: hold.cores,
        sites: vec![name(site, site.id())],
        start: timestamp(hold.period.start),
        end: timestamp(hold.period.end),
        state: state_of(hold.period),
        reason: None,
    }
}

fn state_of(period: Period) -> ReservationState {
    match WallTime::from(SystemTime::now()) {
        now if now < period.start => ReservationState::Booked,
        now if now < period.end => ReservationState::Active,
        _ => ReservationState::Ended,
    }
}

fn describe_refusal(site: &Site, refusal: &ReservationRefusal) -> String {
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
            "{} cannot take part, as {cause}: ask for fewer --cores, or at another --site",
            name(site, *at)
        ),
        ReservationRefusal::Unheld(at, cause) => {
            format!("{} does not hold its part, as {cause}", name(site, *at))
        }
        ReservationRefusal::Silent(at) => {
            format!("{} did not answer, or has left the grid: see `gridlb status`", name(site, *at))
        }
        ReservationRefusal::Interrupted => "the agent stopped before all sites had agreed: ask again".into(),
        ReservationRefusal::Cancelled => "it was cancelled".into(),
    }
}
