//! A task's phases, and every transition between them.
//!
//! ```text
//! Waiting -> Offered -> Placed -> (Undecided) -> (Landing) -> Ended
//!    |                    ^
//!    +------ at home -----+
//! ```
//!
//! A task waits again only on its site's word that the attempt never started, or for a new attempt. Only a
//! [`WaitingTask`] can be offered or placed, and no other module can set the phase. So an attempt starts once
//! and moves once.

use std::sync::Arc;

use common::cause::EvictionCause;
use common::message::Attempt;
use common::{Exit, SiteId, Ticket, WallTime};
use policy::MoveEstimate;
use serde::{Deserialize, Serialize};

use super::{EndState, Landing, StagedFiles, TaskEnd};

/// One task of a job, as its origin stores it.
///
/// A task has one attempt at a time, each at one site under one [`Ticket`]. An attempt whose site is out of reach
/// may be abandoned for a new one, and can still succeed first. The first success is the task's result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    phase: TaskPhase,
    /// Attempts that have been given a site. A refused offer does not count.
    pub attempts: u32,
    /// Those of them that were given back or cancelled before their start.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub unstarted: u32,
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub retries_used: u32,
    /// Earlier attempts that were abandoned while their site was out of reach.
    #[serde(rename = "stale", default, skip_serializing_if = "super::job::is_default")]
    pub abandoned: Vec<(SiteId, Attempt)>,
    /// Why the latest attempt was offered to another site, if it was.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub moved: Option<MoveReason>,
    /// The prediction on which it went to this site, or stayed at home though this site had room.
    #[serde(rename = "weighed", default, skip_serializing_if = "super::job::is_default")]
    pub move_estimate: Option<Arc<(SiteId, MoveEstimate)>>,
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub evictions: Option<Box<Evictions>>,
}

/// How often a task has run again after an eviction, with the site and the cause of the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evictions {
    pub count: u32,
    pub site: SiteId,
    pub cause: EvictionCause,
}

/// Where a task is between its submit and its end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskPhase {
    /// It is in the queue. It is `homebound` if another site could not start it, so that it may not move again.
    Waiting {
        homebound: bool,
    },
    /// It is on offer. The other site may or may not have it, and only that site's answer can tell.
    Offered {
        site: SiteId,
        ticket: Ticket,
        offer: Ticket,
        generation: u64,
        cancelling: bool,
    },
    /// Another site has accepted it, or this one has claimed it.
    Placed {
        site: SiteId,
        ticket: Ticket,
        started: Option<WallTime>,
        cancelling: bool,
    },
    /// Its latest attempt has ended like this, without success, but an abandoned one may still succeed.
    Undecided(Box<TaskEnd>),
    /// How it ends is settled, and its files are being put in their place.
    Landing(Box<Landing>),
    Ended(TaskEnd),
}

/// A task's state as its owner sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskStage {
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Lost,
}

/// Why an attempt was offered to another site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MoveReason {
    Pinned,
    Reserved,
    HomeBusy,
    HomeDraining,
    HomeUnfit,
    /// It was given back, and then claimed at home, so it may not move again.
    Spent,
}

impl Task {
    pub fn phase(&self) -> &TaskPhase {
        &self.phase
    }

    /// How the task ended, if it has.
    pub fn end(&self) -> Option<&TaskEnd> {
        match &self.phase {
            TaskPhase::Ended(end) => Some(end),
            _ => None,
        }
    }

    /// The current attempt, given the task's index and the attempt's ticket.
    pub fn attempt(&self, index: u32, ticket: Ticket) -> Attempt {
        Attempt { ticket, index, number: self.attempts, unstarted: self.unstarted }
    }

    /// The attempt that has this ticket, be it the current one or an abandoned one.
    pub(crate) fn attempt_under(&self, index: u32, ticket: Ticket) -> Attempt {
        let earlier =
            self.abandoned.iter().map(|&(_, attempt)| attempt).find(|attempt| attempt.ticket == ticket);
        earlier.unwrap_or(self.attempt(index, ticket))
    }

    /// The number of the attempt whose output is the task's: the one that stands, or until one does, the latest.
    pub fn standing_attempt(&self) -> u32 {
        let end = match &self.phase {
            TaskPhase::Ended(end) => end,
            TaskPhase::Landing(landing) => &landing.end,
            _ => return self.attempts,
        };
        end.attempt.map_or(self.attempts, |(number, _)| number)
    }

