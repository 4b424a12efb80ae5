//! Routes about the grid: status, invitations, and draining or removing a site.

use std::time::Duration;

use api::{
    Counters, Invitation, NewInvitation, ProblemKind, QueueStatus, Queues, Role, SiteAction, SiteState,
    SiteStatus, Sites, Status,
};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use common::{SiteId, SiteName, WallTime, limits};
use scheduler::{MemberView, QueueView, Site};

use super::ServerState;
use super::access::random;
use super::body::JsonBody;
use super::caller::Caller;
use super::describe::{name, timestamp};
use super::reply::{JsonReply, RequestError, invalid};
use crate::agent::{Agent, DiskFull};
use crate::links::secret_hash;
use crate::net::Token;

const LONGEST_INVITATION: Duration = Duration::from_secs(366 * 24 * 3600);

/// The grid as this site sees it
#[utoipa::path(get, path = "/status", responses((status = OK, body = Status)))]
pub async fn status(State(server): ServerState, _: Caller) -> JsonReply<Status> {
    Ok(Json(report(&server.agent)))
}

/// List the grid's sites
#[utoipa::path(get, path = "/sites", responses((status = OK, body = Sites)))]
pub async fn list_sites(State(server): ServerState, _: Caller) -> JsonReply<Sites> {
    Ok(Json(Sites { sites: report(&server.agent).sites }))
}

/// List this site's queues, if it has any
#[utoipa::path(get, path = "/queues", responses((status = OK, body = Queues)))]
pub async fn list_queues(State(server): ServerState, _: Caller) -> JsonReply<Queues> {
    Ok(Json(Queues {
        queues: server.agent.view(|site| site.queues().into_iter().map(queue_status).collect()),
    }))
}

/// One site
#[utoipa::path(
    get,
    path = "/sites/{name}",
    params(("name" = SiteName, Path)),
    responses((status = OK, body = SiteStatus)),
)]
pub async fn show_site(
    State(server): ServerState,
    _: Caller,
    name: Result<Path<SiteName>, PathRejection>,
) -> JsonReply<SiteStatus> {
    let Path(name) = name?;
    let found =
        server.agent.view(|site| site.members().find(|view| view.member.name == name).map(site_status));
    found.map(Json).ok_or_else(|| no_site(&name))
}

/// Make an invitation, with which other machines join the grid
#[utoipa::path(
    post,
    path = "/invitations",
    request_body = NewInvitation,
    responses((status = OK, body = Invitation)),
)]
pub async fn invite(
    State(server): ServerState,
    caller: Caller,
    JsonBody(NewInvitation { uses, expires_seconds, admin }): JsonBody<NewInvitation>,
) -> JsonReply<Invitation> {
    let agent = &server.agent;
    caller.require_owner()?;
    if !(1..=limits::SITES).contains(&(uses as usize)) {
        return Err(invalid(format!("an invitation has from 1 to {} uses: change --uses", limits::SITES)));
    }
    if !(1..=LONGEST_INVITATION.as_secs()).contains(&expires_seconds) {
        return Err(invalid("an invitation lasts from a second to a year: change --expires"));
    }
    let secret = random()?;
    let token = agent.change(|site, now| {
        let expires = WallTime(now.wall.0 + expires_seconds * 1000);
        site.invite(now, secret_hash(&secret), scheduler::Invitation { uses, expires, admin })?;
        let addresses =
            site.roster().get(agent.id).map(|own| own.profile.addresses.clone()).unwrap_or_default();
        Ok::<_, RequestError>(Token { grid: agent.grid, issuer: agent.id, addresses, secret, expires })
    })?;
    agent.durable().await?;
    Ok(Json(Invitation { token: token.to_string(), expires: timestamp(token.expires) }))
}

/// Drain, resume or remove a site
#[utoipa::path(
    post,
    path = "/sites/{name}/{action}",
    params(("name" = SiteName, Path), ("action" = SiteAction, Path)),
    responses((status = OK, body = Status)),
)]
pub async fn change_site(
    State(server): ServerState,
    caller: Caller,
    path: Result<Path<(SiteName, SiteAction)>, PathRejection>,
) -> JsonReply<Status> {
    let (agent, Path((name, action))) = (&server.agent, path?);
    caller.require_owner()?;
    let held = agent.view(|site| site.roster().find(&name).map_or(0, |target| site.tasks_at(target)));
    agent.change(|site, now| match (action, find_site(site, &name)?) {
        (SiteAction::Remove, target) if target == agent.id => {
            Err(invalid("a site cannot remove itself: run this at another admin's site"))
        }
        (SiteAction::Remove, target) => Ok(site.remove(now, target)?),
        (action, target) => Ok(site.set_draining(now, target, action == SiteAction::Drain)?),
    })?;
    agent.durable().await?;
    let mut status = report(agent);
    if action == SiteAction::Remove && held > 0 {
        status.notices.push(format!(
            "{held} of this site's tasks were at {name}, and are lost: see `gridlb jobs --state lost`"
        ));
    }
    Ok(Json(status))
}

