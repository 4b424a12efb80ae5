//! A sweep's results are exactly the files of the attempts that stand. Each other folder is one other attempt's.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use api::Task;

use super::{Case, Verdict};
use crate::folder_contents;
use crate::sweep_job::PLANNED_FAILURE;

const WRONG_MODE: &str = "a file has the wrong mode";
const STRAY: &str = "a results folder holds something that does not belong";

pub(super) fn judge(case: &Case, verdict: &mut Verdict) {
    let sweep = &case.diary.sweep;
    for name in folder_contents::names(&sweep.results) {
        let folder = sweep.results.join(&name);
        let attempt = name.strip_prefix("out.attempt-").and_then(|number| number.parse::<u32>().ok());
        if name != "out" && attempt.is_none() {
            verdict.wrongs.add(STRAY, format!("{}: {name}", case.id));
            continue;
        }
        if attempt.is_some() && folder_contents::names(&folder).is_empty() {
            verdict.wrongs.add("an empty folder is left beside the results", format!("{}: {name}", case.id));
        }
        let mut tasks = vec![&case.job.tasks[0]];
        if sweep.is_array {
            judge_folder_itself(case, &folder, verdict);
            tasks.clear();
            for inner in folder_contents::names(&folder) {
                let is_it = |task: &&Task| task.index.to_string() == inner && sweep.makes_files(task.index);
                match case.job.tasks.iter().find(is_it) {
                    Some(task) => tasks.push(task),
                    None => verdict.wrongs.add(STRAY, format!("{}: {name}/{inner}", case.id)),
                }
            }
        }
        for task in tasks {
            let place = sweep.place(folder.clone(), task.index);
            judge_folder_itself(case, &place, verdict);
            if let Some(attempt) = attempt {
                judge_set_aside(case, task, attempt, &place, verdict);
            }
        }
    }
    for task in &case.job.tasks {
        if let Some(&standing) = case.standing.get(&task.index) {
            judge_standing(case, task, standing, verdict);
        }
    }
}

fn judge_standing(case: &Case, task: &Task, standing: u32, verdict: &mut Verdict) {
    let sweep = &case.diary.sweep;
    let place = sweep.place(sweep.out(), task.index);
    let (found, expected) =
        (folder_contents::read(&place), sweep.attempt(&case.id, task.index, standing).files());
    verdict.bytes += folder_contents::size(&expected);
    let mut wrong = |kind, fault| verdict.wrongs.add(kind, format!("{}: {fault}", case.describe(task)));
    if let Err(fault) = folder_contents::compare(&found, &expected) {
        wrong("a task succeeds with the wrong files", fault);
    }
    if let Err(fault) = folder_contents::compare_modes(&found, &expected) {
        wrong(WRONG_MODE, fault);
    }
    if task.results.as_ref() != sweep.makes_files(task.index).then_some(&place) {
        wrong("a task's record names the wrong folder", format!("{:?}", task.results));
    }
    // An origin never gives up on itself, so it has no excuse for dropping what failed there.
    for start in &case.starts[&task.index] {
        let folder = sweep.results.join(format!("out.attempt-{}", start.attempt));
        let is_owed = start.attempt < standing
            && start.site == case.login.site
            && start.exit_code == Some(PLANNED_FAILURE)
            && sweep.makes_files(task.index);
        if is_owed && !sweep.place(folder, task.index).exists() {
            wrong("a failed attempt's files are gone", format!("attempt {}", start.attempt));
        }
    }
}

fn judge_set_aside(case: &Case, task: &Task, attempt: u32, place: &Path, verdict: &mut Verdict) {
    let (found, expected) =
        (folder_contents::read(place), case.diary.sweep.attempt(&case.id, task.index, attempt).files());
    verdict.bytes += folder_contents::size(&found);
    let compared = match case.start(task.index, attempt) {
        _ if found.is_empty() => Ok(()),
        _ if case.standing.get(&task.index) == Some(&attempt) => Err("that attempt stands".into()),
        None => Err(format!("that attempt never started, and it holds {:?}", found.keys())),
        Some(start) if start.exit_code.is_none() => folder_contents::compare_unfinished(&found, &expected),
        Some(_) => {
            if let Err(fault) = folder_contents::compare_modes(&found, &expected) {
                verdict
                    .wrongs
                    .add(WRONG_MODE, format!("{}: out.attempt-{attempt}: {fault}", case.describe(task)));
            }
            folder_contents::compare(&found, &expected)
        }
    };
    if let Err(fault) = compared {
        let detail = format!("{}: out.attempt-{attempt}: {fault}", case.describe(task));
        verdict.wrongs.add("an attempt's folder is not just that attempt's files", detail);
    }
}

/// A folder that gridlb makes is as the user's own `mkdir` would have made it.
fn judge_folder_itself(case: &Case, folder: &Path, verdict: &mut Verdict) {
    let found = folder.metadata().unwrap();
    let (mode, uid) = (found.mode() & 0o7777, found.uid());
    if mode != case.diary.sweep.folder_mode() || case.login.uid.is_some_and(|owner| owner != uid) {
        let umask = case.diary.sweep.umask;
        let detail =
            format!("{}: {folder:?} has mode {mode:o} and owner {uid}, with umask {umask:o}", case.id);
        verdict.wrongs.add("a results folder has the wrong mode or owner", detail);
    }
}
