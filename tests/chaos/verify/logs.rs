//! The API, `gridlb logs` and `gridlb run > file` each give the output of the attempt that stands, byte for byte.

use std::collections::BTreeMap;
use std::fs;

use api::{JobRef, LogQuery, State, Task};
use common::Channel;

use super::{Case, Verdict, possible_attempts};
use crate::folder_contents::compare_bytes;

const CHANNELS: [Channel; 2] = [Channel::Stdout, Channel::Stderr];

/// The attempt that an origin names must have run to its end where the origin says, and have exited with 0.
pub(super) fn standing_attempts(case: &Case, verdict: &mut Verdict) -> BTreeMap<u32, u32> {
    let mut standing = BTreeMap::new();
    for task in case.job.tasks.iter().filter(|task| task.state == State::Succeeded) {
        let site = task.site.as_ref().map(|site| site.as_str());
        let mut fitting: Vec<_> = possible_attempts(task)
            .filter_map(|attempt| case.start(task.index, attempt))
            .filter(|start| start.exit_code == Some(0) && Some(start.site.as_str()) == site)
            .map(|start| start.attempt)
            .collect();
        if fitting.len() > 1 {
            // Only its output can tell which it is. All else must then agree with that.
            let printed = from_api(case, task, Channel::Stderr);
            fitting.sort_by_key(|&attempt| printed != Ok(output(case, task.index, attempt, Channel::Stderr)));
        }
        match fitting.first() {
            Some(&attempt) => _ = standing.insert(task.index, attempt),
            None => verdict.wrongs.add("a task succeeds by an attempt that did not", case.describe(task)),
        }
    }
    standing
}

pub(super) fn judge(case: &Case, verdict: &mut Verdict) {
    for channel in CHANNELS {
        let mut all = Vec::new();
        for task in &case.job.tasks {
            let Some(&attempt) = case.standing.get(&task.index) else { continue };
            let expected = output(case, task.index, attempt, channel);
            verdict.bytes += expected.len() as u64;
            if let Err(fault) =
                from_api(case, task, channel).and_then(|found| compare_bytes(&found, &expected))
            {
                verdict.wrongs.add("the API gives a wrong log", format!("{}: {fault}", case.describe(task)));
            }
            all.extend(expected);
        }
        if case.standing.len() < case.job.tasks.len() {
            continue;
        }
        let mut logs = case.login.command(&case.login.home, 0o022);
        logs.args(["logs", &case.id]);
        if channel == Channel::Stderr {
            logs.arg("--stderr");
        }
        let printed = logs.output().unwrap();
        verdict.bytes += all.len() as u64;
        if !printed.status.success() {
            verdict.wrongs.add("`logs` fails", format!("{}: {}", case.id, printed.stderr.escape_ascii()));
        } else if let Err(fault) = compare_bytes(&printed.stdout, &all) {
            verdict.wrongs.add("`logs` prints the wrong output", format!("{}: {fault}", case.id));
        }
        if channel == Channel::Stdout {
            judge_run(case, &all, verdict);
        }
    }
}

fn judge_run(case: &Case, expected: &[u8], verdict: &mut Verdict) {
    let Some((ran, job)) = &case.diary.run else { return };
    let has_succeeded = job.summary.state == State::Succeeded;
    let detail = || format!("{}: {ran:?}", case.id);
    if ran.code == Some(0) {
        verdict.bytes += expected.len() as u64;
        if !has_succeeded {
            verdict.wrongs.add("`run` exits with 0 though its job has not succeeded", detail());
        } else if let Err(fault) = compare_bytes(&fs::read(case.diary.sweep.table()).unwrap(), expected) {
            verdict
                .wrongs
                .add("`run > file` exits with 0 over the wrong output", format!("{}: {fault}", detail()));
        }
        return;
    }
    // A retry by hand may come after `run` has streamed an attempt, or has taken its failure for the task's.
    let was_overtaken = case.diary.retries.contains(&State::Unreachable);
    let has_failed = job.summary.state.has_ended() && !has_succeeded;
    if !was_overtaken && !has_failed {
        verdict.wrongs.add("`run` fails though its job has not", detail());
    }
}

fn output(case: &Case, index: u32, attempt: u32, channel: Channel) -> Vec<u8> {
    case.diary.sweep.attempt(&case.id, index, attempt).output(channel)
}

fn from_api(case: &Case, task: &Task, channel: Channel) -> Result<Vec<u8>, String> {
    let id = JobRef { task: case.diary.sweep.is_array.then_some(task.index), ..case.job.summary.id.clone() };
    case.login.log(&id, &LogQuery { channel, ..LogQuery::default() }).map_err(|error| error.to_string())
}
