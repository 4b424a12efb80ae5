//! Learns how far each submitted run has come.
//!
//! Starts and ordinary ends show in the papers, and cost Slurm nothing. One `squeue` for all runs finds the rest.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use common::{Exit, Outcome, RunId, WallTime};

use super::calls::Listed;
use super::{Shepherd, Stage};
use crate::slurm::ending;
use crate::{KeeperEvent, keeper};

/// The least time between two listings of the papers, and what each run adds to it.
const GLANCE: Duration = Duration::from_millis(100);
const GLANCE_PER_RUN: Duration = Duration::from_millis(2);
/// While no job can be about to start or end soon, listings slow down to this.
const SLOW_GLANCE: Duration = Duration::from_secs(1);
/// How long a submit whose reply was lost may take to show in the queue.
const SETTLING: Duration = Duration::from_secs(30);
/// How long an outcome may take to show on a shared file system, once its job has ended.
const LAG: Duration = Duration::from_secs(3);
/// A job that Slurm has not looked at for so long counts as held up.
const UNSEEN: Duration = Duration::from_secs(5);
/// Failed launches in a row that are put down to a node, once a launch has worked.
const LENIENCE: u32 = 100;

impl Shepherd {
    /// Finds the runs that nodes have taken, and those that have ended in a way that needs no word from Slurm.
    pub(super) fn glance(&mut self) {
        let mut all = self.papers.list().unwrap_or_default();
        // After the listing, so that what a node wrote before its outcome shows too.
        self.papers.refresh_spool();
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let Some(found) = all.remove(&id.to_string()) else { continue };
            let Some((at, run)) = found.taken.zip(self.runs.get_mut(&id)) else { continue };
            if matches!(run.stage, Stage::Sent) {
                run.enter(Stage::Taken(at));
                (run.launch, self.lenience) = (found.launch, LENIENCE);
                self.events.push(KeeperEvent::Started(id, at));
            }
            let outcome =
                (found.has_exit && matches!(run.stage, Stage::Taken(_))).then(|| self.papers.outcome(id));
            match outcome.and_then(Result::ok).flatten() {
                Some(outcome) if !ending::is_suspect(&outcome.exit) => self.end(id, outcome),
                Some(outcome) if run.is_cancelled => {
                    self.end(id, Outcome { exit: Exit::Cancelled, ..outcome })
                }
                _ => {}
            }
        }
        let pause = (self.stirred.elapsed() / 10).clamp(GLANCE, SLOW_GLANCE);
        self.next_glance = Instant::now() + pause.max(GLANCE_PER_RUN * self.runs.len() as u32);
    }

    pub(super) fn reconcile(&mut self, asked: Instant, mut jobs: BTreeMap<String, Listed>) {
        self.is_held_up = false;
        self.glance();
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let Some(run) = self.runs.get_mut(&id).filter(|run| !matches!(run.stage, Stage::Ended)) else {
                continue;
            };
            let listed = jobs.remove(&id.to_string());
            // The answer may be older than the run's submit, or its start.
            if run.since >= asked || !matches!(run.stage, Stage::Sent | Stage::Taken(_)) {
                continue;
            }
            run.job = run.job.or(listed.as_ref().map(|listed| listed.job));
            let Listed { job, state, reason } = listed.unwrap_or_default();
            let is_over = state.is_empty() || ending::is_final(&state);
            self.doomed.extend((run.is_cancelled && !is_over).then_some(job));
            match run.stage {
                Stage::Sent if run.job.is_none() && asked - run.since < SETTLING => {}
                Stage::Sent if is_over => {
                    // Its id may be another job's by now.
                    run.job = None;
                    match ending::before_start(&state, &self.papers.log(id)) {
                        Exit::NotStarted(_) if self.lenience > 0 => {
                            self.lenience -= 1;
                            self.give_up(id, Exit::Returned);
                        }
                        exit => self.give_up(id, exit),
                    }
                }
                Stage::Sent if state == "PENDING" && (reason != "None" || asked - run.since > UNSEEN) => {
                    self.park(id, format!("Slurm has it as job {job} ({reason})"));
                }
                // One that Slurm has requeued would find its launch gone.
                Stage::Taken(at) if is_over || state == "PENDING" => self.conclude(id, at, &state),
                _ => {}
            }
        }
        // One that runs finds nothing to take, and ends by itself.
        let strays: Vec<_> =
            jobs.values().filter(|listed| listed.state == "PENDING").map(|listed| listed.job).collect();
        self.may_have_strays |= !strays.is_empty();
        self.doomed.extend(strays);
    }

    /// The batch job of a run that had started is over.
    fn conclude(&mut self, id: RunId, started: WallTime, state: &str) {
        let (Some(run), Ok(seen)) = (self.runs.get_mut(&id), self.papers.outcome(id)) else { return };
        self.papers.refresh_spool();
        if seen.is_none() && run.over.get_or_insert_with(Instant::now).elapsed() < LAG {
            return;
        }
        let exit = match seen.as_ref().map(|outcome| outcome.exit.clone()) {
            Some(exit) if !ending::is_suspect(&exit) => exit,
            _ if run.is_cancelled => Exit::Cancelled,
            exit => ending::after_start(state, &self.papers.log(id), exit),
        };
        self.may_have_strays |= state == "PENDING";
        let outcome = match seen {
            Some(outcome) => Outcome { exit, ..outcome },
            None => keeper::salvage(&self.papers.dirs, id, started, exit),
        };
        self.end(id, outcome);
    }
}
