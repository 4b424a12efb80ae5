//! Detects a store that has gone back in time. Such a store no longer knows what it started, so it must not guess.

use std::collections::BTreeSet;
use std::time::Duration;

use common::message::StorePosition;
use common::{JobNo, SiteId, Time, wire};

use crate::{RowKey, Site};

/// How long a restarted site with unfinished work waits for its peers to vouch for its store.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);
/// How long it waits after a reboot for at least one of them, since its network may still be coming up.
const CHECK_TIMEOUT_AFTER_REBOOT: Duration = Duration::from_secs(30);
/// How many job numbers are skipped, since the lost time may have used some.
const SKIPPED_JOB_NUMBERS: u64 = 1_000_000;
/// One more number is skipped for each of these in the age of the store's last session, up to [`MAX_SESSION_AGE_MS`]. So a
/// copy that is restored twice goes past the numbers of the first time.
const MS_PER_NUMBER: u64 = 10;
const MAX_SESSION_AGE_MS: u64 = 10 * 366 * 24 * 3600 * 1000;

/// A site with more peers than this does not ask them all, and waits for the timeout instead.
const MAX_PEERS_ASKED: usize = 32;

/// The wait, after a restart, for peers to confirm that the store is current. Nothing starts or moves meanwhile.
pub(crate) enum RollbackCheck {
    /// It lasts until this time, or until all of these peers have confirmed the store.
    Until(Time, BTreeSet<SiteId>),
    Over,
}

impl RollbackCheck {
    pub fn is_over(&self) -> bool {
        matches!(self, Self::Over)
    }

    pub fn deadline(&self) -> Option<Time> {
        match self {
            Self::Until(end, _) => Some(*end),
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
    pub(crate) fn begin_rollback_check(&mut self) {
        let witnesses: BTreeSet<_> = self.peer_ids().collect();
        if witnesses.is_empty() || self.job_table.is_empty() && self.runs.is_empty() {
            return;
        }
        if witnesses.len() <= MAX_PEERS_ASKED {
            for &site in &witnesses {
                self.ping_if_due(site);
            }
        }
        self.rollback_check = RollbackCheck::Until(self.now.time + CHECK_TIMEOUT, witnesses);
    }

    /// Call this right after a restore, if the machine has booted since the last commit. It may have been restored
    /// whole from a snapshot, which only a peer can tell, so the site waits longer for the first peer.
    pub fn wait_for_peer_check(&mut self) {
        if let RollbackCheck::Until(end, _) = &mut self.rollback_check {
            *end = self.now.time + CHECK_TIMEOUT_AFTER_REBOOT;
        }
    }

    /// How far the store has come, for peers to remember.
    pub(crate) fn position_for_peers(&mut self) -> StorePosition {
        if (StorePosition { seal: 0, ..self.sealed }) != self.out.durable() {
            self.sealed = self.seal(self.out.durable());
        }
        self.sealed
    }

    /// `seen` is the furthest that `witness` has known this site's store to be.
    pub(crate) fn check_position(&mut self, witness: SiteId, seen: StorePosition) {
        let had = if seen.session == self.own.position.session { self.out.durable() } else { self.loaded };
        if (seen.generation, seen.commits) > (had.generation, had.commits) && seen == self.seal(seen) {
            self.on_rollback(seen);
        }
        if let RollbackCheck::Until(end, witnesses) = &mut self.rollback_check
            && witnesses.remove(&witness)
        {
            *end = (*end).min(self.now.time + CHECK_TIMEOUT);
            if witnesses.is_empty() {
                self.rollback_check = RollbackCheck::Over;
            }
        }
    }

    /// Signing is deterministic, so part of a signature serves as a code that the signer can check.
    fn seal(&self, position: StorePosition) -> StorePosition {
        let signature =
            self.signer.sign(&wire::encode(&("gridlb mark", StorePosition { seal: 0, ..position })));
        StorePosition { seal: signature.fingerprint(), ..position }
    }

    /// Begins a new generation of the store, skips the numbers that may have been used, and quarantines the jobs.
    pub(crate) fn on_rollback(&mut self, seen: StorePosition) {
        let position = &mut self.own.position;
        position.generation =
            position.session.max(position.generation.max(seen.generation).saturating_add(1));
        let skipped = (position.next_job.0.max(seen.next_job.0.min(1 << 60)) / SKIPPED_JOB_NUMBERS + 2)
            * SKIPPED_JOB_NUMBERS;
        let age = match self.loaded.session {
            // A store that has never had a session has no age.
            0 => 0,
            // The new session's number is no measure of time, since a quick restart adds up to a second to it.
            last if last < self.now.wall.0 => self.now.wall.0 - last,
            last => position.session.saturating_sub(last),
        };
        position.next_job = JobNo(skipped + age.min(MAX_SESSION_AGE_MS) / MS_PER_NUMBER);
        // Tickets follow the wall clock, which may have gone back too. The lost session's did not.
        self.own.next_ticket.0 = self.own.next_ticket.0.max(seen.session.min(1 << 47) << 15) + (1 << 32);
        self.loaded.generation = position.generation;
        self.out.touch();
        // Any of them may have been spent since.
        for (hash, _) in std::mem::take(&mut self.invitations) {
            self.out.delete(RowKey::Invitation(hash));
        }
        self.quarantine_jobs_before(self.own.position.next_job);
        self.distrust_runs();
    }
}
