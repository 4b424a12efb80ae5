//! Explains why a job waits, why it moved, and why it failed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use api::{Decision, Explanation, JobRef, SiteFinding, State as TaskState, UnavailableGpu};
use common::{JobClass, Resources, SiteId, WorkingDirectory};
use scheduler::{Job, MoveEstimate, MoveReason, QuotaWait, Site, SiteObstacle, Task, TaskStage, WaitReason};

use crate::agent::Agent;
use crate::ops::arrays::for_each_touched_task;
use crate::ops::describe::reasons::{describe_obstacle, obstacle_code, reason_to_wait};
use crate::ops::describe::{self, predictions};
use crate::ops::jobs::read_tasks;
use crate::ops::{Caller, RequestError, guests};
use crate::store::StoredJob;

/// The most findings about an array's tasks that are listed.
const MAX_FINDINGS: usize = 12;

/// The tasks that one finding is about.
struct TaskGroup {
    first: u32,
    count: u64,
    /// The prediction for the first task only. The others differ, and would make a finding each.
    weighed: Option<Arc<(SiteId, MoveEstimate)>>,
    moved: bool,
}

/// Explains a job, or one of its tasks.
pub async fn explain(agent: &Arc<Agent>, caller: Caller, id: JobRef) -> Result<Explanation, RequestError> {
    let mut stored = caller.find(agent, &id).await?;
    let (job, mut found) = (stored.job.clone(), BTreeMap::<(bool, String), TaskGroup>::new());
    let mut note = |site: &Site, index, task: &Task, count| {
        let shown = describe::task(site, &agent.collector, &job, index, task);
        let rerun = site.eviction_note(task).map(|note| format!("was queued again: {note}"));
        for (is_minor, finding) in
            [(false, outcome(&shown)), (false, rerun), (true, placement(site, &job, task, &shown))]
        {
            let Some(finding) = finding else { continue };
            let weighed = if is_minor { task.move_estimate.clone() } else { None };
            let new = TaskGroup { first: index, count: 0, weighed, moved: shown.forwarded };
            let group = found.entry((is_minor, finding)).or_insert(new);
            group.first = group.first.min(index);
            group.count += count;
        }
    };
    let mut only = None;
    if let Some(index) = id.task {
        let mut tasks;
        (stored, tasks) = read_tasks(agent, stored, index, 1).await?;
        only = tasks.pop();
        if let Some((_, task)) = &only {
            agent.core.view(|site| note(site, index, task, 1));
        }
    } else {
        for_each_touched_task(agent, id.number, |site, index, task| note(site, index, task, 1)).await?;
        // The tasks that nothing has happened to may be millions, and are all alike.
        let progress = &stored.progress;
        if let Some(first) = progress.untouched_indices(&job).next() {
            agent.core.view(|site| note(site, first, &progress.untouched_task(), progress.untouched));
        }
    }

    let unavailable_gpus = agent.gpus.unavailable();
    Ok(agent.core.view(|site| {
        let summary = describe::summary(site, &stored, only.as_ref());
        let job = &stored.job;
        let mut explanation = Explanation {
            id: JobRef { task: id.task, ..summary.id.clone() },
            state: summary.state,
            findings: Vec::new(),
            sites: Vec::new(),
            expected_start: None,
            expected_seconds: None,
            forecast: None,
            decisions: Vec::new(),
        };
        if summary.counts.pending > 0
            && let Some(wait) = site.why_waiting(id.number)
        {
            explain_wait(site, job, wait, &mut explanation);
            explain_gpus(site, job, &unavailable_gpus, &mut explanation);
        }
        explain_scheduling(site, &stored, &mut explanation.findings);
        explain_tasks(site, found, job.is_array && id.task.is_none(), &mut explanation);
        explanation
    }))
}

fn explain_tasks(
    site: &Site,
    found: BTreeMap<(bool, String), TaskGroup>,
    is_array: bool,
    explanation: &mut Explanation,
) {
    let hidden = found.len().saturating_sub(MAX_FINDINGS);
    for (at, ((_, finding), TaskGroup { first, count, weighed, moved })) in found.into_iter().enumerate() {
        let (subject, whose) = match count {
            _ if !is_array => ("It".into(), String::new()),
            1 => (format!("Task {first}"), String::new()),
            _ => (format!("Task {first}, like {} more,", count - 1), format!(" for task {first}")),
        };
        let mut sentences = format!("{subject} {finding}.");
        if let Some(&(other, weighed)) = weighed.as_deref() {
            let (site, figures) = (describe::site_name(site, other), predictions::fields(weighed));
            sentences += &format!(" Predicted{whose}: {}.", predictions::comparison(weighed, &site));
            explanation.decisions.push(Decision { site, moved, tasks: count, task: first, figures });
        }
        if at < MAX_FINDINGS {
            explanation.findings.push(sentences);
        }
    }
    if hidden > 0 {
        let id = &explanation.id;
        explanation
            .findings
            .push(format!("There are {hidden} more findings: see `gridlb show {id} --json`."));
    }
}

