//! The promises, checked from outside the agents: on disks, in keepers and on the wire.

mod quotas;
mod rest;
mod results;
mod rows;
mod starts;

use std::collections::BTreeMap;

use common::message::{Greeting, HandoffMessage, Message, RunUpdate, StorePosition};
use common::{Exit, JobNo, RosterChange, SiteId};
use scheduler::{Row, WriteBatch};
use uuid::Uuid;

pub use rest::{agreed_roles, come_to_rest};
pub use starts::Start;

use crate::world::{Machine, Notice, Sighting, Watcher};

/// Panics as soon as a promise is broken.
#[derive(Default)]
pub struct Checks {
    starts: starts::Starts,
    results: results::Results,
    books: quotas::Books,
    /// Every number that a user has been given.
    numbers: BTreeMap<(SiteId, JobNo), Uuid>,
    /// The acknowledged jobs, but for those that a restore took away.
    owed: BTreeMap<(SiteId, JobNo), Uuid>,
    blind: BTreeMap<SiteId, Blindness>,
    /// Something other than an agent or a link has failed, so a task's fate may be unknown.
    may_lose: bool,
    removals: bool,
    pub suspensions: u64,
    writes: u64,
    /// Messages other than heartbeats.
    talk: u64,
}

/// A site runs on an old copy of its store, and cannot know.
#[derive(Default)]
struct Blindness {
    /// The mark with which its agent started.
    booted: StorePosition,
    /// Once a peer has shown it a later mark, the commit by which it must have acted.
    told: Option<u64>,
}

impl Checks {
    /// Every start of a command so far, in order.
    pub fn starts(&self) -> &[Start] {
        &self.starts.log
    }

    pub fn is_blind(&self, site: SiteId) -> bool {
        self.blind.contains_key(&site)
    }

    fn wrote(&mut self, machine: &Machine, batch: &WriteBatch) {
        let removal = |row: &Row| matches!(row, Row::Record(record) if matches!(*record.change(), RosterChange::Remove { .. }));
        self.removals |= batch.changes.values().flatten().any(removal);
        self.writes += 1;
        if let Some(blindness) = self.blind.get(&machine.id) {
            self.starts.forgive(machine, batch);
            if blindness.told.is_some_and(|commit| commit <= batch.site.position.commits) {
                self.blind.remove(&machine.id);
            }
        }
        self.starts.wrote(machine, batch);
        self.results.wrote(machine, batch, self.may_lose || self.removals);
        self.books.wrote(machine, batch);
        rows::check(machine, batch, self.may_lose || self.removals);
    }

    fn sent(&mut self, machine: &Machine, to: SiteId, message: &Message) {
        self.talk += u64::from(!matches!(message, Message::Beat(_)));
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
        if let Message::Handoff(HandoffMessage::News(ticket, RunUpdate::Ended(outcome))) = message
            && let Exit::Lost(_) = outcome.exit
        {
            self.results.disowned(machine.id, *ticket);
        }
    }

    fn welcomed(&mut self, machine: &Machine, from: SiteId, seen: StorePosition) {
        let (Some(blindness), Some(site), Some(disk)) =
            (self.blind.get_mut(&machine.id), machine.site(), &machine.disk)
        else {
            return;
        };
        let booted = blindness.booted;
        let of_this_process = seen.session == disk.site.position.session && seen.session != booted.session;
        let later = (seen.generation, seen.commits) > (booted.generation, booted.commits);
        if later && !of_this_process && are_peers(machine, from) {
            blindness.told.get_or_insert(site.barrier());
        }
    }

    fn acknowledged(&mut self, machine: &Machine, number: JobNo, job: Uuid) {
        let key = (machine.id, number);
        assert!(holds(machine, number, job), "{key:?} was acknowledged, and is not on disk");
        let first = self.numbers.insert(key, job).is_none();
        assert!(first || self.starts.was_submitted_blind(job), "{key:?} was given to two jobs");
        self.owed.insert(key, job);
    }

