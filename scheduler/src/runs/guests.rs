//! What a site's owner is shown of its guests.

use common::{JobNo, JobSpec, Resources, RunId, WallTime};

use super::run_table::{Preemption, RunPhase};
use crate::{GuestSelection, Site};

/// Another site's task that is at this one.
#[derive(Clone, Copy, Debug)]
pub struct GuestView<'a> {
    pub run: RunId,
    pub spec: &'a JobSpec,
    /// The task's index, if its job is an array.
    pub index: Option<u32>,
    pub stage: GuestStage,
    pub started: Option<WallTime>,
}

/// How far a guest has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuestStage {
    Waiting,
    Running,
    Suspended,
    Stopping,
    /// It has ended, and its origin has yet to confirm that it has the result.
    Ended,
}

impl Site {
    /// These guests, by origin and then in the order in which they were offered.
    pub fn guests(&self, selection: GuestSelection) -> impl Iterator<Item = GuestView<'_>> {
        let GuestSelection { origin, job, task } = selection;
        let is_chosen = move |id: RunId, index| {
            id.origin != self.me
                && origin.is_none_or(|origin| origin == id.origin)
                && job.is_none_or(|job| job == self.runs.spec(id).number)
                && task.is_none_or(|task| task == index)
        };
        let chosen = self.runs.all.iter().filter(move |(id, run)| is_chosen(**id, run.row.attempt.index));
        chosen.map(|(&id, _)| self.guest(id))
    }

    /// The guests that hold something which a waiting job of this site lacks here, and will not give it up by
    /// themselves. Also returns what they hold of that. Those that hold the most come first.
    pub fn guests_in_the_way(&self, job: JobNo) -> Vec<(GuestView<'_>, Resources)> {
        let suits_home = self.job_table.get(job).filter(|live| live.class().suits_home(self.open_capacity()));
        let Some(live) = suits_home else { return Vec::new() };
        let mut lack = live.job.spec.requirements.resources - self.idle();
        if self.suspends_guests() {
            lack = lack.without_cores();
        }
        let mut found = Vec::new();
        for (&id, claim) in self.runs.claimed.iter().filter(|(id, _)| id.origin != self.me) {
            let held = claim.task_size.size;
            let wanted = Resources {
                cores: if lack.cores > 0 { held.cores } else { 0 },
                memory: if lack.memory > 0 { held.memory } else { 0 },
                gpus: if lack.gpus > 0 { held.gpus } else { 0 },
            };
            if wanted != Resources::default() {
                found.push((self.guest(id), wanted));
            }
        }
        found.sort_by_key(|(_, held)| std::cmp::Reverse((held.gpus, held.memory, held.cores)));
        found
    }

    fn guest(&self, id: RunId) -> GuestView<'_> {
        let run = &self.runs.all[&id];
        let (stage, started) = match (&run.row.phase, run.row.preemption) {
            (RunPhase::Ended(outcome), _) => (GuestStage::Ended, outcome.started),
            (_, Some(Preemption::Stopped)) => (GuestStage::Stopping, run.started),
            _ if run.is_unwanted() => (GuestStage::Stopping, run.started),
            (_, Some(Preemption::Suspended)) => (GuestStage::Suspended, run.started),
            _ if run.started.is_some() => (GuestStage::Running, run.started),
            _ => (GuestStage::Waiting, None),
        };
        let index = if run.row.is_single { None } else { Some(run.row.attempt.index) };
        GuestView { run: id, spec: self.runs.spec(id), index, stage, started }
    }
}