/// Adds what a job's class, its bids and others' reservations mean for it.
fn explain_scheduling(site: &Site, StoredJob { job, progress }: &StoredJob, findings: &mut Vec<String>) {
    if progress.ended.is_some() {
        for stake in progress.budget_shares.iter().filter(|stake| !stake.spent.is_zero()) {
            let at = describe::site_name(site, stake.site);
            findings.push(format!(
                "It spent about {} credits at {at}: `gridlb credits` there has the sum.",
                stake.spent
            ));
        }
        return;
    }
    if let Some(class) = progress.class
        && site.mixes_classes()
    {
        let (own, other) = if class == JobClass::Disk { ("disk", "CPU") } else { ("CPU", "disk") };
        let source = if job.class.is_some() { "--class says" } else { "its first task showed" };
        findings.push(format!("It is {own}-bound, as {source}, so it takes turns with {other}-bound jobs."));
    }
    for (at, quote, rate) in
        site.bids_of(job.spec.number).filter(|(_, quote, _)| !(quote.balance + quote.spent).is_zero())
    {
        let [own, others] = [rate, quote.others].map(|rate| rate.amount() * 3_600.0);
        let (at, spent, balance) = (describe::site_name(site, at), quote.spent, quote.balance);
        findings.push(format!(
            "At {at} it bids {own:.2} credits an hour, against {others:.2}. It has spent {spent} there, and your balance is {balance}."
        ));
    }
    let reserved = site.reserved_cores();
    if reserved > 0 && job.spec.reservation.is_none() && progress.count(TaskStage::Pending) > 0 {
        findings.push(format!(
            "Reservations now hold {} here: see `gridlb reserve list`.",
            Resources::cores(reserved)
        ));
    }
}

fn explain_wait(site: &Site, job: &Job, wait: WaitReason, explanation: &mut Explanation) {
    let (number, findings) = (job.spec.number, &mut explanation.findings);
    findings.push(match &wait {
        WaitReason::Sites(_) => format!("It waits for a site with {} free.", job.spec.requirements.resources),
        _ if job.is_array => {
            format!("Its waiting tasks do not start: {}.", reason_to_wait(site, job, &wait).text)
        }
        _ => format!("It has not started: {}.", reason_to_wait(site, job, &wait).text),
    });
    let length = site.expected_length(number);
    explanation.expected_seconds = length.map(|length| length.as_secs_f64());
    let subject = if job.is_array { "Each task" } else { "It" };
    findings.push(match length {
        Some(length) => format!("{subject} should take {} on an idle core here.", predictions::show(length)),
        None => "Its length is unknown: it has no --estimate, and no job like it has succeeded yet.".into(),
    });
    let WaitReason::Sites(mut sites) = wait else { return };
    if let WorkingDirectory::InPlace { dir, proof: None } = &job.spec.place {
        findings.push(format!(
            "It cannot move, as it runs in {}, which this site does not --share.",
            dir.display()
        ));
    }
    if site.has_bids() && job.budget.is_none() {
        findings
            .push("Jobs with a --budget bid for this site's cores, and come first in their queue.".into());
    }
    let shortage = site.shortage(number);
    if let Some((queue, wait)) = shortage {
        findings.push(describe_quota_wait(queue, wait));
    }
    findings.extend(guests::describe_those_in_the_way(site, number));
    // A forecast knows nothing of quotas, bids or reservations.
    let is_plain = shortage.is_none() && !site.has_bids() && site.reserved_cores() == 0;
    if is_plain && let Some(forecast) = site.forecast(number) {
        findings.push(predictions::start(forecast));
        explanation.forecast = Some(predictions::forecast_fields(forecast));
        if !forecast.is_guess {
            let start = SystemTime::now().checked_add(forecast.first);
            explanation.expected_start = start.map(|start| describe::timestamp(start.into()));
        }
    }
    site.weigh_obstacles(number, &mut sites);
    if sites
        .iter()
        .any(|(at, obstacle)| *at != site.id() && *obstacle == SiteObstacle::Busy && site.tasks_at(*at) == 0)
    {
        findings.push(
            "A site's load counts its machine's other work too, unless it was started with --cores.".into(),
        );
    }
    explanation.sites = site_findings(site, &sites);
}

