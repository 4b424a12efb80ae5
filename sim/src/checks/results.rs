//! Checks that a task's recorded result is whole, comes from one attempt, and is a success if the origin could have
//! had one.

use std::collections::{BTreeMap, BTreeSet};

use common::cause::EvictionCause;
use common::message::Attempt;
use common::{Exit, JobNo, Outcome, Output, RunId, SiteId, Ticket};
use scheduler::{EndState, Row, RowKey, TaskEnd, TaskPhase, WriteBatch};
use uuid::Uuid;

use crate::world::{Machine, printed_by};

/// Remembers how each attempt really ended, to compare that with what its origin records.
#[derive(Default)]
pub struct ResultChecker {
    tasks: BTreeMap<(Uuid, u32), TaskOutcomes>,
    /// The task of each attempt that has ended, by its origin's ticket and the site that ran it.
    tickets: BTreeMap<(RunId, SiteId), (Uuid, u32)>,
    /// The attempts that their site has reported as lost. A late offer may still start one.
    reported_lost: BTreeSet<(RunId, SiteId)>,
    /// The jobs that were cancelled in whole or in part, and so may rightly ignore a success.
    cancelled: BTreeSet<(SiteId, JobNo)>,
    /// The sites whose store was restored. Their files are newer than the store, and are not checked.
    restored: BTreeSet<SiteId>,
    /// The runs whose site's owner has asked for their results to be deleted.
    cleared: BTreeSet<RunId>,
}

/// What has really happened to the attempts of one task.
#[derive(Default)]
struct TaskOutcomes {
    /// The attempts whose commands have ended, each with its site.
    ends: Vec<(Attempt, SiteId, Outcome)>,
    /// The first success that the origin heard of. It is `Some(None)` if a different success may rightly be kept.
    first_success: Option<Option<Ticket>>,
    /// The task has ended without success, and has not been retried.
    has_failed: bool,
    /// The task may end as failed although an attempt succeeded, as when that success came too late.
    may_ignore_success: bool,
}

impl ResultChecker {
    pub fn cancelled(&mut self, origin: SiteId, job: JobNo) {
        self.cancelled.insert((origin, job));
    }

    pub fn restored(&mut self, site: SiteId) {
        self.restored.insert(site);
        // The store may have forgotten that a task failed, and run it again.
        for (_, key) in self.tickets.iter().filter(|((run, _), _)| run.origin == site) {
            self.tasks.entry(*key).or_default().has_failed = false;
        }
    }

    pub fn cleared(&mut self, run: RunId) {
        self.cleared.insert(run);
    }

    pub fn retried(&mut self, job: Uuid, only: Option<u32>) {
        for (_, task) in self.tasks.range_mut((job, only.unwrap_or(0))..=(job, only.unwrap_or(u32::MAX))) {
            task.has_failed = false;
        }
    }

    /// An agent that restarts forgets the order in which it heard of successes, so it may keep any of them.
    pub fn booted(&mut self) {
        for task in self.tasks.values_mut().filter(|task| task.first_success.is_some()) {
            task.first_success = Some(None);
        }
    }

    pub fn reported_lost(&mut self, site: SiteId, run: RunId) {
        self.reported_lost.insert((run, site));
    }

    pub fn ended(&mut self, site: SiteId, run: RunId, job: Uuid, attempt: Attempt, outcome: &Outcome) {
        if self.reported_lost.contains(&(run, site)) && outcome.exit == Exit::Code(0) {
            self.tasks.entry((job, attempt.index)).or_default().may_ignore_success = true;
        }
        self.tickets.insert((run, site), (job, attempt.index));
        let task = self.tasks.entry((job, attempt.index)).or_default();
        task.ends.push((attempt, site, outcome.clone()));
        task.check_failure(&format!("{job} task {}", attempt.index));
    }

    /// Notes that the origin has handled the message that this attempt succeeded.
    pub fn heard_of_success(&mut self, origin: &Machine, from: SiteId, ticket: Ticket, output: &Output) {
        let run = RunId { origin: origin.id, ticket };
        let Some(task) = self.tickets.get(&(run, from)).and_then(|key| self.tasks.get_mut(key)) else {
            return;
        };
        // A success whose output must still be fetched can be overtaken by another. So can any success if an
        // attempt also succeeded at the origin, since no message shows when that was.
        let is_home =
            origin.site().is_some_and(|site| !site.awaits(from, ticket)) && *output == printed_by(ticket);
        let has_rival =
            task.ends.iter().any(|(_, site, end)| *site == origin.id && end.exit == Exit::Code(0));
        task.first_success.get_or_insert((is_home && !has_rival).then_some(ticket));
    }

