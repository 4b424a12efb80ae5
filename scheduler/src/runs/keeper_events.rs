//! What the keeper reports of each run, and what becomes of runs when the agent or the keeper dies.

use std::collections::BTreeSet;

use common::cause::{EvictionCause, LossCause, StartDelay};
use common::{Exit, Note, Outcome, Output, RunId, WallTime};
use uuid::Uuid;

use super::run_table::{HostedRun, Preemption, RunPhase};
use crate::outbox::When;
use crate::{Effect, KeeperState, Site};

impl Site {
    /// Adopts what the keeper has, and settles each claim that it does not know.
    pub(crate) fn keeper_up(&mut self, state: KeeperState) {
        self.runs.keeper = Some(state.journal_id);
        let known: BTreeSet<_> =
            state.running.iter().map(|(id, _)| id).chain(&state.waiting).copied().collect();
        let is_older = |run: &HostedRun| matches!(run.row.phase, RunPhase::Claimed { journal_id } if state.older.contains(&journal_id));
        self.runs.with_older_keepers =
            known.iter().copied().filter(|id| self.runs.all.get(id).is_some_and(is_older)).collect();
        for id in state.waiting {
            self.adopt_run(id);
        }
        for (id, at) in state.running {
            self.run_started(id, at);
            self.repeat_preemption(id);
        }
        for (id, outcome) in state.ended {
            self.run_ended(id, outcome);
        }
        for id in self.runs.claimed.keys().filter(|id| !known.contains(id)).copied().collect::<Vec<_>>() {
            let run = &self.runs.all[&id];
            let exit = match run.row.phase {
                RunPhase::Claimed { journal_id } if journal_id.is_nil() => {
                    Exit::lost(LossCause::RolledBackAtSite)
                }
                _ if !(self.runs.is_claimed(id) || is_older(run)) || run.started.is_some() => {
                    Exit::lost(LossCause::UnknownToKeeper)
                }
                _ if run.cancelling => Exit::Cancelled,
                _ if run.row.eviction.is_some() => Exit::Returned,
                // The claim stays on disk, since a start for it may still be on its way out.
                _ => {
                    self.runs.change_phase(self.now.time, id, RunPhase::Queued);
                    continue;
                }
            };
            self.end_run(id, Outcome::bare(exit));
        }
    }

    /// Takes note that the keeper has this run, and stops it if it is not wanted.
    fn adopt_run(&mut self, id: RunId) -> Option<&mut HostedRun> {
        // The store has lost this run's claim, and with it which GPUs it holds.
        if self.runs.all.get(&id).is_some_and(|run| run.row.phase == RunPhase::Queued) {
            self.end_run(id, Outcome::bare(Exit::lost(LossCause::RolledBackAtSite)));
        }
        // A run that the store has forgotten, or that was given up for lost, would hold cores unseen.
        let run = self.runs.all.get_mut(&id);
        if run.as_ref().is_none_or(|run| run.is_unwanted() || matches!(run.row.phase, RunPhase::Ended(_))) {
            self.out.emit(Effect::Stop(id), When::Durable);
        }
        run
    }

    pub(crate) fn run_parked(&mut self, id: RunId, why: StartDelay) {
        if self.runs.is_claimed(id)
            && let Some(run) = self.runs.all.get_mut(&id)
        {
            run.parked = Some(Box::new(why));
            self.report_run(id);
        }
    }

    pub(crate) fn run_started(&mut self, id: RunId, at: WallTime) {
        let Some(run) = self.adopt_run(id) else { return };
        run.started = Some(at);
        run.parked = None;
        if let Some(claim) = self.runs.claimed.get_mut(&id) {
            claim.since = self.now.time;
            claim.earlier = self.now.wall - at;
        }
        // Only now can it be suspended, which matters to the plan of a site that shares its cores.
        if self.uses_sharing_policy() || !self.runs.promised.is_empty() {
            self.runs.version += 1;
        }
        self.report_run(id);
    }

    pub(crate) fn run_ended(&mut self, id: RunId, mut outcome: Outcome) {
        if outcome.exit == Exit::Cancelled
            && let Some(run) = self.runs.all.get(&id)
        {
            outcome.exit = exit_when_stopped(run, outcome.started.or(run.started).is_some());
        }
        if outcome.started.is_some() {
            self.runs.last_turnover = self.now.time;
        }
        match self.runs.all.get(&id).map(|run| &run.row.phase) {
            None => self.out.emit(Effect::Forget(id), When::Durable),
            // An agent may have died before it had the keeper delete the files.
            Some(RunPhase::Ended(_)) if self.runs.is_cleared(id) => {
                self.out.emit(Effect::Forget(id), When::Durable)
            }
            Some(RunPhase::Ended(_)) => {}
            Some(_) => self.end_run(id, outcome),
        }
    }

    /// The store went back in time, so nothing proves that a run here has not started. Those in doubt end as lost.
    pub(crate) fn distrust_runs(&mut self) {
        if self.runs.keeper.is_some() {
            // The keeper has answered for the claims already.
            for id in self.runs.queued.clone() {
                self.end_run(id, Outcome::bare(Exit::lost(LossCause::RolledBackAtSite)));
            }
        } else {
            for id in self.runs.queued.iter().chain(self.runs.claimed.keys()).copied().collect::<Vec<_>>() {
                self.runs.set_phase(
                    self.now.time,
                    &mut self.out,
                    id,
                    RunPhase::Claimed { journal_id: Uuid::nil() },
                );
            }
        }
    }

    pub(crate) fn end_run(&mut self, id: RunId, mut outcome: Outcome) {
        let is_cleared = self.runs.is_cleared(id);
        if is_cleared {
            drop_results(&mut outcome);
        }
        self.runs.set_phase(self.now.time, &mut self.out, id, RunPhase::Ended(outcome));
        if is_cleared {
            self.out.emit(Effect::Forget(id), When::Durable);
        }
        if id.origin == self.me || self.is_peer(id.origin) {
            self.report_run(id)
        } else {
            self.forget_run(id)
        }
    }
}

/// The keeper reports any run that it was told to stop as cancelled. This says why it was told.
fn exit_when_stopped(run: &HostedRun, has_started: bool) -> Exit {
    match (run.row.eviction, run.row.preemption) {
        _ if run.cancelling => Exit::Cancelled,
        (Some(cause), _) if has_started => Exit::Evicted(cause),
        (Some(_), _) => Exit::Returned,
        (None, Some(Preemption::Stopped)) => Exit::Preempted,
        (None, _) => Exit::Cancelled,
    }
}

/// Makes an outcome say that the output and files on the disk are gone. Without them, it is no success.
fn drop_results(outcome: &mut Outcome) {
    if let Output::Spooled { .. } = outcome.output {
        if outcome.exit == Exit::Code(0) {
            outcome.exit = Exit::Evicted(EvictionCause::Cleared);
        }
        outcome.output = Output::default();
        outcome.add_note(Note::ClearedByOwner);
    }
}