pub fn find_site(site: &Site, name: &SiteName) -> Result<SiteId, RequestError> {
    site.roster().find(name).ok_or_else(|| no_site(name))
}

fn no_site(name: &SiteName) -> RequestError {
    ProblemKind::NotFound.because(format!("the grid has no site named {name}: see `gridlb status`")).into()
}

/// What the owner should know, each after its subject.
pub fn notices(agent: &Agent) -> Vec<(String, String)> {
    let mut notices = agent.notices();
    let mut add = |subject: &str, text: &str| notices.push((subject.into(), text.into()));
    if !agent.is_disk_full() && agent.runner.is_short_of_room() {
        add("disk", &DiskFull.to_string());
    }
    agent.view(|site| {
        if site.roster().get(agent.id).is_none() {
            add(
                "removed",
                "this site was removed from the grid, and works alone: to return, join from a new --dir",
            );
        }
        if site.went_back() {
            add(
                "store",
                "this site's store went back in time: see `gridlb jobs --active` for jobs that are held",
            );
        }
        for (option, names) in
            [("--neighbour", &agent.settings.neighbours), ("--trust", &agent.settings.trust)]
        {
            for name in names.iter().filter(|name| site.roster().find(name).is_none()) {
                add(
                    "settings",
                    &format!("{option} names {name}, which is not in the grid yet: check its spelling"),
                );
            }
        }
    });
    notices
}

pub fn report(agent: &Agent) -> Status {
    let notices = notices(agent).into_iter().map(|(_, text)| text).collect();
    agent.view(|site| {
        let (roles, counters) = (site.roles(), site.counters());
        let role = match Some(agent.id) {
            me if me == roles.master => Role::Master,
            me if me == roles.backup => Role::Backup,
            _ => Role::Member,
        };
        let mut sites: Vec<_> = site.members().map(site_status).collect();
        sites.sort_by(|a, b| a.name.cmp(&b.name));
        Status {
            site: name(site, agent.id),
            grid: Some(agent.grid.to_string()),
            role,
            epoch: roles.epoch,
            master: roles.master.map(|master| name(site, master)),
            backup: roles.backup.map(|backup| name(site, backup)),
            sites,
            queues: site.queues().into_iter().map(queue_status).collect(),
            counters: Counters {
                load_reports_sent: counters.load_reports_sent,
                jobs_forwarded: counters.jobs_forwarded,
                jobs_received: counters.jobs_received,
            },
            notices,
        }
    })
}

fn queue_status(
    QueueView { name, rules, quota, ceiling, running, suspended, waiting }: QueueView<'_>,
) -> QueueStatus {
    QueueStatus {
        name: name.into(),
        members: rules.members.clone(),
        policy: rules.policy.to_string(),
        shareable: rules.shareable,
        quota_percent: rules.quota,
        quota_cores: quota,
        limit_cores: ceiling,
        running_cores: running,
        suspended_cores: suspended,
        waiting_cores: waiting,
    }
}

fn site_status(MemberView { member, up, load, level, link, .. }: MemberView<'_>) -> SiteStatus {
    let profile = &member.profile;
    SiteStatus {
        name: member.name.clone(),
        state: match (up, member.draining) {
            (false, _) => SiteState::Unreachable,
            (true, true) => SiteState::Draining,
            (true, false) => SiteState::Up,
        },
        cores: profile.capacity.resources.cores,
        cluster: profile.capacity.backend.is_share,
        memory_bytes: profile.capacity.resources.memory,
        gpus: profile.capacity.resources.gpus,
        labels: profile.capacity.labels.clone(),
        load: load.utilisation(),
        level,
        speed: (load.capacity > 0).then(|| load.speed.factor()),
        round_trip_seconds: link.round_trip.map(|trip| trip.as_secs_f64()),
        bandwidth_bytes_per_second: link.bandwidth,
        admin: member.admin,
        addresses: profile.addresses.iter().filter(|_| profile.reachability.is_dialable()).cloned().collect(),
    }
}
