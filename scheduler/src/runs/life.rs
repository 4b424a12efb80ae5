//! A run from its claim to its origin's confirmation, across the deaths of agent and keeper.

use std::collections::BTreeSet;

use common::message::{HandoffMessage, Message, RunUpdate};
use common::{Exit, Outcome, RunId, SiteId, WallTime};
use uuid::Uuid;

use super::{Preemption, Run, RunPhase};
use crate::{Effect, KeeperState, Site};

const WENT_BACK: &str = "its site's store went back in time, so it may have run";

impl Site {
    /// Adopts what the keeper has, and settles each claim that it does not know.
    pub(crate) fn keeper_up(&mut self, state: KeeperState) {
        self.runs.keeper = Some(state.journal_id);
        let known: BTreeSet<_> =
            state.running.iter().map(|(id, _)| id).chain(&state.waiting).copied().collect();
        let is_older = |run: &Run| matches!(run.row.phase, RunPhase::Claimed { journal_id } if state.older.contains(&journal_id));
        self.runs.with_older_keepers =
            known.iter().copied().filter(|id| self.runs.all.get(id).is_some_and(is_older)).collect();
        state.waiting.into_iter().for_each(|id| _ = self.adopt_run(id));
        for (id, at) in state.running {
            self.run_started(id, at);
            self.repeat_preemption(id);
        }
        state.ended.into_iter().for_each(|(id, outcome)| self.run_ended(id, outcome));
        for id in self.runs.claimed.keys().filter(|id| !known.contains(id)).copied().collect::<Vec<_>>() {
            let run = &self.runs.all[&id];
            let exit = match run.row.phase {
                RunPhase::Claimed { journal_id } if journal_id.is_nil() => Exit::Lost(WENT_BACK.into()),
                _ if !(self.runs.is_claimed(id) || is_older(run)) || run.started.is_some() => {
                    Exit::Lost("its machine or its keeper went down, so it may have run".into())
                }
                _ if run.cancelling => Exit::Cancelled,
                // The claim stays on disk, since a start for it may still be on its way out.
                _ => {
                    self.runs.change_phase(self.now.time, id, RunPhase::Queued);
                    continue;
                }
            };
            self.end_run(id, Outcome::bare(exit));
        }
    }

    /// The keeper has this run, and it has not ended.
    fn adopt_run(&mut self, id: RunId) -> Option<&mut Run> {
        // The store has lost this run's claim, and with it which GPUs it holds.
        if self.runs.all.get(&id).is_some_and(|run| run.row.phase == RunPhase::Queued) {
            self.end_run(id, Outcome::bare(Exit::Lost(WENT_BACK.into())));
        }
        // A run that the store has forgotten, or that was given up for lost, would hold cores unseen.
        let run = self.runs.all.get_mut(&id);
        if run.as_ref().is_none_or(|run| run.cancelling || matches!(run.row.phase, RunPhase::Ended(_))) {
            self.out.once_durable(Effect::Stop(id));
        }
        run
    }

    pub(crate) fn run_parked(&mut self, id: RunId, why: String) {
        if self.runs.is_claimed(id)
            && let Some(run) = self.runs.all.get_mut(&id)
        {
            run.parked = Some(why);
            self.report_run(id);
        }
    }

    /// A task of this site's waits for the shortage to end. A guest goes back, since it may do better elsewhere.
    pub(crate) fn run_short(&mut self, id: RunId, cause: String) {
        if id.origin == self.me {
            self.run_parked(id, cause);
        } else if self.runs.is_claimed(id) {
            self.out.promise(id.origin, HandoffMessage::Short(id.ticket, cause));
            self.withdraw_run(id);
        }
    }

    pub(crate) fn withdraw_run(&mut self, id: RunId) {
        match self.runs.all.get(&id).filter(|run| run.started.is_none()).map(|run| &run.row.phase) {
            Some(RunPhase::Queued) => self.end_run(id, Outcome::bare(Exit::Returned)),
            // Behind its start, which may still be on its way out.
            Some(RunPhase::Claimed { .. }) => self.out.once_durable(Effect::Withdraw(id)),
            Some(RunPhase::Ended(_)) | None => {}
        }
    }

    pub(crate) fn run_started(&mut self, id: RunId, at: WallTime) {
        let Some(run) = self.adopt_run(id) else { return };
        (run.started, run.parked) = (Some(at), None);
        if let Some(claim) = self.runs.claimed.get_mut(&id) {
            (claim.since, claim.earlier) = (self.now.time, self.now.wall - at);
        }
        // Only now can it be suspended.
        self.runs.version += u64::from(self.is_shared());
        self.report_run(id);
    }