/// Names what keeps this site's GPUs from a job that waits for some. Only each site itself knows that.
fn explain_gpus(site: &Site, job: &Job, unavailable: &[UnavailableGpu], explanation: &mut Explanation) {
    if job.spec.requirements.resources.gpus == 0 {
        return;
    }
    let home = describe::site_name(site, site.id());
    let is_busy = |finding: &&SiteFinding| finding.reason_code == obstacle_code(&SiteObstacle::Busy);
    let busy: Vec<_> = explanation.sites.iter().filter(is_busy).map(|finding| &finding.site).collect();
    if busy.contains(&&home) {
        explanation.findings.extend(unavailable.iter().map(|gpu| format!("At {home}, {gpu}.")));
    }
    if busy.iter().any(|&name| *name != home) {
        explanation
            .findings
            .push("At another site, `gridlb status` names the programs that use its GPUs.".into());
    }
}

fn describe_quota_wait(queue: &str, wait: QuotaWait) -> String {
    match wait {
        QuotaWait::AtLimit => {
            format!("Its queue, {queue}, holds as many cores here as it may: see `gridlb queues`.")
        }
        QuotaWait::OverQuota => {
            format!("Its queue, {queue}, has no quota left for it, so it gets only cores that others lend.")
        }
        QuotaWait::Owed(grace) => format!(
            "The quota of its queue, {queue}, covers it. Once it is next there, borrowed cores come back within {}; \
             memory and GPUs come back only from tasks that have --retries.",
            predictions::show(grace)
        ),
    }
}

fn site_findings(site: &Site, sites: &[(SiteId, SiteObstacle)]) -> Vec<SiteFinding> {
    let loads: BTreeMap<SiteId, f64> =
        site.members().map(|view| (view.site, view.load.utilisation())).collect();
    let finding = |(at, obstacle): &(SiteId, SiteObstacle)| {
        let name = describe::site_name(site, *at);
        let (detail, figures) = match (obstacle, loads.get(at)) {
            (&(SiteObstacle::NoSooner(weighed) | SiteObstacle::TooSlow(weighed)), _) => {
                (format!(": {}", predictions::comparison(weighed, &name)), Some(predictions::fields(weighed)))
            }
            (SiteObstacle::Busy, Some(load)) => {
                (format!(" (load {:.0}%{})", load * 100.0, guest_limit(site, *at)), None)
            }
            _ => (String::new(), None),
        };
        SiteFinding {
            site: name,
            finding: describe_obstacle(obstacle) + &detail,
            reason_code: obstacle_code(obstacle).into(),
            figures,
        }
    };
    let mut findings: Vec<_> = sites.iter().map(finding).collect();
    findings.sort_by(|a, b| a.site.cmp(&b.site));
    findings
}

fn guest_limit(site: &Site, at: SiteId) -> String {
    let capacity = site
        .roster()
        .get(at)
        .map(|member| &member.profile.capacity)
        .filter(|capacity| at != site.id() && !capacity.backend.is_share);
    let lent = capacity
        .filter(|capacity| capacity.largest().cores < capacity.resources.cores)
        .map(|capacity| capacity.largest().cores);
    lent.map(|cores| format!("; it lends at most {}", Resources::cores(cores))).unwrap_or_default()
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
fn placement(site: &Site, job: &Job, task: &Task, shown: &api::Task) -> Option<String> {
    let (at, home) = (shown.site.as_ref()?, describe::site_name(site, site.id()));
    let moved = if shown.forwarded { task.moved } else { None };
    let why = match moved {
        None if shown.state == TaskState::Pending => return None,
        None if let Some(&(other, estimate)) = task.move_estimate.as_deref() => {
            let offer = if estimate.queue.is_zero() { "had room" } else { "would have queued it" };
            return Some(format!("stayed at {at}, although {} {offer}", describe::site_name(site, other)));
        }
        None => return Some(format!("stayed at {at}, which had room for it first")),
        Some(MoveReason::Spent) => return None,
        Some(MoveReason::Reserved) => "its reservation has cores there".into(),
        Some(MoveReason::Pinned) => "--site asked for that".into(),
        Some(MoveReason::HomeBusy) => format!("{home} was busy and {at} was predicted to finish it sooner"),
        Some(MoveReason::HomeDraining) => format!("{home} was draining"),
        Some(MoveReason::HomeUnfit) => {
            let lack = site
                .roster()
                .get(site.id())
                .and_then(|own| own.profile.capacity.shortfall(&job.spec.requirements));
            match lack {
                Some(shortfall) => format!("{home} {shortfall}"),
                None => format!("{home} could not run it"),
            }
        }
    };
    Some(format!("moved to {at}, because {why}"))
}
