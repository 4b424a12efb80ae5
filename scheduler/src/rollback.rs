//! A store that has gone back in time no longer knows what it started, so it must not guess.

use std::time::Duration;

use common::message::Mark;
use common::{JobNo, Time};

use crate::{Key, Site};

/// How long a restarted site with unfinished work waits for a peer to vouch for its store.
const PROBATION: Duration = Duration::from_secs(1);
/// Job numbers skipped, for those that the lost time may have used unseen.
const SKIP: u64 = 1_000_000;

/// While it lasts, nothing starts here and nothing moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probation {
    Until(Time),
    Over,
}

impl Probation {
    pub fn deadline(self) -> Option<Time> {
        match self {
            Self::Until(end) => Some(end),
            Self::Over => None,
        }
    }

    pub fn expire(&mut self, now: Time) {
        if self.deadline().is_some_and(|end| now >= end) {
            *self = Self::Over;
        }
    }
}

impl Site {
    pub(crate) fn begin_probation(&mut self) {
        if self.roster.len() > 1 && !(self.ledger.is_empty() && self.runs.is_empty()) {
            self.probation = Probation::Until(self.now.time + PROBATION);
        }
    }

    /// `seen` is the furthest that a peer has known this site's store to be.
    pub(crate) fn check_mark(&mut self, seen: Mark) {
        let had = if seen.session == self.own.mark.session { self.out.durable() } else { self.loaded };
        if (seen.generation, seen.commits) > (had.generation, had.commits) {
            self.found_behind(seen);
        }
        self.probation = Probation::Over;
    }

    pub(crate) fn found_behind(&mut self, seen: Mark) {
        let mark = &mut self.own.mark;
        mark.generation = mark.session.max(mark.generation.max(seen.generation).saturating_add(1));
        mark.next_job = JobNo((mark.next_job.0.max(seen.next_job.0.min(1 << 60)) / SKIP + 2) * SKIP);
        // Tickets follow the wall clock, which may have gone back too. The lost session's did not.
        self.own.next_ticket.0 = self.own.next_ticket.0.max(seen.session.min(1 << 47) << 15) + (1 << 32);
        self.loaded.generation = mark.generation;
        self.out.touch();
        // Any of them may have been spent since.
        for (hash, _) in std::mem::take(&mut self.invitations) {
            self.out.delete(Key::Invitation(hash));
        }
        self.ledger.hold_all(&mut self.out);
        self.distrust_runs();
        self.asking.stir();
    }
}
