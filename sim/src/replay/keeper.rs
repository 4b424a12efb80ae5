//! Runs a replay's jobs, and notes when and where each ran.

use std::time::Duration;

use common::{Exit, Outcome, ResourceUsage, RunId, Time};
use policy::QueuedStart;
use scheduler::{Event, StartRun};

use super::engine::{FORMATION_TIME, ReplayEngine, SiteEvent};
use super::process::ReplayProcess;
use super::{FinishedRun, node};
use crate::secs;

impl ReplayEngine<'_> {
    /// Queues a run until there are cores for it, as a keeper does. A replay never gives a queued run back.
    pub(super) fn enqueue(&mut self, at: usize, start: StartRun) {
        self.nodes[at].queue.push_back(QueuedStart {
            run: start.run,
            size: start.spec.requirements.resources,
            room: Some(start.room),
            give_back_at: None,
            paused_until: None,
            request: start,
        });
        self.start_queued(at);
    }

    fn start_queued(&mut self, at: usize) {
        loop {
            let node = &mut self.nodes[at];
            let Some(next) = node.queue.pop_startable(node.used, node.runs.is_empty()) else { return };
            let QueuedStart { run, size, request: StartRun { spec, .. }, .. } = next;
            node.used = node.used + size;

            let (origin, position) = node::position(&spec);
            let (link, bytes) = (self.grid.link(origin, at), self.grid.sites[origin].jobs[position].input);
            let sending = link
                .bandwidth
                .map_or(Duration::ZERO, |rate| common::scale(secs(1), bytes as f64 / rate as f64));
            let fetch = if origin == at || bytes == 0 { Duration::ZERO } else { link.delay * 2 + sending };
            self.nodes[at].runs.insert(run, ReplayProcess::new((origin, position), size));
            self.later(fetch, at, SiteEvent::Begin(run));
        }
    }

    pub(super) fn begin(&mut self, at: usize, run: RunId) {
        let Some(process) = self.nodes[at].runs.get_mut(&run) else { return };
        let (origin, position) = process.job;
        let length =
            common::scale(self.grid.sites[origin].jobs[position].run, 1.0 / self.grid.sites[at].speed);
        process.begin(self.now, length);
        self.later(length, at, SiteEvent::Finish(run));
        self.tell(at, Event::Started(run, self.clocks().wall));
    }

    pub(super) fn suspend(&mut self, at: usize, run: RunId, is_suspended: bool) {
        let node = &mut self.nodes[at];
        let Some(process) = node.runs.get_mut(&run) else { return };
        let others = node.used - process.holds();
        let left = if is_suspended {
            process.suspend(self.now);
            None
        } else {
            process.resume(self.now)
        };
        node.used = others + process.holds();
        match left {
            Some(left) => self.later(left, at, SiteEvent::Finish(run)),
            None => self.start_queued(at),
        }
    }

    pub(super) fn finish(&mut self, at: usize, run: RunId) {
        if self.nodes[at].runs.get(&run).is_some_and(|process| process.is_done(self.now)) {
            self.end(at, run, Exit::Code(0));
        }
    }

    pub(super) fn end(&mut self, at: usize, run: RunId, exit: Exit) {
        let Some(mut process) = self.nodes[at].runs.remove(&run) else { return };
        self.nodes[at].used = self.nodes[at].used - process.holds();
        self.start_queued(at);
        // A run that is stopped while suspended has a pause to close.
        process.resume(self.now);
        let ((origin, position), zero) = (process.job, Time(0) + FORMATION_TIME);
        let pauses = process.pauses.iter().map(|pause| pause.start - zero..pause.end - zero).collect();
        let ran = FinishedRun {
            site: at,
            start: process.start.unwrap_or(self.now) - zero,
            end: self.now - zero,
            pauses,
        };
        let usage = ResourceUsage { elapsed: ran.length(), ..ResourceUsage::default() };
        let result = &mut self.schedule.runs[origin][position];
        if exit == Exit::Code(0) && result.is_none() {
            *result = Some(ran);
            self.ended += 1;
        }
        self.tell(at, Event::Ended(run, Outcome { usage, ..Outcome::bare(exit) }));
    }
}
