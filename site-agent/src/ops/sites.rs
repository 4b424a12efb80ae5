//! Changes to the grid's membership: inviting, draining, resuming and removing sites.

use std::sync::Arc;
use std::time::Duration;

use api::{Invitation, NewInvitation, ProblemKind, SiteAction, SiteState, Status};
use common::{SiteId, SiteName, WallTime, limits};
use scheduler::Site;

use super::{guests, status};
use crate::agent::Agent;
use crate::net::InvitationToken;
use crate::ops::describe::timestamp;
use crate::ops::{Caller, RequestError, invalid, random};
use crate::peers::secret_hash;

const LONGEST_INVITATION: Duration = Duration::from_secs(366 * 24 * 3600);

/// Makes an invitation, with which other machines join the grid.
pub async fn invite(
    agent: &Arc<Agent>,
    caller: Caller,
    request: NewInvitation,
) -> Result<Invitation, RequestError> {
    let NewInvitation { uses, expires_seconds, admin } = request;
    caller.require_owner()?;
    if !(1..=limits::SITES).contains(&(uses as usize)) {
        return Err(invalid(format!("an invitation has from 1 to {} uses: change --uses", limits::SITES)));
    }
    if !(1..=LONGEST_INVITATION.as_secs()).contains(&expires_seconds) {
        return Err(invalid("an invitation lasts from a second to a year: change --expires"));
    }
    let secret = random()?;
    let token = agent.core.change(|site, now| {
        let expires = WallTime(now.wall.0 + expires_seconds * 1000);
        site.invite(now, secret_hash(&secret), scheduler::Invitation { uses, expires, admin })?;
        let addresses =
            site.roster().get(agent.core.id).map(|own| own.profile.addresses.clone()).unwrap_or_default();
        Ok::<_, RequestError>(InvitationToken {
            grid: agent.grid,
            issuer: agent.core.id,
            addresses,
            secret,
            expires,
        })
    })?;
    agent.core.durable().await?;
    Ok(Invitation { token: token.to_string(), expires: timestamp(token.expires) })
}

/// Drains, resumes or removes a site. A drain that `evicts` also ends the site's guests.
pub async fn change(
    agent: &Arc<Agent>,
    caller: Caller,
    name: SiteName,
    action: SiteAction,
    evicts: bool,
) -> Result<Status, RequestError> {
    caller.require_owner()?;
    let held = agent.core.view(|site| site.roster().find(&name).map_or(0, |target| site.tasks_at(target)));
    agent.core.change(|site, now| match (action, find_site(site, &name)?) {
        (SiteAction::Remove, target) if target == agent.core.id => {
            Err(invalid("a site cannot remove itself: run this at another admin's site"))
        }
        (SiteAction::Remove, target) => Ok(site.remove(now, target)?),
        (SiteAction::Drain, target) if evicts => Ok(site.drain_now(now, target)?),
        (action, target) => Ok(site.set_draining(now, target, action == SiteAction::Drain)?),
    })?;
    guests::await_write(agent).await?;
    let mut status = status::report(agent);
    let is_out_of_reach =
        status.sites.iter().any(|site| site.name == name && site.state == SiteState::Unreachable);
    if action == SiteAction::Drain && evicts && is_out_of_reach {
        status.notices.push(format!(
            "{name} is out of reach: it ends its guests when it is back, unless it is resumed first"
        ));
    }
    if action == SiteAction::Remove && held > 0 {
        status.notices.push(format!(
            "{held} of this site's tasks were at {name}, and are lost: see `gridlb jobs --state lost`"
        ));
    }
    Ok(status)
}

/// Looks a site up in the roster by its name.
pub fn find_site(site: &Site, name: &SiteName) -> Result<SiteId, RequestError> {
    site.roster().find(name).ok_or_else(|| no_site(name))
}

/// The refusal of a name that is not in the roster.
pub fn no_site(name: &SiteName) -> RequestError {
    ProblemKind::NotFound.because(format!("the grid has no site named {name}: see `gridlb status`")).into()
}
