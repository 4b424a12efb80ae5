//! Sees off the processes that outlive a job's command, such as the `gzip` in `seq 9 > >(gzip > n.gz)`.
//!
//! They are watched for a moment at a time, for as long as any is at work or pauses. Then those that read a pipe are
//! spared while the others are stopped, since a `tee` ends only when the last writer to its pipe has gone.

use std::collections::BTreeSet;
use std::time::Duration;

use common::limits::{HELPER_IDLE_SECONDS, HELPER_WORK_SECONDS};
use common::{Exit, Note};

use super::Process;
use super::activity::{self, Activity, FileId, InputPipe};
use super::reaper::Leftover;
use crate::keeper::watch::{Stop, Watch};

const MOMENT: Duration = Duration::from_secs(HELPER_IDLE_SECONDS);
/// The pauses between glances double from the first to the last, since most helpers end at once.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LAST_PAUSE: Duration = Duration::from_millis(50);
/// How many programs a note names.
const NAMES: usize = 4;

/// `stdin` is the job's own standard input, which it is free to leave unread.
/// Returns why the run must be stopped, if its helpers do not end first.
pub(in crate::keeper) fn see_off(
    watch: &mut Watch,
    stop: &Stop,
    stdin: Option<FileId>,
    notes: &mut Vec<Note>,
) -> Option<Exit> {
    let deadline = watch.worked() + Duration::from_secs(HELPER_WORK_SECONDS);
    for spares_readers in [true, false] {
        let round = Round { stdin, spares_readers };
        let mut have_worked = BTreeSet::new();
        let (helpers, working) = loop {
            let (helpers, mut working) = match round.observe(watch, stop) {
                Ok(seen) => seen,
                Err(exit) => return Some(exit),
            };
            if helpers.is_empty() {
                return None;
            }
            have_worked.extend(working.iter().copied());
            let pausing = pausing(&helpers);
            let is_time_up = watch.worked() >= deadline || watch.is_out_of_time();
            if is_time_up || working.is_empty() && pausing.is_empty() {
                working.extend(pausing.intersection(&have_worked));
                break (helpers, working);
            }
        };
        let doomed = round.doomed(&helpers);
        if !working.is_empty() {
            notes.push(Note::HelpersCutOff { programs: names(&working) });
        } else if !doomed.is_empty() {
            notes.push(Note::HelpersStopped { programs: names(&doomed) });
        }
        watch.terminate_some(doomed);
    }
    None
}

struct Round {
    stdin: Option<FileId>,
    spares_readers: bool,
}

impl Round {
    /// Watches for one moment, or until all have ended. Returns those that are left, and which are at work.
    fn observe(&self, watch: &mut Watch, stop: &Stop) -> Result<(Vec<Leftover>, Vec<Process>), Exit> {
        let mut helpers = watch.leftovers();
        if helpers.is_empty() {
            return Ok(Default::default());
        }
        let (began, printed) = (watch.worked(), watch.printed());
        let (mut activity, mut pause) = (Activity::default(), FIRST_PAUSE);
        loop {
            activity.glance(helpers.iter().map(|helper| helper.process));
            if helpers.is_empty() || watch.worked() - began >= MOMENT {
                break;
            }
            if let Some(exit) = watch.linger(stop, pause) {
                return Err(exit);
            }
            pause = LAST_PAUSE.min(pause * 2);
            helpers = watch.leftovers();
        }
        let all = helpers.iter().map(|helper| helper.process);
        let mut working: Vec<_> = all.clone().filter(|&helper| self.is_working(helper, &activity)).collect();
        // Any of them may be the one that prints, or that waits to.
        if working.is_empty() && (watch.printed() > printed || watch.is_waiting_for_room()) {
            working.extend(all);
        }
        Ok((helpers, working))
    }

    fn is_working(&self, helper: Process, activity: &Activity) -> bool {
        if activity.has_worked(helper, MOMENT) {
            return true;
        }
        match self.input_pipe(helper) {
            Some(pipe) if pipe.has_unread_data() => true,
            // It will finish its file when its input ends.
            Some(_) if self.spares_readers => false,
            _ => activity::has_unfinished_file(helper),
        }
    }

    fn doomed(&self, helpers: &[Leftover]) -> Vec<Process> {
        let mut spared = BTreeSet::new();
        for &Leftover { process, is_shared } in helpers {
            if is_shared || self.spares_readers && self.input_pipe(process).is_some() {
                // A shell whose child was stopped would go on to its next command.
                spared.insert(process);
                spared.extend(process.descendants());
            }
        }
        helpers.iter().map(|helper| helper.process).filter(|helper| !spared.contains(helper)).collect()
    }

    fn input_pipe(&self, helper: Process) -> Option<InputPipe> {
        InputPipe::of(helper.id()).filter(|pipe| Some(pipe.id) != self.stdin)
    }
}

/// The helpers that sleep before their next step. A `sleep` has none itself, but the shell that waits for it may.
fn pausing(helpers: &[Leftover]) -> BTreeSet<Process> {
    let all = helpers.iter().map(|helper| helper.process);
    let asleep: BTreeSet<_> = all.clone().filter(|&helper| activity::is_pausing(helper)).collect();
    let has_next_step = |&helper: &Process| {
        if asleep.contains(&helper) {
            return helper.name().as_deref() != Some("sleep");
        }
        helper.descendants().iter().any(|child| *child != helper && asleep.contains(child))
    };
    if asleep.is_empty() { asleep } else { all.filter(has_next_step).collect() }
}

fn names(processes: &[Process]) -> Vec<String> {
    let names: BTreeSet<_> = processes.iter().filter_map(|process| process.name()).collect();
    names.into_iter().take(NAMES).collect()
}