    fn booted(&mut self, machine: &Machine) {
        self.results.booted();
        for (&(_, number), &job) in self.owed.iter().filter(|((site, _), _)| *site == machine.id) {
            assert!(holds(machine, number, job), "{:?} has lost {number:?}", machine.id);
        }
        if let (Some(blindness), Some(disk)) = (self.blind.get_mut(&machine.id), &machine.disk) {
            *blindness = Blindness { booted: disk.site.position, told: None };
        }
    }

    fn restored(&mut self, machine: &Machine, notice: Notice) {
        self.may_lose = true;
        self.owed.retain(|&(site, number), job| site != machine.id || holds(machine, number, *job));
        self.starts.restored(machine.id);
        self.results.restored(machine.id);
        self.books.has_gone_back = true;
        if notice == Notice::Peers {
            self.blind.insert(machine.id, Blindness::default());
        } else {
            self.blind.remove(&machine.id);
        }
    }
}

impl Watcher for Checks {
    fn see(&mut self, machine: &Machine, sighting: Sighting<'_>) {
        match sighting {
            Sighting::Booted => self.booted(machine),
            Sighting::Wrote(batch) => self.wrote(machine, batch),
            Sighting::Sent(to, message) => self.sent(machine, to, message),
            Sighting::Received(from, Message::Greeting(Greeting::Welcome { yours, .. })) => {
                self.welcomed(machine, from, *yours);
            }
            Sighting::Received(
                from,
                Message::Handoff(HandoffMessage::News(ticket, RunUpdate::Ended(outcome))),
            ) if outcome.exit == Exit::Code(0) => {
                self.results.heard_of_success(machine, from, *ticket, &outcome.output);
            }
            Sighting::Received(..) => {}
            Sighting::Submitted(job) => {
                let blind = self.blind.get(&machine.id).is_some_and(|blindness| blindness.told.is_none());
                self.starts.submitted(machine.id, job, blind);
            }
            Sighting::Acknowledged(number, job) => self.acknowledged(machine, number, job),
            Sighting::Cancelled(job) => self.results.cancelled(machine.id, job),
            Sighting::Retried(job, only) => {
                self.starts.retried(job, only);
                self.results.retried(job, only);
            }
            Sighting::Started(run, spec, attempt) => {
                let ((held, gpus), capacity) = (machine.keeper.held(), &machine.setup.config.capacity);
                assert!(
                    capacity.resources.covers(held),
                    "{:?} runs {held} on {}",
                    machine.id,
                    capacity.resources
                );
                assert!(capacity.covers(&spec.requirements), "{:?} lacks what {run:?} needs", machine.id);
                let distinct = gpus.iter().collect::<std::collections::BTreeSet<_>>().len();
                assert_eq!(distinct, held.gpus as usize, "{:?} gave out the GPUs {gpus:?}", machine.id);
                if !self.books.has_gone_back {
                    quotas::check(machine);
                }
                self.starts.started(machine.id, run, spec, attempt);
            }
            Sighting::Ended(job, attempt, outcome) => {
                self.starts.ended(job, attempt, &outcome.exit);
                self.results.ended(machine.id, job, attempt, outcome);
            }
            Sighting::Suspended => self.suspensions += 1,
            Sighting::KeeperDied => self.may_lose = true,
            Sighting::Restored(notice) => self.restored(machine, notice),
        }
    }
}

/// Whether the site's own roster has both it and `other`.
fn are_peers(machine: &Machine, other: SiteId) -> bool {
    machine.site().is_some_and(|site| [machine.id, other].iter().all(|&id| site.roster().get(id).is_some()))
}

fn holds(machine: &Machine, number: JobNo, job: Uuid) -> bool {
    machine.disk.as_ref().and_then(|disk| disk.job(number)).is_some_and(|(stored, _)| stored.spec.uuid == job)
}
