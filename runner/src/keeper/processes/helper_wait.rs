//! Waits for or stops helpers: the processes that outlive a job's command, such as `gzip` in `seq 9 > >(gzip > n.gz)`.
//!
//! They are observed for one period at a time, as long as any works or pauses. Then those that read a pipe are
//! spared while the others are stopped, since a `tee` ends only when the last writer to its pipe has gone.

use std::collections::BTreeSet;
use std::time::Duration;

use common::limits::{HELPER_IDLE_SECONDS, HELPER_WORK_SECONDS};
use common::{Exit, Note};

use super::ProcessIdentity;
use super::activity::{self, ActivityTracker, FileId, InputPipe};
use super::proc_files::bytes_written;
use super::reaper::LeftoverProcess;
use crate::keeper::run_control::RunControl;
use crate::keeper::supervisor::RunSupervisor;

const OBSERVATION_PERIOD: Duration = Duration::from_secs(HELPER_IDLE_SECONDS);
/// The pauses between samples double from the first to the last, since most helpers end at once.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LAST_PAUSE: Duration = Duration::from_millis(50);
/// How many programs a note names.
const MAX_NAMES_IN_NOTE: usize = 4;

/// `stdin` is the job's own standard input, which it is free to leave unread.
/// Returns why the run must be stopped, if its helpers do not end first.
pub(in crate::keeper) fn wait_for_helpers(
    supervisor: &mut RunSupervisor,
    control: &RunControl,
    stdin: Option<FileId>,
    notes: &mut Vec<Note>,
) -> Option<Exit> {
    let deadline = supervisor.worked() + Duration::from_secs(HELPER_WORK_SECONDS);
    for spares_readers in [true, false] {
        let round = HelperWaitRound { stdin, spares_readers };
        let mut have_worked = BTreeSet::new();
        let (helpers, working) = loop {
            let ObservedHelpers { helpers, mut working, pausing } = match round.observe(supervisor, control) {
                Ok(seen) => seen,
                Err(exit) => return Some(exit),
            };
            if helpers.is_empty() {
                return None;
            }
            have_worked.extend(working.iter().copied());
            let is_time_up = supervisor.worked() >= deadline || supervisor.is_out_of_time();
            if is_time_up || working.is_empty() && pausing.is_empty() {
                // One that has written, and sleeps before its next step, is partway through its work.
                let has_begun =
                    |helper: &ProcessIdentity| have_worked.contains(helper) || bytes_written(*helper) > 0;
                working.extend(pausing.into_iter().filter(has_begun));
                break (helpers, working);
            }
        };
        let helpers_to_stop = round.helpers_to_stop(&helpers);
        if !working.is_empty() {
            notes.push(Note::HelpersCutOff { programs: names(&working) });
        } else if !helpers_to_stop.is_empty() {
            notes.push(Note::HelpersStopped { programs: names(&helpers_to_stop) });
        }
        supervisor.terminate_some(helpers_to_stop);
    }
    None
}

/// One of the two rounds of waiting. The first spares the helpers that read a pipe, and the second does not.
struct HelperWaitRound {
    stdin: Option<FileId>,
    spares_readers: bool,
}

/// What one period of observation has shown.
#[derive(Default)]
struct ObservedHelpers {
    /// The helpers that are left.
    helpers: Vec<LeftoverProcess>,
    working: Vec<ProcessIdentity>,
    /// Those that paused at any time in the period. One that woke just at its end has yet to take its next step.
    pausing: BTreeSet<ProcessIdentity>,
}

impl HelperWaitRound {
    /// Observes for one period, or until all have ended.
    fn observe(&self, supervisor: &mut RunSupervisor, control: &RunControl) -> Result<ObservedHelpers, Exit> {
        let mut helpers = supervisor.leftovers();
        if helpers.is_empty() {
            return Ok(Default::default());
        }
        let (began, printed) = (supervisor.worked(), supervisor.printed());
        let (mut activity, mut pause) = (ActivityTracker::default(), FIRST_PAUSE);
        let mut pausing = BTreeSet::new();
        loop {
            activity.sample(helpers.iter().map(|helper| helper.process));
            pausing.extend(pausing_now(&helpers));
            if helpers.is_empty() || supervisor.worked() - began >= OBSERVATION_PERIOD {
                break;
            }
            if let Some(exit) = supervisor.copy_output_for(control, pause) {
                return Err(exit);
            }
            pause = LAST_PAUSE.min(pause * 2);
            helpers = supervisor.leftovers();
        }
        let all = helpers.iter().map(|helper| helper.process);
        let mut working: Vec<_> = all.clone().filter(|&helper| self.is_working(helper, &activity)).collect();
        // Any of them may be the one that prints, or that waits to.
        if working.is_empty() && (supervisor.printed() > printed || supervisor.is_waiting_for_room()) {
            working.extend(all);
        }
        pausing.retain(|&process| helpers.iter().any(|helper| helper.process == process));
        Ok(ObservedHelpers { helpers, working, pausing })
    }

    fn is_working(&self, helper: ProcessIdentity, activity: &ActivityTracker) -> bool {
        if activity.has_worked(helper, OBSERVATION_PERIOD) {
            return true;
        }
        match self.input_pipe(helper) {
            Some(pipe) if pipe.has_unread_data() => true,
            // It will finish its file when its input ends.
            Some(_) if self.spares_readers => false,
            _ => activity::has_unfinished_file(helper),
        }
    }

    fn helpers_to_stop(&self, helpers: &[LeftoverProcess]) -> Vec<ProcessIdentity> {
        let mut spared = BTreeSet::new();
        for &LeftoverProcess { process, is_shared } in helpers {
            if is_shared || self.spares_readers && self.input_pipe(process).is_some() {
                // A shell whose child was stopped would go on to its next command.
                spared.insert(process);
                spared.extend(process.descendants());
            }
        }
        helpers.iter().map(|helper| helper.process).filter(|helper| !spared.contains(helper)).collect()
    }

    fn input_pipe(&self, helper: ProcessIdentity) -> Option<InputPipe> {
        InputPipe::of(helper.id()).filter(|pipe| Some(pipe.id) != self.stdin)
    }
}

/// The helpers that sleep before their next step. A `sleep` has none itself, but the shell that waits for it may.
fn pausing_now(helpers: &[LeftoverProcess]) -> BTreeSet<ProcessIdentity> {
    let all = helpers.iter().map(|helper| helper.process);
    let asleep: BTreeSet<_> = all.clone().filter(|&helper| activity::is_pausing(helper)).collect();
    let has_next_step = |&helper: &ProcessIdentity| {
        if asleep.contains(&helper) {
            return helper.name().as_deref() != Some("sleep");
        }
        helper.descendants().iter().any(|child| *child != helper && asleep.contains(child))
    };
    if asleep.is_empty() { asleep } else { all.filter(has_next_step).collect() }
}

fn names(processes: &[ProcessIdentity]) -> Vec<String> {
    let names: BTreeSet<_> = processes.iter().filter_map(|process| process.name()).collect();
    names.into_iter().take(MAX_NAMES_IN_NOTE).collect()
}
