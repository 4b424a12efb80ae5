//! A new job's scheduling options: its queue, deadline, budget and reservation.

use std::time::{Duration, SystemTime};

use api::NewJob;
use common::{Credits, JobNo, Requirements, User, WallTime, WorkingDirectory};
use scheduler::Site;
use scheduler::sharing::QueueDiscipline;

use crate::agent::Agent;
use crate::ops::credits::checked_credits;
use crate::ops::{Caller, LONGEST_SPAN, RequestError, invalid, reservations};

/// The checked options that decide when a job gets its turn.
pub struct SchedulingOptions {
    pub queue: Option<Box<str>>,
    pub deadline: Option<WallTime>,
    pub budget: Option<Credits>,
    pub reservation: Option<JobNo>,
}

/// Checks the request's scheduling options. `work` is the number of tasks, what each needs, and where it runs.
pub fn resolve(
    agent: &Agent,
    (caller, user): (Caller, &User),
    request: &NewJob,
    work: (u64, &Requirements, &WorkingDirectory),
    notices: &mut Vec<String>,
) -> Result<SchedulingOptions, RequestError> {
    let rules = &agent.settings.rules;
    let queue = rules.choose(request.queue.as_deref(), &user.name, caller.is_owner)?;
    let budget = request.budget.map(|amount| checked_credits(amount, "a budget")).transpose()?;
    let reservation = request
        .reservation
        .as_ref()
        .map(|id| agent.core.view(|site| reservations::find(site, caller, id)))
        .transpose()?;
    let mut deadline = None;
    if let Some(moment) = request.deadline {
        let left = Duration::try_from(moment.duration_since(jiff::Timestamp::now())).map_err(|_| {
            invalid(format!("the deadline, {moment:.0}, has passed: give a later --deadline"))
        })?;
        let start = reservation
            .as_ref()
            .map_or(0.0, |it| it.start.duration_since(jiff::Timestamp::now()).as_secs_f64().max(0.0));
        let least = start + agent.core.view(|site| least_seconds(site, request, work));
        if left > LONGEST_SPAN {
            return Err(invalid("a deadline is at most ten years away: give an earlier --deadline"));
        } else if least > left.as_secs_f64() {
            let [least, left] = [least, left.as_secs_f64()].map(api::duration::show);
            let advice = "give a later --deadline, or a shorter --estimate";
            return Err(invalid(format!(
                "the deadline cannot be met: it is {left} away, and with every core that it could use the job needs {least}: {advice}"
            )));
        }
        deadline = Some(SystemTime::from(moment).into());
    }

    if deadline.is_some()
        && budget.is_none()
        && rules.get(rules.group(Some(queue), 0).queue).policy != QueueDiscipline::Deadline
    {
        notices.push("the job has no --budget, and its queue does not go by deadlines, so --deadline will not hurry it".into());
    }
    let has_credits = |site: &Site| {
        site.accounts().get(&site.account_of(site.id(), &user.name)).is_some_and(|it| !it.balance().is_zero())
    };
    if budget.is_some() && !agent.core.view(has_credits) {
        notices.push("you have no credits at this site, so the budget counts only at others that have granted you some".into());
    }
    if request.class.is_some() && agent.settings.classes.is_none() {
        notices.push("this site does not mix classes, so --class changes nothing: its owner can add [classes] to its config file".into());
    }
    let reservation = reservation.map(|it| it.id.number);
    Ok(SchedulingOptions { queue: rules.is_configured.then(|| queue.into()), deadline, budget, reservation })
}

/// The least time that the job needs by its estimate, if it had every suitable site to itself. It is zero if
/// nothing is known.
fn least_seconds(
    site: &Site,
    request: &NewJob,
    (tasks, requirements, place): (u64, &Requirements, &WorkingDirectory),
) -> f64 {
    let may_move = !matches!(place, WorkingDirectory::InPlace { proof: None, .. });
    let home =
        site.members().find(|view| view.site == site.id()).map(|view| view.load.speed).unwrap_or_default();
    let able = site.members().filter(|view| {
        (may_move || view.site == site.id())
            && view.member.profile.capacity.resources.covers(requirements.resources)
            && view.member.profile.capacity.missing_label(requirements).is_none()
            && request.site.as_ref().is_none_or(|only| *only == view.member.name)
    });
    let (mut pace, mut fastest) = (0.0, 0.0f64);
    for view in able {
        let speed = view.load.speed.factor() / home.factor();
        pace += f64::from(view.member.profile.capacity.resources.cores / requirements.resources.cores.max(1))
            * speed;
        fastest = fastest.max(speed);
    }
    let pace = request.at_once.map_or(pace, |most| pace.min(f64::from(most) * fastest));
    match request.estimate_seconds {
        Some(each) if pace > 0.0 => each * (tasks as f64 / pace).max(1.0 / fastest),
        _ => 0.0,
    }
}
