//! `GET /jobs/{id}/explain`: why a job waits, why it moved, and why it failed.

use std::collections::BTreeMap;
use std::time::SystemTime;

use api::{Explanation, JobRef, PAGE_LIMIT, SiteFinding, State as TaskState};
use axum::Json;
use axum::extract::{Path, State};
use common::{Place, SiteId};
use scheduler::{Job, Move, Obstacle, Site, Task, Wait};

use super::caller::Caller;
use super::jobs::{Id, read_tasks};
use super::reply::Reply;
use super::{Shared, describe};

/// Different findings about an array's tasks that are listed.
const LISTED: usize = 12;

pub async fn explain(State(server): Shared, caller: Caller, id: Id) -> Reply<Explanation> {
    let (agent, Path(id)) = (&server.agent, id?);
    let mut stored = caller.find(agent, &id).await?;
    // Each finding, with the first task that it is about and how many it is about.
    let mut found: BTreeMap<(bool, String), (u32, u64)> = BTreeMap::new();
    let (mut from, mut only, mut unread) = (Some(id.task.unwrap_or(0)), None, stored.progress.touched());
    while let Some(start) = from {
        let tasks;
        (stored, tasks) =
            read_tasks(agent, stored, start, if id.task.is_some() { 1 } else { PAGE_LIMIT }).await?;
        let untouched = stored.progress.untouched_task();
        for (index, task) in &tasks {
            let shown = agent.view(|site| describe::task(site, &agent.collector, &stored.job, *index, task));
            let findings = [
                (false, outcome(&shown)),
                (true, agent.view(|site| journey(site, &stored.job, task, &shown))),
            ];
            for (is_minor, finding) in findings {
                finding
                    .into_iter()
                    .for_each(|finding| found.entry((is_minor, finding)).or_insert((*index, 0)).1 += 1);
            }
            unread = unread.saturating_sub(u64::from(*task != untouched));
        }
        // The tasks that nothing has happened to may be millions, and are all alike.
        from = tasks.get(PAGE_LIMIT - 1).filter(|_| unread > 0).and_then(|(last, _)| last.checked_add(1));
        only = id.task.and(tasks.into_iter().next());
    }

    Ok(Json(agent.view(|site| {
        let summary = describe::summary(site, &stored, only.as_ref().map(|(_, task)| task));
        let job = &stored.job;
        let mut explanation = Explanation {
            id: JobRef { task: id.task, ..summary.id.clone() },
            state: summary.state,
            findings: Vec::new(),
            sites: Vec::new(),
            expected_start: None,
        };
        if let Some(wait) = site.why_waiting(id.number).filter(|_| summary.counts.pending > 0) {
            explain_wait(site, job, &wait, &mut explanation);
        }
        let subject = |(first, count): (u32, u64)| match count {
            _ if !job.is_array || id.task.is_some() => "It".into(),
            1 => format!("Task {first}"),
            _ => format!("Task {first}, like {} more,", count - 1),
        };
        let hidden = found.len().saturating_sub(LISTED);
        explanation.findings.extend(
            found
                .into_iter()
                .take(LISTED)
                .map(|((_, finding), tasks)| format!("{} {finding}.", subject(tasks))),
        );
        explanation.findings.extend(
            (hidden > 0).then(|| {
                format!("There are {hidden} more findings: see `gridlb show {} --json`.", summary.id)
            }),
        );
        explanation
    })))
}

fn explain_wait(site: &Site, job: &Job, wait: &Wait, explanation: &mut Explanation) {
    let findings = &mut explanation.findings;
    let Wait::Sites(sites) = wait else {
        return findings.push(format!("It has not started: {}.", describe::reason_to_wait(site, job, wait)));
    };
    findings.push(format!("It waits for a site with {} free.", job.spec.kit.resources));
    if let Place::InPlace { dir, proof: None } = &job.spec.place {
        findings.push(format!(
            "It cannot move, as it runs in {}, which this site does not --share.",
            dir.display()
        ));
    }
    if let Some(forecast) = site.forecast(job.spec.number) {
        let ahead = format!(
            "{} waiting task{} ahead of it here",
            forecast.ahead,
            if forecast.ahead == 1 { " is" } else { "s are" }
        );
        findings.push(match (!forecast.is_guess).then_some(forecast.first) {
            Some(wait) => format!(
                "{ahead}. By the estimates it starts within {}.",
                api::duration::show(wait.as_secs_f64())
            ),
            None => format!(
                "{ahead}. Its start cannot be forecast while tasks before it have no --estimate or --time."
            ),
        });
        let start = (!forecast.is_guess)
            .then_some(forecast.first)
            .and_then(|wait| SystemTime::now().checked_add(wait));
        explanation.expected_start = start.map(|start| describe::timestamp(start.into()));
    }
    let loads: BTreeMap<SiteId, f64> =
        site.members().map(|view| (view.site, view.load.utilisation())).collect();
    let finding = |(at, obstacle): &(SiteId, Obstacle)| {
        let load = loads
            .get(at)
            .filter(|_| *obstacle == Obstacle::Busy)
            .map(|load| format!(" (load {:.0}%)", load * 100.0));
        SiteFinding {
            site: describe::name(site, *at),
            finding: describe::in_the_way(obstacle) + &load.unwrap_or_default(),
        }
    };
    explanation.sites = sites.iter().map(finding).collect();
    explanation.sites.sort_by(|a, b| a.site.cmp(&b.site));
}

/// What went wrong with a task, or holds it up.
fn outcome(task: &api::Task) -> Option<String> {
    let at = task.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
    let code = task.exit_code.map(|code| format!(" with exit code {code}")).unwrap_or_default();
    let reason = task
        .reason
        .as_deref()
        .or((task.state == TaskState::Failed).then_some("`gridlb logs --stderr` may say why"));
    let verb = match task.state {
        TaskState::Failed => "",
        TaskState::Cancelled | TaskState::Lost => "was ",
        _ => reason.and(Some("is "))?,
    };
    Some(format!(
        "{verb}{}{at}{code}{}",
        task.state,
        reason.map(|reason| format!(": {reason}")).unwrap_or_default()
    ))
}

/// Where a task went, and why.
fn journey(site: &Site, job: &Job, task: &Task, shown: &api::Task) -> Option<String> {
    let (at, home) = (shown.site.as_ref()?, describe::name(site, site.id()));
    let why = match task.moved.filter(|_| shown.forwarded) {
        None => return Some(format!("stayed at {at}, which had room for it first")),
        Some(Move::Pinned) => "--site asked for that".into(),
        Some(Move::HomeBusy) => format!("{home} was busy and {at} could start it first"),
        Some(Move::HomeDraining) => format!("{home} was draining"),
        Some(Move::HomeUnfit) => {
            let lack = site.roster().get(site.id()).and_then(|own| own.profile.kit.shortfall(&job.spec.kit));
            format!("{home} {}", lack.as_deref().unwrap_or("could not run it"))
        }
    };
    Some(format!("moved to {at}, because {why}"))
}