    /// The sites on whose word its end depends.
    pub fn awaited_sites(&self) -> impl Iterator<Item = SiteId> + '_ {
        let earlier = if let TaskPhase::Undecided(_) = self.phase { &self.abandoned[..] } else { &[] };
        earlier.iter().map(|&(site, _)| site).chain(self.placement().map(|(site, _)| site))
    }

    pub fn stage(&self) -> TaskStage {
        match &self.phase {
            TaskPhase::Placed { started: Some(_), .. } | TaskPhase::Undecided(_) | TaskPhase::Landing(_) => {
                TaskStage::Running
            }
            TaskPhase::Ended(end) => end.stage(),
            _ => TaskStage::Pending,
        }
    }

    /// The site that has or may have the current attempt, and the attempt's ticket.
    pub fn placement(&self) -> Option<(SiteId, Ticket)> {
        match self.phase {
            TaskPhase::Offered { site, ticket, .. } | TaskPhase::Placed { site, ticket, .. } => {
                Some((site, ticket))
            }
            TaskPhase::Waiting { .. }
            | TaskPhase::Undecided(_)
            | TaskPhase::Landing(_)
            | TaskPhase::Ended(_) => None,
        }
    }

    pub fn is_cancelling(&self) -> bool {
        matches!(
            self.phase,
            TaskPhase::Offered { cancelling: true, .. } | TaskPhase::Placed { cancelling: true, .. }
        )
    }

    pub(crate) fn eviction_count(&self) -> u32 {
        self.evictions.as_ref().map_or(0, |evictions| evictions.count)
    }

    pub(crate) fn tickets(&self) -> impl Iterator<Item = (SiteId, Ticket)> + '_ {
        self.abandoned.iter().map(|(site, attempt)| (*site, attempt.ticket)).chain(self.placement())
    }
}

/// The transitions. They change a copy of the task, which the caller then gives to the job table.
impl Task {
    /// A task that has no row. It waits, unless all such tasks of its job have ended with `end`.
    pub(crate) fn untouched(end: Option<TaskEnd>) -> Self {
        let phase = end.map_or(TaskPhase::Waiting { homebound: false }, TaskPhase::Ended);
        Self {
            phase,
            attempts: 0,
            unstarted: 0,
            retries_used: 0,
            abandoned: Vec::new(),
            moved: None,
            move_estimate: None,
            evictions: None,
        }
    }

    /// Returns `None` unless the task waits.
    pub(super) fn into_waiting(self) -> Option<WaitingTask> {
        matches!(self.phase, TaskPhase::Waiting { .. }).then_some(WaitingTask(self))
    }

    /// The site that was offered the attempt has it, and has `started` it or not. Returns whether that is news.
    pub(crate) fn confirm_placed(&mut self, started: Option<WallTime>) -> bool {
        let Some((site, ticket)) = self.placement() else { return false };
        let placed = TaskPhase::Placed { site, ticket, started, cancelling: self.is_cancelling() };
        let is_news = self.phase != placed;
        self.phase = placed;
        is_news
    }

    /// The attempt's site has said that it will never start it, so the attempt does not count.
    pub(crate) fn take_back(&mut self, homebound: bool) {
        debug_assert!(self.placement().is_some(), "only an attempt that has a site can be taken back");
        self.attempts -= 1;
        self.phase = if self.is_cancelling() {
            TaskPhase::Ended(TaskEnd::new(Exit::Cancelled))
        } else {
            TaskPhase::Waiting { homebound }
        };
    }

    /// The attempt's site has given it back unstarted. An attempt that `has_moved` is over, since it cannot move
    /// again, but the next one costs no retry.
    pub(crate) fn take_back_returned(&mut self, has_moved: bool) {
        self.take_back(self.moved == Some(MoveReason::Spent));
        if has_moved {
            self.attempts += 1;
            self.unstarted += 1;
        }
    }

    /// Ends a waiting task. A task that has a site is only marked, since that site must say how it ended.
    pub(crate) fn cancel(&mut self) {
        match &mut self.phase {
            TaskPhase::Offered { cancelling, .. } | TaskPhase::Placed { cancelling, .. } => {
                *cancelling = true
            }
            TaskPhase::Waiting { .. } => self.phase = TaskPhase::Ended(TaskEnd::new(Exit::Cancelled)),
            TaskPhase::Undecided(_) | TaskPhase::Landing(_) | TaskPhase::Ended(_) => {}
        }
    }

    /// The latest attempt has ended without success, and the task uses a retry.
    pub(crate) fn retry(&mut self) {
        self.retries_used += 1;
        self.phase = TaskPhase::Waiting { homebound: false };
    }

