//! The status of the grid, its sites and this site's queues.

use api::{Counters, QueueStatus, Queues, Role, SiteState, SiteStatus, Status};
use common::SiteName;
use scheduler::{MemberView, QueueView, Site};

use crate::agent::Agent;
use crate::core::DiskFull;
use crate::ops::RequestError;
use crate::ops::describe::site_name;
use crate::ops::sites::no_site;

/// The most sites that the notice about refused jobs names.
const MAX_NAMED_SITES: usize = 8;

/// The grid as this site sees it.
pub fn report(agent: &Agent) -> Status {
    let unavailable_gpus = agent.gpus.unavailable();
    let mut notices: Vec<_> = notices(agent).into_iter().map(|(_, text)| text).collect();
    agent.core.view(|site| {
        let (roles, counters) = (site.roles(), site.counters());
        let role = match Some(agent.core.id) {
            me if me == roles.master => Role::Master,
            me if me == roles.backup => Role::Backup,
            _ => Role::Member,
        };
        let mut sites: Vec<_> = site.members().map(|view| site_status(site, view)).collect();
        sites.sort_by(|a, b| a.name.cmp(&b.name));
        let name = site_name(site, agent.core.id);
        notices.extend(refusal_notice(&name, &sites));
        Status {
            site: name,
            grid: Some(agent.grid.to_string()),
            role,
            epoch: roles.epoch,
            master: roles.master.map(|master| site_name(site, master)),
            backup: roles.backup.map(|backup| site_name(site, backup)),
            sites,
            queues: site.queues().into_iter().map(queue_status).collect(),
            counters: Counters {
                load_reports_sent: counters.load_reports_sent,
                jobs_forwarded: counters.jobs_forwarded,
                jobs_received: counters.jobs_received,
            },
            notices,
            unavailable_gpus,
        }
    })
}

/// The status of the site with this name.
pub fn one_site(agent: &Agent, name: SiteName) -> Result<SiteStatus, RequestError> {
    let found = agent.core.view(|site| {
        site.members().find(|view| view.member.name == name).map(|view| site_status(site, view))
    });
    found.ok_or_else(|| no_site(&name))
}

/// This site's queues, if it has any.
pub fn queues(agent: &Agent) -> Queues {
    Queues { queues: agent.core.view(|site| site.queues().into_iter().map(queue_status).collect()) }
}

/// What the site's owner should know, as pairs of a subject and a message.
pub fn notices(agent: &Agent) -> Vec<(String, String)> {
    let mut notices = agent.core.notices.list();
    let mut add = |subject: &str, text: &str| notices.push((subject.into(), text.into()));
    if !agent.core.is_disk_full() && agent.keeper_dirs.is_short_of_room() {
        add("disk", &DiskFull.to_string());
    }
    agent.core.view(|site| {
        if site.roster().get(agent.core.id).is_none() {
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

/// Names the sites that would refuse the jobs of `home`, if there are any.
fn refusal_notice(home: &SiteName, sites: &[SiteStatus]) -> Option<String> {
    let refusing: Vec<_> =
        sites.iter().filter(|site| site.refuses_jobs).map(|site| site.name.as_str()).collect();
    let mut names = refusing[..refusing.len().min(MAX_NAMED_SITES)].join(", ");
    if refusing.len() > MAX_NAMED_SITES {
        names += &format!(" and {} more", refusing.len() - MAX_NAMED_SITES);
    }
    (!refusing.is_empty()).then(|| {
        format!(
            "{names} would refuse this site's jobs, for want of a sandbox: run `gridlb doctor` there to learn how to \
             get one, or restart the agent there with --trust {home}"
        )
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

fn site_status(
    home: &Site,
    MemberView { site, member, up, load, level, link, .. }: MemberView<'_>,
) -> SiteStatus {
    let profile = &member.profile;
    let takes_guests = site != home.id() && profile.capacity.resources.cores > 0;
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
        addresses: if profile.reachability.is_dialable() { profile.addresses.clone() } else { Vec::new() },
        sandbox: profile.sandbox.kind,
        refuses_jobs: takes_guests && profile.sandbox.refuses(&site_name(home, home.id())),
    }
}
