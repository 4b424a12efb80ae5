//! Every task succeeds in the end, no attempt starts twice, and each one that does not stand has a cause.

use std::collections::BTreeSet;
use std::time::Instant;

use api::{State, Task};

use super::{Case, Verdict};
use crate::Scope;
use crate::faults::{Harm, Kind};
use crate::sweep_job::PLANNED_FAILURE;

pub(super) fn judge(case: &Case, scope: Scope, harm: &Harm, verdict: &mut Verdict) {
    let sweep = &case.diary.sweep;
    if case.job.tasks.len() != sweep.task_count() {
        verdict.wrongs.add("a job has the wrong number of tasks", case.id.clone());
    }
    let allowed = (sweep.retries + 1) * (case.diary.retries.len() as u32 + 1);
    for task in &case.job.tasks {
        let mut wrong = |kind| verdict.wrongs.add(kind, case.describe(task));
        let starts = &case.starts[&task.index];
        let attempts: BTreeSet<_> = starts.iter().map(|start| start.attempt).collect();
        if attempts.len() < starts.len() {
            wrong("an attempt starts twice");
        }
        if task.attempts > allowed || attempts.last() > Some(&task.attempts) {
            wrong("a task has an attempt too many");
        }
        if task.state != State::Succeeded {
            wrong("a task never succeeds");
        } else if !task.notes.is_empty() {
            wrong("a task succeeds with a note");
        }
        if scope == Scope::Agents && attempts.len() as u32 != task.attempts {
            wrong("an attempt is spent and never starts");
        }
        // Where no site is given up on, an attempt that neither stands nor fails as planned has been lost.
        if scope != Scope::Everything {
            let standing = case.standing.get(&task.index);
            for start in starts {
                if Some(&start.attempt) != standing && start.exit_code != Some(PLANNED_FAILURE) {
                    *verdict.casualties.entry(start.site.clone()).or_default() += 1;
                }
            }
        }
    }

    for (seen, task) in &case.diary.setbacks {
        if !has_cause(case, task, *seen, harm) {
            verdict.wrongs.add("a task fails or is lost for no reason", case.describe(task));
        }
        if let (Scope::Everything, State::Lost, Some(site)) = (scope, task.state, &task.site) {
            *verdict.casualties.entry(site.to_string()).or_default() += 1;
        }
    }
}

fn has_cause(case: &Case, task: &Task, seen: Instant, harm: &Harm) -> bool {
    let Some(site) = &task.site else { return false };
    let struck = |kind| harm.struck(kind, site.as_str(), &(case.diary.began..=seen));
    match (task.state, case.start(task.index, task.attempts)) {
        (State::Lost, _) => struck(Kind::KeeperKill),
        // A full disk may fail a task that runs. One that has not started must wait.
        (State::Failed, Some(start)) => {
            let is_planned = [start.exit_code, task.exit_code] == [Some(PLANNED_FAILURE); 2];
            is_planned || struck(Kind::FullStateDisk)
        }
        // A guest whose inputs stall for `lost_after` is given back, and fails if it is bound to that site.
        (State::Failed, None) => {
            let reason = task.reason.as_deref().unwrap_or_default();
            let has_stalled = reason.contains("nothing came for") || reason.contains("has stopped sending");
            let period = case.diary.began..=seen;
            let was_frozen = |site| harm.struck(Kind::LongFreeze, site, &period);
            has_stalled
                && case.diary.sweep.site.is_some()
                && (was_frozen(&case.login.site) || was_frozen(site.as_str()))
        }
        _ => false,
    }
}