    /// `site` has evicted the latest attempt, and the task waits for another. That uses a retry unless it `is_free`.
    pub(crate) fn rerun_after_eviction(&mut self, site: SiteId, cause: EvictionCause, is_free: bool) {
        self.evictions = Some(Evictions { count: self.eviction_count() + 1, site, cause }.into());
        self.retries_used += u32::from(!is_free);
        self.phase = TaskPhase::Waiting { homebound: false };
    }

    /// Waits for a new attempt while the current one is out of reach. That one may still succeed first.
    pub(crate) fn abandon_attempt(&mut self, index: u32) {
        self.list_attempt_as_abandoned(index);
        self.phase = TaskPhase::Waiting { homebound: false };
    }

    /// The latest attempt has ended with `failure`, but an abandoned one may still succeed.
    pub(crate) fn await_abandoned_attempts(&mut self, failure: TaskEnd) {
        self.phase = TaskPhase::Undecided(failure.into());
    }

    /// Settles how the task ends. It lands first if there are files to move into place, or to delete.
    pub(crate) fn decide_end(&mut self, end: TaskEnd, staged: Option<StagedFiles>) {
        let losers: Vec<_> = self.abandoned.drain(..).map(|(_, attempt)| attempt).collect();
        // A transfer that a crash cut short leaves a hidden folder, which only a repeat of that transfer replaces.
        let may_have_leftovers = self.attempts > self.unstarted + 1 || end.ending == EndState::Lost;
        self.phase = if staged.is_some() || !losers.is_empty() || may_have_leftovers {
            TaskPhase::Landing(Landing { end, staged, losers }.into())
        } else {
            TaskPhase::Ended(end)
        };
    }

    /// The files are in place, so the task ends.
    pub(crate) fn finish_landing(&mut self, end: TaskEnd) {
        debug_assert!(matches!(self.phase, TaskPhase::Landing(_)), "only a landing task can have landed");
        self.phase = TaskPhase::Ended(end);
    }

    /// Makes a task that ended without success wait again, with all of its retries. Returns whether it was one.
    pub(crate) fn reopen(&mut self) -> bool {
        if self.end().is_none_or(|end| end.ending == EndState::Succeeded) {
            return false;
        }
        self.retries_used = 0;
        self.evictions = None;
        self.phase = TaskPhase::Waiting { homebound: false };
        true
    }

    /// Adds the current attempt, if it has a site, to the abandoned ones. A transition must follow.
    pub(crate) fn list_attempt_as_abandoned(&mut self, index: u32) {
        if let Some((site, ticket)) = self.placement() {
            self.abandoned.push((site, self.attempt(index, ticket)));
        }
    }
}

/// A task that is known to wait. Giving it a site consumes it, and there is no other way to give a task a site.
pub(crate) struct WaitingTask(Task);

/// The terms on which some tasks of one job are offered to another site.
pub(crate) struct OfferTerms {
    pub site: SiteId,
    /// The offer's number, which is its first ticket.
    pub number: Ticket,
    /// The generation of that site's store.
    pub generation: u64,
    pub reason: MoveReason,
    pub estimate: Option<Arc<(SiteId, MoveEstimate)>>,
}

impl WaitingTask {
    /// Begins an attempt by offering it to another site.
    pub fn offer(self, ticket: Ticket, terms: &OfferTerms) -> Task {
        assert!(!self.is_homebound(), "an attempt moves only once");
        let OfferTerms { site, number: offer, generation, reason, .. } = *terms;
        let phase = TaskPhase::Offered { site, ticket, offer, generation, cancelling: false };
        Task {
            phase,
            attempts: self.0.attempts + 1,
            moved: Some(reason),
            move_estimate: terms.estimate.clone(),
            ..self.0
        }
    }

    /// Begins an attempt at the task's own site. `declined` is the last move that was not worth making.
    pub fn place_at_home(
        self,
        home: SiteId,
        ticket: Ticket,
        declined: Option<Arc<(SiteId, MoveEstimate)>>,
    ) -> Task {
        let phase = TaskPhase::Placed { site: home, ticket, started: None, cancelling: false };
        let moved = self.is_homebound().then_some(MoveReason::Spent);
        Task { phase, attempts: self.0.attempts + 1, moved, move_estimate: declined, ..self.0 }
    }

    /// Ends the task without another attempt.
    pub fn end(self, end: TaskEnd) -> Task {
        Task { phase: TaskPhase::Ended(end), ..self.0 }
    }

    fn is_homebound(&self) -> bool {
        matches!(self.0.phase, TaskPhase::Waiting { homebound: true })
    }
}
