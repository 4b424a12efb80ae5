//! Filling this site's cores, and saying what room is left for guests.

use std::sync::Arc;
use std::time::Duration;

use common::message::Attempt;
use common::{Exit, JobNo, JobSpec, Kit, Load, Outcome, Resources, RunId, Shape, SiteId, Window};

use super::{RunPhase, RunRow};
use crate::grid::NOTHING;
use crate::rollback::Probation;
use crate::{Effect, Phase, Row, Site, Start};

/// Beyond the round trip, what refilling a core takes: a write at each end, and the start.
const REFILL: Duration = Duration::from_millis(3);

impl Site {
    /// Whether tasks may be started here, or offered from here.
    pub(crate) fn may_place(&self) -> bool {
        self.runs.keeper.is_some() && matches!(self.probation, Probation::Over) && !self.leaving
    }

    /// What new tasks may start on.
    pub(crate) fn open_kit(&self) -> &Kit {
        if self.roster.get(self.me).is_some_and(|member| member.draining) {
            &NOTHING
        } else {
            &self.config.kit
        }
    }

    pub(crate) fn start_what_fits(&mut self) {
        self.start_queued();
        let me = self.me;
        for entry in self.plan().start {
            let Some(job) = self.ledger.get(entry.job).map(|live| live.job.clone()) else { continue };
            for _ in 0..entry.tasks {
                let attempt = self.place(entry, None, |ticket| Phase::Placed {
                    site: me,
                    ticket,
                    started: None,
                    cancelling: false,
                });
                self.add_run(me, &job.spec, attempt, entry.shape, job.line(attempt.index));
            }
        }
        self.start_queued();
    }

    /// The room for guests that can start now. They leave the machine's other work its cores.
    pub(crate) fn room(&self) -> Window {
        let window = self.plan().window;
        let demand = self.runs.committed_cores() * Load::CORE + self.background;
        let idle =
            Load { capacity: u64::from(self.open_kit().resources.cores) * Load::CORE, demand }.free_cores();
        Window {
            free: Resources { cores: u64::from(window.free.cores).min(idle) as u32, ..window.free },
            ..window
        }
    }

    /// Adds to `room` the short tasks that `origin` may queue here, unless this site's own are waiting.
    pub(crate) fn room_for(&self, room: Window, origin: SiteId) -> Window {
        let kit = self.open_kit();
        if !self.may_place()
            || kit.resources.cores == 0
            || self.ledger.queue().demand().any(|(class, _)| class.suits_home(kit))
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

    pub(crate) fn add_run(
        &mut self,
        origin: SiteId,
        spec: &Arc<JobSpec>,
        attempt: Attempt,
        shape: Shape,
        line: Option<&String>,
    ) {
        let id = RunId { origin, ticket: attempt.ticket };
        if self.runs.has(id) {
            return;
        }
        if !self.runs.has_job(origin, spec.uuid) {
            self.runs.load_spec(origin, spec.clone());
            self.out.put(Row::Spec(origin, spec.clone()));
        }
        let row = RunRow {
            job: spec.uuid,
            attempt,
            shape,
            line: line.cloned(),
            gpus: Vec::new(),
            phase: RunPhase::Queued,
        };
        self.out.put(Row::Run(id, row.clone()));
        self.runs.load_run(self.now.time, id, row);
    }

    /// Claims accepted runs, in order, while they fit. A draining site still runs what it has accepted.
    pub(crate) fn start_queued(&mut self) {
        let Some(lineage) = self.runs.keeper.filter(|_| self.may_place()) else { return };
        while let Some(&id) = self.runs.queued.front() {
            let RunRow { job, attempt, shape, .. } = self.runs.all[&id].row;
            let spec = self.runs.specs[&(id.origin, job)].0.clone();
            if let Some(shortfall) = self.config.kit.shortfall(&spec.kit) {
                self.end_run(id, Outcome::bare(Exit::NotStarted(format!("the site now {shortfall}"))));
                continue;
            }
            if !self.idle().covers(shape.size) {
                return;
            }
            let gpus: Vec<_> =
                self.runs.free_gpus(self.config.kit.resources.gpus).take(shape.size.gpus as usize).collect();
            let Some(run) = self.runs.all.get_mut(&id) else { return };
            (run.due, run.row.gpus) = (shape.estimate.map(|estimate| self.now.time + estimate), gpus.clone());
            let line = run.row.line.clone();
            self.runs.set_phase(&mut self.out, id, RunPhase::Claimed { lineage });
            self.out.once_durable(Effect::Start(Start { run: id, spec, attempt, line, gpus }));
        }
    }

    /// When a waiting job should start here, if it can run here.
    pub fn forecast(&self, job: JobNo) -> Option<policy::Forecast> {
        policy::forecast(
            self.ledger.queue(),
            self.open_kit(),
            self.idle(),
            self.runs.running(self.now.time),
            job,
        )
    }

    fn idle(&self) -> Resources {
        let all = self.config.kit.resources;
        Resources { gpus: self.runs.free_gpus(all.gpus).count() as u32, ..all - self.runs.held }
    }

    fn plan(&self) -> policy::Plan {
        if !self.may_place() || !self.runs.queued.is_empty() {
            return policy::Plan::default();
        }
        let kit = self.open_kit();
        policy::plan(
            self.ledger.queue(),
            kit,
            self.idle().meet(kit.resources),
            self.runs.running(self.now.time),
        )
    }
}