    pub(crate) fn run_ended(&mut self, id: RunId, mut outcome: Outcome) {
        let is_evicted = |run: &Run| run.row.preemption == Some(Preemption::Evicted) && !run.cancelling;
        if outcome.exit == Exit::Cancelled && self.runs.all.get(&id).is_some_and(is_evicted) {
            outcome.exit = Exit::Preempted;
        }
        if outcome.started.is_some() {
            self.runs.flowed = self.now.time;
        }
        match self.runs.all.get(&id).map(|run| &run.row.phase) {
            None => self.out.once_durable(Effect::Forget(id)),
            Some(RunPhase::Ended(_)) => {}
            Some(_) => self.end_run(id, outcome),
        }
    }

    pub(crate) fn cancel_run(&mut self, id: RunId) {
        let Some(run) = self.runs.all.get_mut(&id) else { return self.account_for(id) };
        match run.row.phase {
            RunPhase::Queued => self.end_run(id, Outcome::bare(Exit::Cancelled)),
            RunPhase::Claimed { .. } if !std::mem::replace(&mut run.cancelling, true) => match run.started {
                // It may be what is filling the disk, so this waits for no write.
                Some(_) => self.out.at_once(Effect::Stop(id)),
                None => self.out.once_durable(Effect::Stop(id)),
            },
            RunPhase::Claimed { .. } | RunPhase::Ended(_) => {}
        }
    }

    /// The origin believes that this site has the run.
    pub(crate) fn account_for(&mut self, id: RunId) {
        if !self.runs.has(id) {
            let outcome =
                Outcome::bare(Exit::Lost("its site has no record of it: a store went back in time".into()));
            self.out.promise(id.origin, HandoffMessage::News(id.ticket, RunUpdate::Ended(outcome)));
        }
    }

    pub(crate) fn forget_run(&mut self, id: RunId) {
        if self.runs.remove_ended(&mut self.out, id) {
            self.out.in_time(Effect::Forget(id));
        }
    }

    pub(crate) fn repeat_to_origin(&mut self, origin: SiteId) {
        self.runs.of(origin).into_iter().for_each(|id| self.report_run(id));
    }

    pub(crate) fn evict_guests_of(&mut self, origin: SiteId) {
        for id in self.runs.of(origin) {
            self.cancel_run(id);
            self.forget_run(id);
        }
    }

    /// The store went back in time, so nothing proves that a run here has not started.
    pub(crate) fn distrust_runs(&mut self) {
        if self.runs.keeper.is_some() {
            // The keeper has answered for the claims already.
            for id in self.runs.queued.clone() {
                self.end_run(id, Outcome::bare(Exit::Lost(WENT_BACK.into())));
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

    pub(super) fn end_run(&mut self, id: RunId, outcome: Outcome) {
        self.runs.set_phase(self.now.time, &mut self.out, id, RunPhase::Ended(outcome));
        if id.origin == self.me || self.is_peer(id.origin) {
            self.report_run(id)
        } else {
            self.forget_run(id)
        }
    }

    pub(super) fn report_run(&mut self, id: RunId) {
        let run = &self.runs.all[&id];
        match (&run.row.phase, run.started) {
            (RunPhase::Ended(outcome), _) => {
                let news = HandoffMessage::News(id.ticket, RunUpdate::Ended(outcome.clone()));
                // With tasks queued, the next batch of them is about to be written.
                if self.runs.held.cores > self.config.capacity.resources.cores {
                    self.out.promise_in_time(id.origin, news);
                } else {
                    self.out.promise(id.origin, news);
                }
            }
            (_, Some(at)) => {
                let is_suspended = run.row.preemption == Some(Preemption::Suspended);
                let news = HandoffMessage::News(
                    id.ticket,
                    if is_suspended {
                        RunUpdate::Suspended(at, run.row.suspension.clone())
                    } else {
                        RunUpdate::Started(at)
                    },
                );
                // Its claim was durable before it started, so this news waits for nothing.
                if id.origin == self.me {
                    self.out.promise(self.me, news)
                } else {
                    self.out.send(id.origin, Message::Handoff(news))
                }
            }
            (_, None) => {
                if let Some(why) = run.parked.clone() {
                    self.out.promise(id.origin, HandoffMessage::News(id.ticket, RunUpdate::Parked(why)));
                }
            }
        }
    }
}