    /// Checks each task that the batch ends. `may_lose` is set once a keeper, a machine or a store has failed.
    pub fn wrote(&mut self, machine: &Machine, batch: &WriteBatch, may_lose: bool) {
        let Some(disk) = &machine.disk else { return };
        if self.restored.contains(&machine.id) {
            return;
        }
        for row in batch.changes.values().flatten() {
            let Row::Task(number, index, task) = row else { continue };
            let (TaskPhase::Ended(end), Some((job, _))) = (task.phase(), disk.job(*number)) else { continue };
            let key = (job.spec.uuid, *index);
            let history = self.tasks.entry(key).or_default();
            let name = format!("{:?} {number:?} task {index}", machine.id);
            history.may_ignore_success |= may_lose || self.cancelled.contains(&(machine.id, *number));
            history.has_failed = end.ending != EndState::Succeeded;
            // A cleared attempt's files may have come home or not, but it cannot succeed without them.
            let is_cleared = history.standing(end).is_some_and(|(attempt, ..)| {
                self.cleared.contains(&RunId { origin: machine.id, ticket: attempt.ticket })
            });
            if !is_cleared || end.ending == EndState::Succeeded {
                history.check_files(machine, (*number, key), end, &name);
            }
            history.check_failure(&name);
            if let Some(Some(first)) = history.first_success
                && !history.may_ignore_success
            {
                let standing = history.standing(end).map(|(attempt, ..)| attempt.ticket);
                assert_eq!(standing, Some(first), "{name} has not kept its first success");
            }
        }
    }
}

impl TaskOutcomes {
    fn check_failure(&self, name: &str) {
        if self.has_failed && !self.may_ignore_success {
            let success = self.ends.iter().find(|(.., outcome)| outcome.exit == Exit::Code(0));
            assert!(success.is_none(), "{name} did not succeed, although an attempt did: {success:?}");
        }
    }

    fn check_files(&self, machine: &Machine, (number, key): (JobNo, (Uuid, u32)), end: &TaskEnd, name: &str) {
        let folders = machine.folders.get(&key).cloned().unwrap_or_default();
        let Some((attempt, _, outcome)) = self.standing(end) else {
            return assert_eq!(folders.results, [], "{name} has files, and no attempt that stands");
        };
        let (ticket, index) = (attempt.ticket, key.1);
        assert_eq!(folders.staged, BTreeMap::new(), "{name} has left hidden folders");
        let has_files = matches!(outcome.output, Output::Spooled { files: true, .. });
        let is_set_aside = end.ending != EndState::Succeeded && folders.set_aside.contains(&ticket);
        let is_whole = if has_files { folders.results == [ticket] } else { folders.results.is_empty() };
        assert!(
            is_whole || is_set_aside && folders.results.is_empty(),
            "{name} has the files of {:?}, and {ticket:?} stands",
            folders.results
        );
        let stored = machine.disk.as_ref().and_then(|disk| {
            match disk.rows.get(&RowKey::Output { job: number, index, attempt: attempt.number })? {
                Row::Output { output, .. } => Some(output),
                _ => None,
            }
        });
        assert_eq!(
            stored.unwrap_or(&Output::default()),
            &outcome.output,
            "{name} lacks its attempt's output"
        );
        if let Output::Spooled { .. } = outcome.output {
            assert_eq!(folders.logs.get(&attempt.number), Some(&ticket), "{name} lacks its attempt's log");
        }
    }

    /// Finds the attempt whose outcome the task's record holds.
    fn standing(&self, end: &TaskEnd) -> Option<&(Attempt, SiteId, Outcome)> {
        // A keeper does not know why it was told to stop a run.
        let exit = match end.exit {
            Exit::Evicted(EvictionCause::Cleared) => &Exit::Code(0),
            Exit::Evicted(EvictionCause::Owner | EvictionCause::Drained) => &Exit::Cancelled,
            _ => &end.exit,
        };
        self.ends.iter().rfind(|(attempt, site, outcome)| {
            end.attempt == Some((attempt.number, *site))
                && (&outcome.exit, outcome.started) == (exit, end.started)
        })
    }
}
