//! Making, listing and cancelling reservations.

mod describe;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use api::{JobRef, NewReservation, ProblemKind, Reservation, ReservationState, Reservations};
use common::{Period, SiteId, User, WallTime};
use scheduler::{ReservationPhase, ReservationRefusal, Site};

use self::describe::{describe_local, describe_refusal, describe_remote};
use crate::agent::Agent;
use crate::ops::describe::site_name;
use crate::ops::sites::no_site;
use crate::ops::{Caller, RequestError};
use scheduler::{SiteChoiceError, choose_sites};

/// How often the scheduler is asked whether the sites have agreed.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How often to ask in all, when another reservation takes the chosen time first.
const MAX_TRIES: usize = 5;

/// Reserves cores, and returns once every site has its part on disk.
pub async fn reserve(
    agent: &Arc<Agent>,
    caller: Caller,
    request: NewReservation,
) -> Result<Reservation, RequestError> {
    let user = agent.accounts.user(caller.uid).await;
    if !caller.is_owner && !agent.settings.reservations.users.contains(&user.name) {
        let message = "a reservation suspends others' jobs: ask the site's owner to add you to `users` under [reservations]";
        return Err(ProblemKind::Forbidden.because(message).into());
    }
    let sites = agent.core.view(|site| choose_sites(site, &request.sites))?;
    negotiate(agent, &user, &request, sites).await?.map_err(|refusal| {
        ProblemKind::Conflict
            .because(format!(
                "nothing is reserved: {}",
                agent.core.view(|site| describe_refusal(site, &refusal))
            ))
            .into()
    })
}

/// The reservations that were made here or that hold cores here, earliest first.
pub fn list(agent: &Agent) -> Reservations {
    let mut reservations: Vec<_> = agent.core.view(|site| {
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
    Reservations { reservations }
}

/// Cancels a reservation at all of its sites.
pub async fn cancel(agent: &Arc<Agent>, caller: Caller, id: JobRef) -> Result<Reservation, RequestError> {
    let cancelled = agent.core.change(|site, now| {
        let asker = id.site.as_ref().map_or(Some(site.id()), |name| site.roster().find(name));
        let hold = site
            .holds()
            .find(|&((from, number), _)| from != site.id() && (Some(from), number) == (asker, id.number));
        let (asker, shown) = match hold {
            Some((key, hold)) => {
                caller.require_owner()?;
                (key.0, describe_remote(site, key, hold))
            }
            None => (site.id(), find(site, caller, &id)?),
        };
        site.cancel_reservation(now, asker, id.number);
        Ok::<_, RequestError>(Reservation { state: ReservationState::Cancelled, ..shown })
    })?;
    agent.core.durable().await?;
    Ok(cancelled)
}

/// Finds a reservation that was made at this site, if the caller may use it.
pub fn find(site: &Site, caller: Caller, id: &JobRef) -> Result<Reservation, RequestError> {
    let is_here =
        id.task.is_none() && id.site.as_ref().is_none_or(|given| *given == site_name(site, site.id()));
    let found = if is_here { site.reservation(id.number).zip(describe_local(site, id.number)) } else { None };
    let Some((row, shown)) = found else {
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

/// Has the scheduler ask the sites, and waits until they have agreed or one has refused.
async fn negotiate(
    agent: &Arc<Agent>,
    user: &User,
    request: &NewReservation,
    sites: BTreeSet<SiteId>,
) -> Result<Result<Reservation, ReservationRefusal>, RequestError> {
    let wall = |moment: jiff::Timestamp| WallTime(moment.as_millisecond().max(0) as u64);
    let mut tries = 0;
    loop {
        let number = agent.core.change(|site, now| {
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
        let number = number?;
        let outcome = loop {
            match agent.core.view(|site| {
                (site.reservation(number).map(|row| row.state.clone()), describe_local(site, number))
            }) {
                (Some(ReservationPhase::Confirmed), Some(made)) => break Ok(made),
                (Some(ReservationPhase::Withdrawn(refusal)), _) => break Err(refusal),
                (None, _) => break Err(ReservationRefusal::Interrupted),
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        };
        if let Err(full) = agent.core.durable().await {
            agent.core.change(|site, now| site.cancel_reservation(now, agent.core.id, number));
            return Err(full.into());
        }
        agent.core.change(|site, _| site.forget_refusal(number));
        tries += 1;
        if tries == MAX_TRIES || !matches!(outcome, Err(ReservationRefusal::Unheld(..))) {
            return Ok(outcome);
        }
    }
}

impl From<SiteChoiceError> for RequestError {
    fn from(error: SiteChoiceError) -> Self {
        match error {
            SiteChoiceError::Unknown(name) => no_site(&name),
            SiteChoiceError::Unreachable(name) => ProblemKind::Conflict
                .because(format!("nothing is reserved: {name} is out of reach: try again once it is back"))
                .into(),
        }
    }
}
