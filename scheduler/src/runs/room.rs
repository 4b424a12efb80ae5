//! Filling this site's cores, and saying what room is left for guests.

use std::sync::Arc;
use std::time::Duration;

use common::message::Attempt;
use common::{Exit, JobSpec, Load, Outcome, RunId, Shape, SiteId, Window};

use super::{RunPhase, RunRow};
use crate::rollback::Probation;
use crate::{Effect, Phase, Row, Site};

/// Beyond the round trip, what refilling a core takes: a write at each end, and the start.
const REFILL: Duration = Duration::from_millis(3);

impl Site {
    /// Whether tasks may be started here, or offered from here.
    pub(crate) fn may_place(&self) -> bool {
        self.runs.keeper.is_some() && self.probation == Probation::Over && !self.leaving
    }

    /// The cores on which new tasks may start.
    pub(crate) fn open_cores(&self) -> u32 {
        if self.roster.get(self.me).is_some_and(|member| member.draining) { 0 } else { self.config.cores }
    }

    pub(crate) fn start_what_fits(&mut self) {
        self.start_queued();
        let me = self.me;
        for entry in self.plan().start {
            let Some(spec) = self.ledger.get(entry.job).map(|live| live.job.spec.clone()) else { continue };
            for _ in 0..entry.tasks {
                let attempt = self.place(entry, |ticket| Phase::Placed {
                    site: me,
                    ticket,
                    started: None,
                    cancelling: false,
                });
                self.add_run(me, &spec, attempt, entry.shape);
            }
        }
        self.start_queued();
    }

    /// The room for guests that can start now. They leave the machine's other work its cores.
    pub(crate) fn room(&self) -> Window {
        let window = self.plan().window;
        let demand = self.runs.committed_cores() * Load::CORE + self.background;
        let idle = Load { capacity: u64::from(self.open_cores()) * Load::CORE, demand }.free_cores();
        Window { free: u64::from(window.free).min(idle) as u32, ..window }
    }

    /// Adds to `room` the short tasks that `origin` may queue here, unless this site's own are waiting.
    pub(crate) fn room_for(&self, room: Window, origin: SiteId) -> Window {
        let capacity = self.open_cores();
        if !self.may_place()
            || capacity == 0
            || self.ledger.queue().demand().any(|(class, _)| class.suits_home(capacity))
        {
            return room;
        }
        let refill = self.peers.rtt(origin).mean() + REFILL;
        policy::look_ahead(
            room,
            refill,
            self.runs.shapes(&self.runs.claimed),
            self.runs.shapes(&self.runs.queued),
        )
    }

    pub(crate) fn add_run(&mut self, origin: SiteId, spec: &Arc<JobSpec>, attempt: Attempt, shape: Shape) {
        let id = RunId { origin, ticket: attempt.ticket };
        if self.runs.has(id) {
            return;
        }
        if !self.runs.has_job(origin, spec.uuid) {
            self.runs.load_spec(origin, spec.clone());
            self.out.put(Row::Spec(origin, spec.clone()));
        }
        let row = RunRow { job: spec.uuid, attempt, shape, phase: RunPhase::Queued };
        self.out.put(Row::Run(id, row.clone()));
        self.runs.load_run(self.now.time, id, row);
    }

    /// Claims accepted runs, in order, while they fit. A draining site still runs what it has accepted.
    pub(crate) fn start_queued(&mut self) {
        let Some(lineage) = self.runs.keeper.filter(|_| self.may_place()) else { return };
        while let Some(&id) = self.runs.queued.front() {
            let RunRow { job, attempt, shape, .. } = self.runs.all[&id].row;
            if shape.cores > self.config.cores {
                self.end_run(id, Outcome::bare(Exit::NotStarted("the site now has fewer cores".into())));
                continue;
            }
            if shape.cores > self.idle_cores() {
                return;
            }
            self.runs.set_phase(&mut self.out, id, RunPhase::Claimed { lineage });
            self.runs
                .all
                .entry(id)
                .and_modify(|run| run.due = shape.estimate.map(|estimate| self.now.time + estimate));
            let spec = self.runs.specs[&(id.origin, job)].0.clone();
            self.out.once_durable(Effect::Start { run: id, spec, attempt });
        }
    }

    fn idle_cores(&self) -> u32 {
        u64::from(self.config.cores).saturating_sub(self.runs.claimed_cores) as u32
    }

    fn plan(&self) -> policy::Plan {
        let open = self.may_place() && self.runs.queued.is_empty();
        let free = if open { self.idle_cores().min(self.open_cores()) } else { 0 };
        policy::plan(self.ledger.queue(), self.open_cores(), free, self.runs.running(self.now.time))
    }
}
