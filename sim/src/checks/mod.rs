//! Checks gridlb's promises from outside the agents, by watching their disks, their keepers and their messages.

mod convergence;
mod guests;
mod job_counts;
mod results;
mod sharing;
mod starts;

use std::collections::BTreeMap;

use common::message::{Greeting, HandoffMessage, Message, RunUpdate, StorePosition};
use common::{Exit, JobNo, JobSpec, RosterChange, RunId, SiteId};
use scheduler::{Row, WriteBatch};
use uuid::Uuid;

pub use convergence::{agreed_roles, run_until_converged};
pub use starts::RecordedStart;

use crate::world::{Machine, Observation, Observer, RollbackEvidence};

/// Observes a world, and panics as soon as a promise is broken.
#[derive(Default)]
pub struct InvariantChecker {
    starts: starts::StartChecker,
    results: results::ResultChecker,
    sharing: sharing::SharingChecker,
    /// Every job number that a user has been given, with the job that it was given to.
    numbers: BTreeMap<(SiteId, JobNo), Uuid>,
    /// The jobs that must be on disk: all that were acknowledged, except those that a restore took away.
    acknowledged_jobs: BTreeMap<(SiteId, JobNo), Uuid>,
    undetected_rollbacks: BTreeMap<SiteId, UndetectedRollback>,
    /// A keeper, a machine or a store has failed, so a task may rightly end as lost.
    may_lose: bool,
    /// Some site has been removed from the grid.
    removals: bool,
    pub suspensions: u64,
    writes: u64,
    /// How many messages have been sent, not counting heartbeats.
    messages: u64,
}

/// A site runs on an old copy of its store, and has had no way to find that out.
#[derive(Default)]
struct UndetectedRollback {
    /// The position of the store when the agent started.
    booted: StorePosition,
    /// Once a peer has shown the site a later position, this is the commit by which it must have reacted.
    told: Option<u64>,
}

impl InvariantChecker {
    /// Every start of a command so far, in order.
    pub fn starts(&self) -> &[RecordedStart] {
        &self.starts.log
    }

    pub fn has_undetected_rollback(&self, site: SiteId) -> bool {
        self.undetected_rollbacks.contains_key(&site)
    }

    fn wrote(&mut self, machine: &Machine, batch: &WriteBatch) {
        let removal = |row: &Row| matches!(row, Row::Record(record) if matches!(*record.change(), RosterChange::Remove { .. }));
        self.removals |= batch.changes.values().flatten().any(removal);
        self.writes += 1;
        if let Some(rollback) = self.undetected_rollbacks.get(&machine.id) {
            self.starts.forgive(machine, batch);
            if rollback.told.is_some_and(|commit| commit <= batch.site.position.commits) {
                self.undetected_rollbacks.remove(&machine.id);
            }
        }
        self.starts.wrote(machine, batch);
        self.results.wrote(machine, batch, self.may_lose || self.removals);
        self.sharing.wrote(machine, batch);
        guests::check(machine, batch);
        job_counts::check(machine, batch, self.may_lose || self.removals);
    }

    fn sent(&mut self, machine: &Machine, to: SiteId, message: &Message) {
        self.messages += u64::from(!matches!(message, Message::Heartbeat(_)));
        if message.is_work() {
            assert!(
                are_peers(machine, to),
                "{:?} deals with {to:?} across a removal: {message:?}",
                machine.id
            );
        }
        if let Message::Handoff(HandoffMessage::Offer(offer)) = message {
            self.starts.offered(machine.id, offer);
        }
        if let Message::Handoff(HandoffMessage::Update(ticket, RunUpdate::Ended(outcome))) = message
            && let Exit::Lost(_) = outcome.exit
        {
            self.results.reported_lost(machine.id, RunId { origin: to, ticket: *ticket });
        }
    }

    fn welcomed(&mut self, machine: &Machine, from: SiteId, seen: StorePosition) {
        let (Some(rollback), Some(site), Some(disk)) =
            (self.undetected_rollbacks.get_mut(&machine.id), machine.site(), &machine.disk)
        else {
            return;
        };
        let booted = rollback.booted;
        let of_this_process = seen.session == disk.site.position.session && seen.session != booted.session;
        let later = (seen.generation, seen.commits) > (booted.generation, booted.commits);
        if later && !of_this_process && are_peers(machine, from) {
            rollback.told.get_or_insert(site.barrier());
        }
    }

    fn acknowledged(&mut self, machine: &Machine, number: JobNo, job: Uuid) {
        let key = (machine.id, number);
        assert!(holds(machine, number, job), "{key:?} was acknowledged, and is not on disk");
        let first = self.numbers.insert(key, job).is_none();
        assert!(first || self.starts.was_submitted_after_rollback(job), "{key:?} was given to two jobs");
        self.acknowledged_jobs.insert(key, job);
    }

    fn booted(&mut self, machine: &Machine) {
        self.results.booted();
        for (&(_, number), &job) in self.acknowledged_jobs.iter().filter(|((site, _), _)| *site == machine.id)
        {
            assert!(holds(machine, number, job), "{:?} has lost {number:?}", machine.id);
        }
        if let (Some(rollback), Some(disk)) = (self.undetected_rollbacks.get_mut(&machine.id), &machine.disk)
        {
            *rollback = UndetectedRollback { booted: disk.site.position, told: None };
        }
    }

    /// Checks that the machine has what a run needs, and has not given out anything twice.
    fn check_capacity(&self, machine: &Machine, run: RunId, spec: &JobSpec) {
        let (held, gpus) = machine.keeper.held();
        let capacity = &machine.setup.config.capacity;
        assert!(capacity.resources.covers(held), "{:?} runs {held} on {}", machine.id, capacity.resources);
        assert!(capacity.covers(&spec.requirements), "{:?} lacks what {run:?} needs", machine.id);
        let distinct = gpus.iter().collect::<std::collections::BTreeSet<_>>().len();
        assert_eq!(distinct, held.gpus as usize, "{:?} gave out the GPUs {gpus:?}", machine.id);
        if !self.sharing.any_store_rolled_back {
            sharing::check(machine);
        }
    }

    fn restored(&mut self, machine: &Machine, evidence: RollbackEvidence) {
        self.may_lose = true;
        self.acknowledged_jobs
            .retain(|&(site, number), job| site != machine.id || holds(machine, number, *job));
        self.starts.restored(machine.id);
        self.results.restored(machine.id);
        self.sharing.any_store_rolled_back = true;
        if evidence == RollbackEvidence::Peers {
            self.undetected_rollbacks.insert(machine.id, UndetectedRollback::default());
        } else {
            self.undetected_rollbacks.remove(&machine.id);
        }
    }
}

impl Observer for InvariantChecker {
    fn observe(&mut self, machine: &Machine, observation: Observation<'_>) {
        match observation {
            Observation::Booted => self.booted(machine),
            Observation::Wrote(batch) => self.wrote(machine, batch),
            Observation::Sent(to, message) => self.sent(machine, to, message),
            Observation::Received(from, Message::Greeting(Greeting::Welcome { yours, .. })) => {
                self.welcomed(machine, from, *yours);
            }
            Observation::Received(
                from,
                Message::Handoff(HandoffMessage::Update(ticket, RunUpdate::Ended(outcome))),
            ) if outcome.exit == Exit::Code(0) => {
                self.results.heard_of_success(machine, from, *ticket, &outcome.output);
            }
            Observation::Received(..) => {}
            Observation::Submitted(job) => {
                let is_unaware = self
                    .undetected_rollbacks
                    .get(&machine.id)
                    .is_some_and(|rollback| rollback.told.is_none());
                self.starts.submitted(machine.id, job, is_unaware);
            }
            Observation::Acknowledged(number, job) => self.acknowledged(machine, number, job),
            Observation::Cancelled(job) => self.results.cancelled(machine.id, job),
            Observation::Retried(job, only) => {
                self.starts.retried(job, only);
                self.results.retried(job, only);
            }
            Observation::Started(run, spec, attempt) => {
                self.check_capacity(machine, run, spec);
                self.starts.started(machine.id, run, spec, attempt);
            }
            Observation::Ended(run, job, attempt, outcome) => {
                self.starts.ended(run, job, attempt, &outcome.exit);
                self.results.ended(machine.id, run, job, attempt, outcome);
            }
            Observation::Suspended => self.suspensions += 1,
            Observation::Cleared(run) => {
                self.may_lose = true;
                self.results.cleared(run);
            }
            Observation::KeeperDied => self.may_lose = true,
            Observation::Restored(evidence) => self.restored(machine, evidence),
        }
    }
}

/// Whether the machine's own roster lists both the machine and `other`.
fn are_peers(machine: &Machine, other: SiteId) -> bool {
    machine.site().is_some_and(|site| [machine.id, other].iter().all(|&id| site.roster().get(id).is_some()))
}

/// Whether the machine's store has this job under this number.
fn holds(machine: &Machine, number: JobNo, job: Uuid) -> bool {
    machine.disk.as_ref().and_then(|disk| disk.job(number)).is_some_and(|(stored, _)| stored.spec.uuid == job)
}
